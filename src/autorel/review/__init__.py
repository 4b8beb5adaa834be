"""Queues for people, and what comes back from them."""
