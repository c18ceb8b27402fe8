"""Errors and scores."""

from .errors import relative_error, rmse

__all__ = ["relative_error", "rmse"]
