"""The generator of a model's dynamics, and its carré du champ."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..distributions import Gaussian
from ..distributions.covariance import densify
from ..numerics.linalg import map_and_sum
from ..numerics.products import weighted_total
from ..numerics.trees import as_float, as_function, cast, compiled, describe, float_type
from .chains import AbstractChain
from .continuous import AbstractDiffusion
from .dynamics import AbstractDynamics, NonlinearDynamics
from .linear import LinearDynamics
from .model import Model
from .row import Row

Function = Callable[[Array], Any]


def generator(model: Any, f: Function, t: Any = 0, u: Any = None) -> Function:
    """The function Lf, the expected rate of change of f(X) from a given state.

    For a diffusion it is drift·∇f + ½ tr(G Gᵀ ∇²f), by autodiff, and for a jump process the rate
    matrix applied to f. In discrete time it is the expected change of f over one step, with
    Gaussian noise integrated by quadrature.

    Args:
        model: A `Model`, or its dynamics.
        f: A function of one state that returns a number or an array.
        t: The time.
        u: The input.

    Example:
        >>> square = jf.generator(jf.LinearSDE(-1.0, 2.0), lambda x: x[0] ** 2)
        >>> float(square([3.0]))
        -14.0
    """
    dynamics, f = _dynamics_of(model), as_function(f, "f", "x")
    return lambda x: _generator(dynamics, f, _as_state(dynamics, x), t, u)


def carre_du_champ(
    model: Any, f: Function, g: Function | None = None, t: Any = 0, u: Any = None
) -> Function:
    """The function Γ(f, g) = L(fg) - f Lg - g Lf, entry by entry and with no factor ½.

    For a diffusion it is Gᵀ∇f · Gᵀ∇g. Without `g` it is Γ(f, f), the rate at which f(X) gains
    variance. The other arguments are those of `generator`.
    """
    dynamics, f = _dynamics_of(model), as_function(f, "f", "x")
    g = f if g is None else as_function(g, "g", "x")
    return lambda x: _carre_du_champ(dynamics, f, g, _as_state(dynamics, x), t, u)


def diffusion_generator(
    dynamics: AbstractDiffusion, f: Function, x: Float[Array, " d"], t: Array, row: Row
) -> Array:
    """Lf(x), at the cost of one second derivative along each column of G."""

    def bend(column: Array) -> Array:
        return _slope(lambda y: _slope(f, y, column), x, column)

    drift = _slope(f, x, dynamics.drift_at(x, t, row))
    return drift + _sum_over_noises(bend, dynamics, x, t, row) / 2


def diffusion_carre_du_champ(
    dynamics: AbstractDiffusion, f: Function, g: Function, x: Float[Array, " d"], t: Array, row: Row
) -> Array:
    def product(column: Array) -> Array:
        return _slope(f, x, column) * _slope(g, x, column)

    return _sum_over_noises(product, dynamics, x, t, row)


def _slope(f: Function, x: Array, direction: Array) -> Array:
    return jax.jvp(f, (x,), (direction,))[1]


def _sum_over_noises(
    term: Function, dynamics: AbstractDiffusion, x: Array, t: Array, row: Row
) -> Array:
    return map_and_sum(term, densify(dynamics.diffusion_at(x, t, row), len(x)).T)


@compiled
def _generator(dynamics: AbstractDynamics, f: Function, x: Array, t: Any, u: Any) -> Array:
    dynamics, x, row = _in_context(dynamics, x, t, u)
    f = _as_real(f, row)
    if isinstance(dynamics, AbstractDiffusion):
        return diffusion_generator(dynamics, f, x, row.t_prev.astype(x.dtype), row)
    return _over_jumps(dynamics, lambda y: f(y) - f(x), x, row)


@compiled
def _carre_du_champ(
    dynamics: AbstractDynamics, f: Function, g: Function, x: Array, t: Any, u: Any
) -> Array:
    dynamics, x, row = _in_context(dynamics, x, t, u)
    f, g = _as_real(f, row), _as_real(g, row)
    if isinstance(dynamics, AbstractDiffusion):
        return diffusion_carre_du_champ(dynamics, f, g, x, row.t_prev.astype(x.dtype), row)
    return _over_jumps(dynamics, lambda y: (f(y) - f(x)) * (g(y) - g(x)), x, row)


def _over_jumps(dynamics: AbstractDynamics, change: Function, x: Array, row: Row) -> Array:
    """The sum over the next states of their rate, or probability, times `change`."""
    if isinstance(dynamics, AbstractChain):
        matrix = dynamics.matrix_at(row)
        assert matrix is not None
        rates = matrix.at[x].get(mode="fill", wrap_negative_indices=False)
        return weighted_total(rates, jax.vmap(change)(jnp.arange(len(matrix), dtype=x.dtype)))
    assert isinstance(dynamics, LinearDynamics | NonlinearDynamics)
    return Gaussian(*dynamics.law_from(x, row)).expect(change)


def _dynamics_of(model: Any) -> AbstractDynamics:
    dynamics = model.dynamics if isinstance(model, Model) else model
    if not isinstance(
        dynamics, AbstractDiffusion | AbstractChain | LinearDynamics | NonlinearDynamics
    ):
        raise TypeError(
            "A generator needs a jf.Model or dynamics with a known law, not only a sampler; got "
            f"{describe(dynamics)}."
        )
    return dynamics


def _as_state(dynamics: AbstractDynamics, x: Any) -> Array:
    finite = isinstance(dynamics, AbstractChain)
    x = jnp.asarray(x) if finite else jnp.atleast_1d(as_float(x, "x"))
    if x.ndim != (not finite) or finite != jnp.issubdtype(x.dtype, jnp.integer):
        wanted = "an integer" if finite else "a vector"
        raise ValueError(f"`x` must be one state, {wanted}; got {x.dtype} of shape {x.shape}.")
    return x


def _in_context(dynamics: AbstractDynamics, x: Array, t: Any, u: Any) -> tuple[Any, Array, Row]:
    dtype = float_type(dynamics, x)
    dynamics, x, u = cast((dynamics, x, u), dtype)
    return dynamics, x, Row(jnp.zeros(0, dtype), t, t + 1, 1, u)


def _as_real(f: Function, row: Row) -> Function:
    return lambda x: jnp.asarray(f(x)).astype(row.dt.dtype)
