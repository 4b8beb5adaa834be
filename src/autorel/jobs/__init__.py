"""Labelling pairs with a cascade, from a few in memory to bulk jobs."""
