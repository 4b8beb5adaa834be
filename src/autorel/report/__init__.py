"""Metrics and the HTML pages."""
