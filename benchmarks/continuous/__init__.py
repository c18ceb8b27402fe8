"""The continuous-time filters against plain NumPy versions of the same schemes."""
