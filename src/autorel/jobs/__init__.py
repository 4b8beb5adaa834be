"""Bulk labelling: chunks, resuming and Ray."""
