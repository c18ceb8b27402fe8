"""Sweeps, and the experiments that config files describe."""
