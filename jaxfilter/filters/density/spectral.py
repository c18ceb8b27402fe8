"""The Hermite-Galerkin filter."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ...distributions import AbstractDistribution, GridDensity
from ...distributions.grid import mesh
from ...models import Model, Row
from ...models.continuous import AbstractDiffusion, Span
from ...numerics.bases import contract, hermite_functions
from ...numerics.integrators import exponential, exponential_action
from ...numerics.linalg import matvec
from ...numerics.status import Status, first_failure, flag
from ...numerics.trees import as_float, as_sizes, float_type
from ..base import Key
from ..continuous import (
    diffusion_of,
    known_prior,
    reusing,
    usual_row,
    varies_by_row,
    with_plan,
)
from ..splitting import AbstractSplittingFilter
from .priors import masses_on, per_axis

_FUNCTIONS_PER_AXIS = {1: 48, 2: 20, 3: 10}
_MOST_FUNCTIONS, _MOST_PER_AXIS = 4096, 256


class _Basis(NamedTuple):
    """One axis: even nodes, and the functions and their derivatives there, times √spacing."""

    nodes: np.ndarray
    tables: np.ndarray


@functools.cache
def _basis(count: int) -> _Basis:
    # Even nodes integrate these products to rounding error, and reach less far than Gauss's.
    reach = math.sqrt(2 * count) + 5
    nodes, spacing = np.linspace(-reach, reach, 2 * count + 20, retstep=True)
    return _Basis(nodes, hermite_functions(count, nodes) * math.sqrt(spacing))


class Series(eqx.Module):
    """The carry: coefficients of Hermite functions of (x - centre) / scale."""

    coefficients: Float[Array, "..."]
    centre: Float[Array, " d"]
    scale: Float[Array, " d"]

    @property
    def axes(self) -> tuple[Array, ...]:
        nodes = (jnp.asarray(_basis(n).nodes, self.scale.dtype) for n in self.coefficients.shape)
        return tuple(self.centre[k] + self.scale[k] * z for k, z in enumerate(nodes))

    def values(self) -> Float[Array, "..."]:
        tables = [_basis(n).tables[0] for n in self.coefficients.shape]
        return contract(self.coefficients, tables)

    def fitted_to(self, values: Float[Array, "..."]) -> "Series":
        tables = [_basis(n).tables[0].T for n in self.coefficients.shape]
        return self.holding(contract(values, tables))

    def holding(self, coefficients: Array) -> "Series":
        return Series(coefficients.reshape(self.coefficients.shape), self.centre, self.scale)

    def mass(self) -> Float[Array, ""]:
        tables = [_basis(n).tables[0].sum(1) for n in self.coefficients.shape]
        return contract(self.coefficients, tables)

    def tail(self) -> Float[Array, ""]:
        squares = self.coefficients**2
        tails = [lax.slice_in_dim(squares, -2, None, axis=k).sum() for k in range(squares.ndim)]
        return jnp.sqrt(jnp.stack(tails).max() / squares.sum())

    def normalised(self) -> "Series":
        return self.holding(self.coefficients / self.mass())


class _Plan(NamedTuple):
    """The forward operator, and its exponential over the usual span."""

    operator: Float[Array, "k k"]
    flow: Float[Array, "k k"]
    share: Float[Array, ""]


class SpectralFilter(AbstractSplittingFilter):
    """The density as a series of Hermite functions, in one to three dimensions.

    The error falls faster than any power of `n` while the density is smooth and stays within about
    √(2n) scales of the centre. The belief is a `GridDensity` that may dip below zero. The
    diagnostic `tail` is the relative size of the two highest coefficients on any axis.

    Args:
        n: The functions on each axis: one number, or one per axis. By default 48, 20 or 10.
        centre: Where they are centred; by default the prior's mean.
        scale: The standard deviation of the lowest; by default the prior's.
        tol: The largest `tail`.
    """

    n: tuple[int, ...] | None = eqx.field(static=True)
    centre: Float[Array, "..."] | None
    scale: Float[Array, "..."] | None
    tol: Float[Array, ""]
    plan: _Plan | None = eqx.field(repr=False)

    def __init__(
        self, n: Any = None, centre: Any = None, scale: Any = None, tol: Any = 3e-3
    ) -> None:
        self.n = None if n is None else as_sizes(n, "n", minimum=4)
        self.centre = None if centre is None else as_float(centre, "centre")
        self.scale = None if scale is None else as_float(scale, "scale")
        self.tol = as_float(tol, "tol", scalar=True)
        self.plan = None

    def for_rows(self, model: Model, rows: Row, carry: Series | None) -> "SpectralFilter":
        row, dynamics = usual_row(rows), diffusion_of(model, self)
        blank = self._blank(model) if carry is None else carry

        def build(row: Row) -> Array:
            return _forward_operator(dynamics, blank, Span.of(row).middle, row)

        if len(rows.y) == 1 or varies_by_row(build, row):
            return self
        operator = build(row)
        span = dynamics.span(row, self.count(model, blank, row, model.is_observed_continuously))
        return with_plan(self, _Plan(operator, exponential(operator, span.length), span.share))

    def init(self, model: Model, key: Key = None) -> Series:
        blank = self._blank(model)
        series = blank.fitted_to(masses_on(known_prior(model, key, self), blank.axes))
        # What the functions cannot reach goes to the highest, where `inspect` finds it.
        missed, vector = lax.stop_gradient(jnp.abs(1 - series.mass())), series.coefficients.ravel()
        alarm = jnp.where(missed > self.tol, jnp.abs(vector).max(), 0).astype(vector.dtype)
        return series.holding(vector.at[-1].add(alarm)).normalised()

    def belief(self, carry: Series) -> GridDensity:
        cell = math.prod(axis[1] - axis[0] for axis in carry.axes)
        return GridDensity(carry.axes, carry.values() / cell, signed=True)

    def nodes(self, carry: Series) -> Float[Array, "n d"]:
        return mesh(carry.axes)

    def weigh(
        self, carry: Series, log_weights: Float[Array, " n"]
    ) -> tuple[Series, Float[Array, ""]]:
        values, top = carry.values(), lax.stop_gradient(log_weights.max())
        weighted = carry.fitted_to(values * jnp.exp(log_weights - top).reshape(values.shape))
        return weighted.normalised(), top + jnp.log(weighted.mass())

    def move(
        self, model: Model, carry: Series, row: Row, span: Span
    ) -> tuple[Series, Int[Array, ""]]:
        vector = carry.coefficients.ravel()

        def afresh() -> Array:
            if self.plan is not None:
                return exponential_action(self.plan.operator, vector, span.length)
            operator = _forward_operator(diffusion_of(model, self), carry, span.middle, row)
            return exponential_action(operator, vector, span.length)

        moved = carry.holding(
            reusing(self.plan, row.regular, span, lambda plan: matvec(plan.flow, vector), afresh)
        )
        # Mass is lost only through the functions that the series leaves out.
        leaks = jnp.abs(moved.mass() - 1) > 10 * self.tol
        return moved.normalised(), first_failure(
            self.inspect(carry, moved)[0], flag(leaks, Status.UNRESOLVED)
        )

    def inspect(self, before: Series, after: Series) -> tuple[Int[Array, ""], dict[str, Array]]:
        tail = after.tail()
        status = first_failure(
            flag(self.scale is None and jnp.any(after.scale == 0), Status.DEGENERATE),
            flag(jnp.any(after.scale <= 0) | ~(self.tol > 0), Status.INVALID_SETTING),
            flag(jnp.fmax(tail, before.tail()) > self.tol, Status.UNRESOLVED),
        )
        return status, {"tail": tail}

    def _blank(self, model: Model) -> Series:
        size = model.size
        if size not in _FUNCTIONS_PER_AXIS or diffusion_of(model, self).angles:
            raise ValueError(
                "SpectralFilter works in up to 3 dimensions, none of them an angle. GridFilter "
                "takes angles, and BranchingFilter any state."
            )
        counts = per_axis(self.n or (_FUNCTIONS_PER_AXIS[size],), size)
        if math.prod(counts) > _MOST_FUNCTIONS or max(counts) > _MOST_PER_AXIS:
            raise ValueError(
                f"`n` may give at most {_MOST_PER_AXIS} functions on an axis and "
                f"{_MOST_FUNCTIONS} in all; got {self.n}."
            )
        centre, scale = self.centre, self.scale
        if centre is None or scale is None:
            if not isinstance(model.prior, AbstractDistribution):
                raise TypeError(
                    "SpectralFilter needs `centre` and `scale` if the prior can only be sampled."
                )
            prior = known_prior(model, None, self)
            centre = prior.mean if centre is None else centre
            scale = jnp.sqrt(prior.var) if scale is None else scale
        if not {centre.shape, scale.shape} <= {(), (size,)}:
            raise ValueError(f"`centre` and `scale` must each be one number or {size}.")
        dtype = float_type(model)
        frame = (jnp.broadcast_to(part, (size,)).astype(dtype) for part in (centre, scale))
        return Series(jnp.zeros(counts, dtype), *frame)


def _forward_operator(
    dynamics: AbstractDiffusion, series: Series, t: Array, row: Row
) -> Float[Array, "k k"]:
    """⟨L eⱼ, eₖ⟩ at [j, k], one term of L at a time."""
    counts, scale, axes = series.coefficients.shape, series.scale, series.axes
    size, shape, nodes = len(counts), [len(axis) for axis in axes], mesh(axes)
    drifts = jax.vmap(lambda x: dynamics.drift_at(x, t, row) / scale)(nodes)
    noises = jax.vmap(lambda x: dynamics.intensity_at(x, t, row) / jnp.outer(scale, scale))(nodes)

    def term(coefficient: Array, *differentiated: int) -> Array:
        result = coefficient.reshape(shape)
        for axis, n in enumerate(counts):
            tables = jnp.asarray(_basis(n).tables, scale.dtype)
            result = jnp.einsum(
                "x...,jx,kx->...jk", result, tables[differentiated.count(axis)], tables[0]
            )
        return result

    pairs = itertools.combinations_with_replacement(range(size), 2)
    terms = [term(drifts[:, k], k) for k in range(size)]
    terms += [term(noises[:, k, j] / (1 + (k == j)), k, j) for k, j in pairs]
    operator = functools.reduce(jnp.add, terms)
    return operator.transpose([*range(0, 2 * size, 2), *range(1, 2 * size, 2)]).reshape(
        math.prod(counts), -1
    )
