"""Distances between an estimate and the truth."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..numerics.angles import as_angles, wrap
from ..numerics.linalg import safe_sqrt
from ..numerics.trees import as_float


def rmse(estimate: Any, truth: Any, *, angles: Any = ()) -> Float[Array, "*rows"]:
    """The root mean square error over the last axis: one value per row of a `(T, d)` path."""
    error = wrap(jnp.atleast_1d(_difference(estimate, truth)), as_angles(angles))
    return safe_sqrt(jnp.mean(error**2, axis=-1))


def relative_error(estimate: Any, truth: Any) -> Float[Array, ""]:
    """‖estimate - truth‖ / ‖truth‖ in the Frobenius norm."""
    size = jnp.sum(as_float(truth, "truth") ** 2)
    return safe_sqrt(jnp.sum(_difference(estimate, truth) ** 2) / size)


def _difference(estimate: Any, truth: Any) -> Float[Array, "..."]:
    estimate, truth = as_float(estimate, "estimate"), as_float(truth, "truth")
    if estimate.shape != truth.shape:
        raise ValueError(f"`estimate` has shape {estimate.shape}, but `truth` has {truth.shape}.")
    return estimate - truth
