"""Masses on an even grid within a box, and the checks that they fit it."""

import math
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ...distributions import AbstractDistribution, GridDensity
from ...distributions.grid import marginal
from ...models import Model, Row
from ...models.continuous import Span
from ...numerics.linalg import safe_sqrt
from ...numerics.products import dot
from ...numerics.status import Status, first_failure, flag
from ...numerics.trees import as_float, is_traced
from ..continuous import diffusion_of, known_prior
from .priors import per_axis, spacings

_REACH = 8.0
_RIM = 0.02


class Grid(eqx.Module):
    """The probability of each node.

    `blur` is the share of the spread that the grid has got wrong, and `widest` the largest
    variances so far.
    """

    axes: tuple[Float[Array, "..."], ...]
    masses: Float[Array, "..."]
    blur: Float[Array, ""]
    widest: Float[Array, " d"]
    angles: tuple[int, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, axes: tuple[Array, ...], masses: Array, angles: tuple[int, ...]) -> "Grid":
        zeros = jnp.zeros(len(axes), masses.dtype)
        return cls(axes, masses, zeros[0], zeros, angles).moved_to(masses)[0]

    def moved_to(self, masses: Array) -> tuple["Grid", Float[Array, " d"]]:
        """The grid with these masses, and their variances, which carry no derivative."""
        var = lax.stop_gradient(replace(self, masses=masses).var())
        return replace(self, masses=masses, widest=jnp.maximum(self.widest, var)), var

    def rim(self) -> Float[Array, "..."]:
        """1 at the nodes near an edge."""
        shape = self.masses.shape
        widths = [0 if k in self.angles else math.ceil(_RIM * n) for k, n in enumerate(shape)]
        inner = [n - 2 * w for n, w in zip(shape, widths, strict=True)]
        margins = [(w, w) for w in widths]
        return jnp.pad(jnp.zeros(inner, self.masses.dtype), margins, constant_values=1)

    def boundary_mass(self) -> Float[Array, ""]:
        return dot(self.rim(), self.masses)

    def var(self) -> Float[Array, " d"]:
        def of(k: int) -> Array:
            masses, angles = marginal(self.masses, k, len(self.axes)), (0,) * (k in self.angles)
            return GridDensity.from_masses(self.axes[k : k + 1], masses, angles).var

        return jnp.concatenate([of(k) for k in range(len(self.axes))])

    def is_pinched(self) -> Bool[Array, ""]:
        # A start that is known may be narrower than a cell, but the data must not make it so.
        var = self.var()
        return jnp.any((var < (spacings(self.axes) / 2) ** 2) & (var < 0.999 * self.widest))

    def check(self, tol: Array, boundary_mass: Array, cause: Any = Status.OK) -> Int[Array, ""]:
        """The first of a bad setting, `cause`, and too much mass at the edge."""
        valid = jnp.all(spacings(self.axes) > 0) & (tol > 0)
        return first_failure(
            flag(~valid, Status.INVALID_SETTING),
            cause,
            flag(boundary_mass > tol, Status.AT_BOUNDARY),
        )


def as_bounds(bounds: Any) -> Float[Array, "..."] | None:
    if bounds is None:
        return None
    array = as_float(bounds, "bounds")
    pairs = array.shape[-1:] == (2,) and not is_traced(bounds)
    if pairs and not np.all(np.diff(np.asarray(bounds, float)) > 0):
        raise ValueError(f"Each of `bounds` must be (low, high) with low < high; got {bounds}.")
    return array


def read_box(model: Model, row: Row, bounds: Array | None, user: object) -> Float[Array, "d 2"]:
    """The ends of each axis: `bounds`, or else those that the prior and the noise suggest."""
    size, dynamics, name = model.size, diffusion_of(model, user), type(user).__name__
    if size > 3:
        raise ValueError(
            f"{name} works in up to 3 dimensions; the state has {size}. Use BranchingFilter or "
            "AssumedDensityFilter."
        )
    if bounds is None:
        if not isinstance(model.prior, AbstractDistribution):
            raise TypeError(f"{name} needs `bounds` for a prior that can only be sampled.")
        prior = known_prior(model, None, user)
        noise = dynamics.intensity_at(prior.mean, Span.of(row).start, row).diagonal()
        reach = _REACH * safe_sqrt(prior.var + noise)
        bounds = jnp.stack([prior.mean - reach, prior.mean + reach], axis=1)
    if bounds.shape not in ((2,), (size, 2)):
        raise ValueError(f"`bounds` must have shape (2,) or ({size}, 2); got {bounds.shape}.")
    return jnp.broadcast_to(bounds, (size, 2)).astype(row.dt.dtype)


def even_axes(
    box: Float[Array, "d 2"], n: tuple[int, ...], angles: tuple[int, ...], most: int
) -> tuple[Array, ...]:
    counts = per_axis(n, len(box))
    if math.prod(counts) > most:
        raise ValueError(f"`n` may give at most {most:,} nodes in all; got {n}.")

    def axis(k: int, n: int) -> Array:
        if k in angles:
            return jnp.asarray(np.pi * (2 * np.arange(n) + 1 - n) / n, box.dtype)
        return jnp.linspace(box[k, 0], box[k, 1], n, dtype=box.dtype)

    return tuple(axis(k, n) for k, n in enumerate(counts))
