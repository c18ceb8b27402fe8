"""Errors, scores and distances."""

from .divergences import chi_squared, hilbert_distance, kl_divergence, l2_distance, total_variation
from .errors import relative_error, rmse

__all__ = [
    "chi_squared",
    "hilbert_distance",
    "kl_divergence",
    "l2_distance",
    "relative_error",
    "rmse",
    "total_variation",
]
