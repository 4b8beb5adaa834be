"""The HTTP service and the grading page."""
