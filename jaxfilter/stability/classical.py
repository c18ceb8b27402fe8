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
from ..numerics.linalg import matmul
from ..numerics.random import Stream, stream
from ..numerics.status import Status, first_failure, flag, outcome
from ..numerics.trees import cast, compiled, describe
from .chain import Chain, as_state_function, check, complement, extreme_eigenvalue, read_chain
from .laws import constant_diffusion, diffusion_law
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
        >>> print(f"{jf.stability.markov_poincare_constant(model).value:.4f}")
        0.4546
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
    if len(chain.prior) < 2:
        raise ValueError("A Poincaré constant needs a chain with two states or more.")
    law = chain.invariant()
    # Functions that live on transient states have no variance, and are moved out of the way.
    absent = complement(law) * (law == 0).astype(law.dtype)[None]
    far = lax.stop_gradient(8 * chain.fastest)
    value, vector, _ = extreme_eigenvalue(chain.energy(law) + far * matmul(absent, absent.T), 0)
    value = jnp.where(
        jnp.sum(law > 0) < 2, jnp.inf, value - lax.stop_gradient(jnp.minimum(value, 0))
    )
    extremal = lax.stop_gradient(as_state_function(law, vector))
    return outcome(MarkovConstant, (value, jnp.zeros_like(value), extremal), chain.status)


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
