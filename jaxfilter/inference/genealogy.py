"""Tracing the last particles back through their ancestors."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from ..filters.particle.cloud import Cloud
from ..numerics.trees import compiled
from .results import Result


class Genealogy(NamedTuple):
    """The paths of the last particles under their final weights, which estimate the smoother.

    Attributes:
        paths: A stack of laws, one for each row, with `mean`, `var` and `expect`. For a vector
            state, `paths.points[:, i]` is the path of particle i.
        origin: The law of the same paths at the time of the prior.
        indices: Which particle of each row lies on each path.
    """

    paths: Any
    origin: Any
    indices: Int[Array, "time n"]


def genealogy(result: Result) -> Genealogy:
    """The genealogy of a particle method that ran with `genealogy=True`, over one call's rows.

    Far back, few distinct ancestors remain, and the estimate there is poor.
    """
    cloud = getattr(getattr(result, "state", None), "carry", None)
    if not isinstance(cloud, Cloud) or cloud.lineage is None:
        raise TypeError(
            "`genealogy` needs the result of a weighted particle method with `genealogy=True`."
        )
    if cloud.log_weights.ndim > 1:
        raise ValueError("This is a batch of results: use jax.vmap(jf.genealogy).")
    return _trace(cloud, result.diagnostics["ancestors"], result.diagnostics["particles"])


@compiled
def _trace(cloud: Cloud, ancestors: Array, particles: Array) -> Genealogy:
    assert cloud.lineage is not None
    last = jnp.arange(ancestors.shape[1], dtype=ancestors.dtype)
    _, indices = lax.scan(lambda own, parents: (parents[own], own), last, ancestors, reverse=True)
    paths = jax.vmap(lambda points, own: cloud.but(points=points[own]).law())(particles, indices)
    return Genealogy(paths, cloud.but(points=cloud.lineage.founders).law(), indices)
