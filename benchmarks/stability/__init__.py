"""Poincaré constants and hyperbolic filters, against NumPy."""
