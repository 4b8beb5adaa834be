"""Calibrators, routers, threshold search and the guarantee, in NumPy."""
