"""Prompted models: a rubric, asked of a local instruction model or an OpenAI-compatible server."""
