"""A diffusion's coefficients, averaged over a Gaussian."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ...distributions import Gaussian
from ...models import Row
from ...models.continuous import AbstractDiffusion
from ...numerics.linalg import clipped_root, diagonal, inner, matmul, matvec
from ...numerics.loops import any_in_batch


class Nodes(NamedTuple):
    """The points mean + root @ white, with a column each."""

    root: Float[Array, "d d"]
    white: Float[Array, "d n"]
    points: Float[Array, "d n"]
    weights: Float[Array, " n"]

    @classmethod
    def of(cls, law: Gaussian, rule: tuple[np.ndarray, np.ndarray]) -> "Nodes":
        root = clipped_root(law.cov)
        white, weights = (jnp.asarray(part.T, law.mean.dtype) for part in rule)
        return cls(root, white, law.mean[:, None] + matmul(root, white), weights)


def mean_motion(
    dynamics: AbstractDiffusion, law: Gaussian, nodes: Nodes, t: Array, row: Row
) -> tuple[Float[Array, " d"], Float[Array, "d d"], Float[Array, "d d"]]:
    """E f, its slope along each column of the root, and E Q."""

    def drift(x: Array) -> Array:
        return dynamics.drift_at(x, t, row)

    drifts, weights = dynamics.drifts(nodes.points, t, row), nodes.weights
    mean = matvec(drifts, weights)
    slopes = inner(drifts - mean[:, None], nodes.white * weights[None, :])
    # The nodes cannot feel the drift's slope along a component that is known.
    known = diagonal(nodes.root) == 0
    slopes = lax.cond(
        any_in_batch(known.any()),
        lambda: jnp.where(known[None, :], jax.jacfwd(drift)(law.mean), slopes),
        lambda: slopes,
    )
    return mean, slopes, dynamics.mean_intensity(nodes.points, weights, t, row)
