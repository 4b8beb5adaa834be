"""Runs and relevance judgements, with their ids and gains."""
