"""Filters whose belief is a weighted cloud."""

from .bootstrap import ParticleFilter

__all__ = ["ParticleFilter"]
