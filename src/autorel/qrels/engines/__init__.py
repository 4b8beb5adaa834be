"""Runs from a live search engine: a request template goes in, and ranked products come out."""
