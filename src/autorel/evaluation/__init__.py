"""The metrics and baselines of a cascade."""
