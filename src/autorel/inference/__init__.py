"""The cascade at work on pairs in memory."""
