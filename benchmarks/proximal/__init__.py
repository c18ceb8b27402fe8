"""The proximal steps against ott-jax, and the proximal grid against a particle filter."""
