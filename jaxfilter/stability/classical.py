"""The Poincaré constant of a Markov process: the least μ(Γf) / var(f) under its invariant law."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..distributions import AbstractDistribution, Gaussian
from ..distributions.weighted import AbstractWeighted
from ..inference.propagation import without_observation
from ..models import JumpProcess, LinearSDE, Model
from ..numerics.linalg import matmul, matvec
from ..numerics.random import Stream, stream
from ..numerics.status import Status, first_failure, flag, outcome
from ..numerics.trees import cast, compiled, describe
from .arguments import check
from .chain import Chain, read_chain
from .laws import constant_diffusion, diffusion_law
from .quotients import (
    extreme_eigenvalue,
    ratio,
    slope_at_extremal,
    variance,
)
from .rayleigh import AbstractRayleigh, Dirichlet, Galerkin
from .volumes import FiniteVolume


class MarkovConstant(eqx.Module):
    """The outcome of `markov_poincare_constant`. Only `value` is differentiable.

    Attributes:
        value: The constant, or for a diffusion the quotient of the best trial function.
        standard_error: Its error if the law is a sample, and otherwise zero.
        extremal: That function, with mean 0 and variance 1: a value for each state of a chain, or
            a callable of one state.
        status: A `Status` code. After a failure the figures are NaN.
    """

    value: Float[Array, "*batch"]
    standard_error: Float[Array, "*batch"]
    extremal: Any
    status: Int[Array, "*batch"]


def markov_poincare_constant(
    model: Any,
    method: AbstractRayleigh | None = None,
    *,
    law: Any = None,
    key: Any = None,
    throw: bool = True,
) -> MarkovConstant:
    """The largest c with var(Pₜf) ≤ exp(-ct) var(f) for every f, under the invariant law.

    Γ has no factor ½, so for a reversible process c is twice the spectral gap. A chain's constant
    is exact. For a diffusion, trial functions bound it from above.

    Args:
        model: A `Model`, whose observation is left out, or a pair `(prior, dynamics)`.
        method: For a diffusion: `Galerkin`, `NeuralRayleigh` or `FiniteVolume`. By default the
            last on the line, and otherwise the first.
        law: A diffusion's invariant law, by default from `invariant_law`: a `Gaussian`,
            `GridDensity`, `Cubature` or `Particles`. Half of the particles fit the function, and
            the other half judge it.
        key: A random key, for `NeuralRayleigh`.
        throw: Whether a failure raises `FilterError`, where it is not traced.

    Example:
        >>> model = jf.zoo.double_well(depth=4.0, diffusion=1.0)
        >>> print(f"{jf.stability.markov_poincare_constant(model).value:.2f}")
        0.45
    """
    model = without_observation(model)
    if isinstance(model.dynamics, JumpProcess):
        if method is not None or law is not None:
            raise TypeError("A chain's constant is exact: leave out `method` and `law`.")
        found = _of_chain(read_chain(model, "markov_poincare_constant", sensor=False))
    else:
        if not isinstance(method, AbstractRayleigh | None):
            raise TypeError(
                f"`method` must be like jf.stability.Galerkin(); got {describe(method)}."
            )
        if not isinstance(law, Gaussian | AbstractWeighted | None):
            raise TypeError(
                "`law` must be a Gaussian, GridDensity, Cubature or Particles; got "
                f"{describe(law)}."
            )
        if law is not None and law.size != model.size:
            raise ValueError(f"`law` has {law.size} components, but the model has {model.size}.")
        found = _of_diffusion(model, method, law, key)
    if throw:
        check(found.status, model)
    return found


@compiled
def _of_chain(chain: Chain) -> MarkovConstant:
    law = chain.invariant()
    value, g = _slowest_mode(*lax.stop_gradient((chain.links(law), law)))
    lone = jnp.sum(law > 0) < 2
    quotient = jnp.sum(law * chain.carre_du_champ(g, g)) / jnp.where(lone, 1, variance(law, g))
    value = jnp.where(lone, jnp.inf, value + slope_at_extremal(quotient))
    return outcome(MarkovConstant, (value, jnp.zeros_like(value), g), chain.status)


def _slowest_mode(links: Float[Array, "k k"], law: Float[Array, " k"]) -> tuple[Array, Array]:
    """From the inverse of the energy, with g held at zero in the likeliest state.

    The elimination only adds positive terms, so rates may lie any distance apart.
    """
    states = jnp.arange(len(law), dtype=jnp.int32)
    free = (law > 0) & (states != jnp.argmax(law).astype(jnp.int32))
    unit = jnp.where(links.max() > 0, links.max(), 1)
    links, mask = links / unit, free.astype(law.dtype)

    def eliminate(
        state: tuple[Array, ...], j: Array
    ) -> tuple[tuple[Array, ...], tuple[Array, Array]]:
        links, leaks, inverse = state
        pivot = leaks[j] + links[j].sum()
        shares, stays = ratio(links[j], pivot), states != j
        kept = stays[:, None] & stays[None] & (states[:, None] != states[None])
        links = jnp.where(kept, links + jnp.outer(shares, links[j]), 0)
        state = links, leaks + shares * leaks[j], inverse + jnp.outer(shares, inverse[j])
        return state, (inverse[j], pivot)

    start = links * jnp.outer(mask, mask), mask * matvec(links, 1 - mask), jnp.diag(mask)
    rows, pivots = lax.scan(eliminate, start, states)[1]
    # A closed class apart from the likeliest state ends on a zero pivot, and costs no energy.
    apart = free & (pivots == 0)
    scales = jnp.where(apart.any(), apart.astype(law.dtype), ratio(mask, jnp.sqrt(pivots)))
    rows = scales[:, None] * (rows - matvec(rows, law)[:, None])
    weighted = rows * jnp.sqrt(law)[None]
    top, vector, _ = extreme_eigenvalue(matmul(weighted, weighted.T), -1)
    g = jnp.where(law > 0, ratio(matvec(rows.T, vector), jnp.sqrt(top)), 0)
    return jnp.where(apart.any(), 0, unit / top), g * jnp.sign(g[jnp.argmax(jnp.abs(g))])


@compiled
def _of_diffusion(
    model: Model, method: AbstractRayleigh | None, law: AbstractDistribution | None, key: Any
) -> MarkovConstant:
    dynamics, row = constant_diffusion(model, "markov_poincare_constant")
    if law is None:
        law, status = diffusion_law(model, "markov_poincare_constant")
    else:
        law, status = cast(law, row.dt.dtype), law.status()
    if method is None and isinstance(dynamics, LinearSDE) and not dynamics.angles:
        method = Galerkin(1)
    elif method is None:
        method = FiniteVolume() if FiniteVolume.serves(law, dynamics) else Galerkin()
    key = None if key is None else stream(key, Stream.STABILITY)
    estimate, extremal = method.solve(Dirichlet(dynamics, row), law, key)
    status = first_failure(status, flag(~jnp.isfinite(estimate.value), Status.NOT_FINITE))
    return outcome(MarkovConstant, (*estimate, extremal), status)
