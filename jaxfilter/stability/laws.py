"""Invariant laws."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..distributions import Categorical, Gaussian, GridDensity
from ..inference.propagation import without_observation
from ..models import JumpProcess, LinearSDE, Model, Row
from ..models.continuous import AbstractDiffusion
from ..numerics.loops import running_sum
from ..numerics.lyapunov import solve_lyapunov
from ..numerics.status import Status, flag, poison, raise_if_failed
from ..numerics.trees import all_finite, cast, compiled, describe, float_type
from .arguments import unit_row
from .chain import Chain, valid_chain

# A density is cut off this far below its peak, in its logarithm.
_DEPTH = 36.0
_NODES, _SEARCH_NODES, _DOUBLINGS, _ZOOMS = 4001, 513, 60, 4
_FEWEST_CELLS_IN_A_PEAK, _LOOKAHEAD = 20, 16


def invariant_law(model: Any) -> Categorical | Gaussian | GridDensity:
    """The law that the state tends to, from a `Model` or a pair `(prior, dynamics)`.

    It takes a `JumpProcess`, a stable `LinearSDE`, or an `SDE` on the line. For the last, the grid
    grows from the prior's mean until the density has fallen by e⁻³⁶ on both sides, with
    no other well within 16 widths of it.

    Example:
        >>> law = jf.stability.invariant_law((jf.Gaussian(0.0, 1.0), jf.LinearSDE(-2.0, 2.0)))
        >>> print(f"{law.var[0]:.2f}")
        1.00
    """
    model = without_observation(model)
    if isinstance(model.dynamics, JumpProcess):
        return Categorical(_chain_law(valid_chain(model, "invariant_law", sensor=False)))
    law, status = diffusion_law(model, "invariant_law")
    raise_if_failed(status)
    return law


_chain_law = compiled(Chain.invariant)


def constant_diffusion(model: Model, user: str) -> tuple[AbstractDiffusion, Row]:
    """The dynamics in the working precision, and a row to read their coefficients with."""
    dtype = float_type(model)
    dynamics, x = cast(model.dynamics, dtype), jnp.zeros(model.size, dtype)
    if not isinstance(dynamics, AbstractDiffusion):
        raise TypeError(
            f"`{user}` needs a JumpProcess, a LinearSDE or an SDE; got {describe(dynamics)}."
        )

    def read(row: Row) -> tuple[Array, Array]:
        return dynamics.drift_at(x, row.t_prev, row), dynamics.diffusion_at(x, row.t_prev, row)

    return dynamics, unit_row(read, dtype, user)


@compiled
def diffusion_law(model: Model, user: str) -> tuple[Gaussian | GridDensity, Int[Array, ""]]:
    dynamics, row = constant_diffusion(model, user)
    if dynamics.angles or not (model.size == 1 or isinstance(dynamics, LinearSDE)):
        raise TypeError(
            f"`{user}` finds the invariant law of a LinearSDE, or of an SDE on the line. For any "
            "other, give `markov_poincare_constant` a `law`: a GridDensity, or jf.Particles of a "
            "long simulated path."
        )
    if isinstance(dynamics, LinearSDE):
        zero, matrix = jnp.zeros(model.size, row.dt.dtype), dynamics.matrix_at(row, model.size)
        cov = solve_lyapunov(matrix.T, dynamics.intensity_at(zero, row.t_prev, row))
        forcing = dynamics.drift_at(zero, row.t_prev, row)[:, None]
        law = Gaussian(-jnp.linalg.solve(matrix, forcing)[:, 0], cov)
        found = all_finite(law)
    else:
        law, found = _on_the_line(model, dynamics, row)
    return poison(law, ~found), flag(~found, Status.NO_INVARIANT_LAW)


def _on_the_line(model: Model, dynamics: AbstractDiffusion, row: Row) -> tuple[GridDensity, Array]:
    logs_on = partial(_log_density, lax.stop_gradient(dynamics), row)

    def open_ends(bounds: Array) -> Array:
        """Whether the density matters at each end, or in another well far beyond it."""
        logs = logs_on(jnp.linspace(bounds[0], bounds[1], _SEARCH_NODES))
        far = bounds + _LOOKAHEAD * (bounds - bounds[::-1])
        beyond = jax.vmap(logs_on)(jnp.linspace(bounds, far, _NODES, axis=1))
        rises = jnp.nan_to_num(beyond - beyond[:, :1], posinf=0).max(1)
        return logs[jnp.array([0, -1])] + rises > logs.max() - _DEPTH

    def widen(state: tuple[Array, Array]) -> tuple[Array, Array]:
        bounds, count = state
        return jnp.where(open_ends(bounds), 2 * bounds - bounds[::-1], bounds), count + 1

    draws = lax.stop_gradient(model).draw_prior(jax.random.key(0), _SEARCH_NODES).points
    reach = jnp.where(draws.std() > 0, 4 * draws.std(), 1 + jnp.abs(draws.mean()))
    start = jnp.stack([draws.mean() - reach, draws.mean() + reach]), jnp.int32(0)
    bounds, count = lax.while_loop(
        lambda state: open_ends(state[0]).any() & (state[1] < _DOUBLINGS), widen, start
    )
    nodes = nodes_within(logs_on, bounds)
    logs = _log_density(dynamics, row, nodes)
    law = GridDensity(nodes, jnp.exp(logs - lax.stop_gradient(logs.max())))
    law = GridDensity(nodes, law.weights / law.volumes)
    resolved = law.weights.max() < 1 / _FEWEST_CELLS_IN_A_PEAK
    return law, (count < _DOUBLINGS) & resolved & all_finite(logs)


def _log_density(dynamics: AbstractDiffusion, row: Row, xs: Float[Array, " n"]) -> Array:
    """Of exp(∫ 2 drift / Q) / Q, by Simpson's rule."""

    def intensity(xs: Array) -> Array:
        return jnp.broadcast_to(dynamics.intensities(xs[None], row.t_prev, row)[:, 0, 0], xs.shape)

    ends, middles = (
        2 * dynamics.drifts(x[None], row.t_prev, row)[0] / intensity(x)
        for x in (xs, (xs[1:] + xs[:-1]) / 2)
    )
    rises = jnp.diff(xs) * (ends[1:] + 4 * middles + ends[:-1]) / 6
    # Summed outward from the peak, so that steep tails take no digits from it.
    after = jnp.arange(len(rises)) > jnp.argmax(running_sum(rises))
    right = running_sum(jnp.where(after, rises, 0))
    left = running_sum(jnp.where(after, 0, -rises)[::-1])[::-1]
    return jnp.pad(right, (1, 0)) + jnp.pad(left, (0, 1)) - jnp.log(intensity(xs))


def nodes_within(logs_on: Callable[[Array], Array], bounds: Float[Array, " 2"]) -> Array:
    """Even nodes over the part of `bounds` where a density, given by its logarithm, matters."""

    def zoom(_: Array, bounds: Array) -> Array:
        xs = jnp.linspace(bounds[0], bounds[1], _SEARCH_NODES)
        logs, step = logs_on(xs), xs[1] - xs[0]
        inside = logs >= logs.max() - _DEPTH
        low, high = jnp.where(inside, xs, jnp.inf).min(), jnp.where(inside, xs, -jnp.inf).max()
        return jnp.clip(jnp.stack([low - step, high + step]), *bounds)

    low, high = lax.stop_gradient(lax.fori_loop(0, _ZOOMS, zoom, bounds))
    return jnp.linspace(low, high, _NODES)
