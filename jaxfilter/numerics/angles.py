"""Components that live on a circle."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .trees import as_count


def as_angles(angles: Any) -> tuple[int, ...]:
    return tuple(as_count(index, "angles", 0) for index in np.atleast_1d(angles).tolist())


def on_angles(
    angles: tuple[int, ...], circular: Float[Array, "*batch d"], linear: Float[Array, "*batch d"]
) -> Float[Array, "*batch d"]:
    """`circular` at the components listed in `angles`, and `linear` at the others."""
    size = linear.shape[-1]
    if max(angles) >= size:
        raise ValueError(f"`angles` holds index {max(angles)}, but there are {size} components.")
    mask = np.isin(np.arange(size), angles)
    return jnp.where(jnp.broadcast_to(mask, linear.shape), circular, linear)


def wrap(x: Array, angles: tuple[int, ...]) -> Array:
    """Bring the listed components of the last axis into [-π, π]."""
    if not angles:
        return x
    return on_angles(angles, x - 2 * np.pi * jnp.round(x / (2 * np.pi)), x)


def embed(components: Float[Array, "d ..."], angles: tuple[int, ...]) -> Float[Array, "e ..."]:
    """Along the first axis: the components, with a cosine and a sine for each angle."""
    if not angles:
        return components
    parts = ((jnp.cos(x), jnp.sin(x)) if k in angles else (x,) for k, x in enumerate(components))
    return jnp.stack([value for part in parts for value in part])
