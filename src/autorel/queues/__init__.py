"""Queues of pairs for people to grade, and the grades that come back."""
