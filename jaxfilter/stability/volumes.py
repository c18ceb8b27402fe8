"""The slowest mode of a diffusion on the line, by finite volumes."""

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..distributions import AbstractDistribution, Gaussian, GridDensity
from ..filters.base import Key
from ..models.continuous import AbstractDiffusion
from ..numerics.linalg import epsilon, safe_sqrt
from ..numerics.loops import running_sum
from ..numerics.products import dot
from .estimates import Estimate
from .quotients import (
    slope_at_extremal,
    variance,
)
from .rayleigh import AbstractRayleigh, Dirichlet, Trial

_MOST_SWEEPS = 4000


class FiniteVolume(AbstractRayleigh):
    """The tridiagonal eigenproblem on the nodes of a `GridDensity` on the line.

    It is solved by inverse iteration with running sums, which keeps every digit of a constant that
    a deep barrier has made tiny. The error is of second order in the spacing.
    """

    @staticmethod
    def serves(law: AbstractDistribution, dynamics: AbstractDiffusion) -> bool:
        return isinstance(law, GridDensity) and law.size == 1 and not dynamics.angles

    def solve(self, form: Dirichlet, law: AbstractDistribution, key: Key) -> tuple[Estimate, Trial]:
        if isinstance(law, Gaussian) and law.size == 1:
            reaches = jnp.linspace(-8.5, 8.5, 4001, dtype=law.mean.dtype)
            law = GridDensity(law.mean + jnp.sqrt(law.var) * reaches, jnp.exp(-(reaches**2) / 2))
        if not self.serves(law, form.dynamics):
            raise TypeError("FiniteVolume needs a GridDensity on the line. Use Galerkin().")
        assert isinstance(law, GridDensity)
        xs, masses = law.axes[0], law.weights
        faces = (xs[None, 1:] + xs[None, :-1]) / 2
        noise = form.dynamics.intensities(faces, form.row.t_prev, form.row)[:, 0, 0]
        roots = safe_sqrt(masses / law.volumes)
        conductances = roots[1:] * roots[:-1] * noise / jnp.diff(xs)
        f, rises = _slowest_mode(*lax.stop_gradient((xs, masses, conductances)))
        value = dot(conductances, rises**2) / variance(masses, f)
        value = lax.stop_gradient(value) + slope_at_extremal(value)
        trial = Trial(_Interpolated(xs, f), jnp.zeros_like(value), jnp.ones_like(value))
        return Estimate(value, jnp.zeros_like(value)), lax.stop_gradient(trial)


def _slowest_mode(xs: Array, masses: Array, conductances: Array) -> tuple[Array, Array]:
    """The eigenfunction, which rises everywhere, and its differences."""
    below = running_sum(masses)[:-1] < 0.5
    # A barrier too deep for this precision must still divide the wells.
    faintest = jnp.finfo(xs.dtype).tiny / epsilon(xs)

    def standardised(rises: Array) -> tuple[Array, Array, Array]:
        rises /= rises.max()
        left = running_sum(jnp.where(below, rises, 0)[::-1])[::-1]
        f = jnp.pad(running_sum(jnp.where(below, 0, rises)), (1, 0)) - jnp.pad(left, (0, 1))
        size = jnp.sqrt(variance(masses, f))
        return (f - dot(masses, f)) / size, rises / size, dot(conductances, (rises / size) ** 2)

    def sweep(state: tuple[Array, ...]) -> tuple[Array, ...]:
        f, _, quotient, _, count = state
        # Each flux is summed from the end on which its terms have one sign.
        from_left, from_right = -running_sum(masses * f)[:-1], running_sum((masses * f)[::-1])
        flux = jnp.where(f[:-1] < 0, from_left, from_right[::-1][1:])
        return *standardised(flux / jnp.maximum(conductances, faintest)), quotient, count + 1

    def unsettled(state: tuple[Array, ...]) -> Array:
        return (state[2] < state[3] * (1 - 4 * epsilon(xs))) & (state[4] < _MOST_SWEEPS)

    start = *standardised(jnp.diff(xs)), jnp.full((), jnp.inf, xs.dtype), jnp.int32(0)
    f, rises, *_ = lax.while_loop(unsettled, sweep, start)
    return f, rises


class _Interpolated(eqx.Module):
    nodes: Float[Array, " n"]
    values: Float[Array, " n"]

    def __call__(self, x: Float[Array, " 1"]) -> Float[Array, ""]:
        return jnp.interp(x[0], self.nodes, self.values)
