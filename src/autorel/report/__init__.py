"""Charts, pages and summaries. Nothing here computes a figure."""
