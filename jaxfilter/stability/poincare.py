"""The Poincaré constant of a filter (Kim and Mehta 2024), as a k × k eigenproblem."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..distributions import Categorical
from ..filters import Wonham
from ..inference import filter
from ..models import LinearSDE, Model
from ..numerics.linalg import epsilon
from ..numerics.random import Stream, stream
from ..numerics.status import first_failure, outcome
from ..numerics.trees import as_float, compiled
from .arguments import check, underflow
from .chain import Chain, constant_status, read_chain
from .gaussian import GaussianConstant, linear_gaussian
from .paths import Stepper, Steps, as_paths
from .quotients import (
    ratio,
)
from .sampler import Sampler
from .steps import run_status, steps_for


class FilterConstant(eqx.Module):
    """The outcome of `poincare_constant` for a chain. Only `value` is differentiable.

    Attributes:
        value: The constant c.
        standard_error: Its Monte Carlo error.
        spectrum: The rate at which each of the k - 1 modes of the prior is forgotten, from c
            upward. One too fast to resolve is infinite.
        extremal: The function g of the first state that is forgotten most slowly, with mean 0 and
            variance 1 under the prior.
        weight_spread: The standard deviation of the paths' weights, which shrinks with the step.
        steps: The number of time steps.
        status: A `Status` code. After a failure the figures are NaN.
    """

    value: Float[Array, "*batch"]
    standard_error: Float[Array, "*batch"]
    spectrum: Float[Array, "*batch modes"]
    extremal: Float[Array, "*batch k"]
    weight_spread: Float[Array, "*batch"]
    steps: Int[Array, "*batch"]
    status: Int[Array, "*batch"]


def poincare_constant(
    model: Model,
    tau: Any = 1.0,
    *,
    key: Any = None,
    paths: int = 4096,
    steps: int | None = None,
    throw: bool = True,
) -> FilterConstant | GaussianConstant:
    """The rate c at which the filter forgets the worst direction of its prior, over a time `tau`.

    exp(-τc) is the largest share of the variance of a function g(X₀) that X_τ explains once the
    observations are known. It is the top eigenvalue of the Fisher information that the filter
    keeps about its prior, which is averaged here over sampled observations. The `value` is
    differentiable in the rates, the sensor, the prior and `tau`.

    Args:
        model: A `JumpProcess` observed through `Increments`. A linear Gaussian model gets
            `closed_forms.linear_gaussian`, which needs no key.
        tau: The horizon.
        key: A random key.
        paths: The least number of observation paths.
        steps: The number of time steps. By default it follows the rates and the sensor.
        throw: Whether a failure raises `FilterError`, where it is not traced.

    Example:
        >>> model = jf.zoo.hidden_markov([[-1.0, 1.0], [2.0, -2.0]], [2.0, 0.0], [0.5, 0.5])
        >>> found = jf.stability.poincare_constant(model, tau=1.0, key=jax.random.key(0))
        >>> print(f"{found.value:.1f} ± {found.standard_error:.2f}")
        7.3 ± 0.01
    """
    if isinstance(model, Model) and isinstance(model.dynamics, LinearSDE):
        return linear_gaussian(model, tau, throw=throw)
    chain, tau = read_chain(model, "poincare_constant"), as_float(tau, "tau", scalar=True)
    found = constant_in(chain, tau, key, as_paths(paths), steps_for(chain, tau, steps))
    if throw:
        check(found.status, model)
    return found


@compiled
def constant_in(chain: Chain, tau: Array, key: Any, count: int, steps: Steps) -> FilterConstant:
    tau, key = tau.astype(chain.prior.dtype), stream(key, Stream.STABILITY)
    log_share, found = Sampler(Stepper(chain, tau, steps), chain.prior, key, count).log_share()
    kept, fixed = found.shares[0], lax.stop_gradient(tau)
    resolved = jnp.where(found.shares > 8 * epsilon(tau) * kept, jnp.minimum(found.shares, 1), 0)
    status = first_failure(
        constant_status(chain, tau),
        run_status(chain, tau, steps, kept),
        underflow(kept),
    )
    # Over a very short horizon, the rounding of each step outweighs the sampling.
    rounding = jnp.asarray(steps).astype(tau.dtype) * epsilon(tau)
    error = jnp.hypot(found.standard_error / kept, rounding) / fixed
    spectrum = jnp.log(1 / resolved) / fixed
    figures = (0 - log_share) / tau, error, spectrum, found.extremal, found.spread
    return outcome(FilterConstant, figures, status, steps=jnp.asarray(steps, jnp.int32))


def terminal_function(model: Model, g: Any, ys: Any, **options: Any) -> Float[Array, "time k"]:
    """F(y) = E[g(X₀) | Xₜ = y, Z] less its mean under the filter, at each row of a series.

    For the `extremal` g of `poincare_constant`, the row at `tau` is the function F of the last
    state and the observations that attains the constant. `options` are those of `jf.filter`.
    """
    chain, g = read_chain(model, "terminal_function", sensor=False), as_float(g, "g")
    if g.shape != chain.prior.shape:
        raise ValueError(f"`g` must have shape {chain.prior.shape}; got {g.shape}.")

    def probs(prior: Array) -> Any:
        tilted = Model(Categorical(prior), model.dynamics, model.observation)
        return filter(Wonham(), tilted, ys, **options).probs

    check(chain.status, model)
    law, change = jax.jvp(probs, (chain.prior,), (chain.prior * g.astype(chain.prior.dtype),))
    return ratio(change, law)
