"""Choosing a sensor that makes the filter forget quickly."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from ..models import Model
from ..numerics.random import as_key
from ..numerics.trees import as_count, as_float, compiled, is_traced
from .arguments import check
from .chain import Chain, read_chain
from .networks import descend, fading_adam
from .paths import Steps, as_paths
from .poincare import FilterConstant, constant_in
from .steps import steps_for

_LEARNING_RATE = 0.1


class SensorDesign(NamedTuple):
    """The outcome of `design_sensor`. Histories begin with the start and end with the result.

    Attributes:
        h: The final signal in each state, for unit noise.
        history: The signal at each iteration.
        values: Its Poincaré constant.
        standard_errors: The error of each value.
    """

    h: Float[Array, "k m"]
    history: Float[Array, "iterations k m"]
    values: Float[Array, " iterations"]
    standard_errors: Float[Array, " iterations"]


def design_sensor(
    model: Model,
    tau: Any = 1.0,
    *,
    key: Any,
    power: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    iterations: int = 100,
    paths: int = 1024,
) -> SensorDesign:
    """Raise the filter's Poincaré constant by gradient ascent on h, at a fixed signal power.

    It climbs from the model's own sensor to a local maximum, with fresh noise at each step.

    Args:
        model: A concrete `JumpProcess` observed through `Increments`.
        tau: The horizon.
        key: A random key.
        power: The variance of h under the prior, summed over the sensors, for unit noise. By
            default it is the model's own. The mean of h is zero.
        optimizer: It moves h at unit power. By default Adam, with a learning rate that falls from
            0.1 to zero.
        iterations: The number of steps.
        paths: The paths of each step.
    """
    chain, tau = read_chain(model, "design_sensor"), as_float(tau, "tau", scalar=True)
    if is_traced((chain, tau, key)):
        raise TypeError("`design_sensor` runs its own loop: call it outside jit, vmap and grad.")
    check(chain.status, model)
    iterations, count, key = as_count(iterations, "iterations"), as_paths(paths), as_key(key)
    shape, own = _standardised(chain.levels, chain.prior)
    power = own if power is None else as_float(power, "power", scalar=True).astype(own.dtype)
    if not own > 0:
        raise ValueError("The ascent needs a start: give the model an `h` that is not constant.")
    if not 0 < power < jnp.inf:
        raise ValueError(f"`power` must be positive and finite; got {power}.")
    optimizer = optimizer or fading_adam(_LEARNING_RATE, iterations)
    memory, records = optimizer.init(shape), []
    for number in range(iterations + 1):
        chain = chain._replace(levels=jnp.sqrt(power) * shape)
        steps = steps_for(chain, tau, None)
        found, slope = _slope(chain, tau, jax.random.fold_in(key, number), count, steps)
        check(found.status, model)
        records.append((chain.levels, found.value, found.standard_error))
        shape, memory = descend(optimizer, shape, memory, slope)
        shape = _standardised(shape, chain.prior)[0]
    history, values, errors = map(jnp.stack, zip(*records, strict=True))
    return SensorDesign(history[-1], history, values, errors)


@compiled
def _standardised(levels: Any, prior: Array) -> tuple[Array, Array]:
    """The levels at mean 0 and power 1, and the power that they had."""
    centred = levels - levels[:1]
    centred -= jnp.sum(prior[:, None] * centred, axis=0, keepdims=True)
    power = jnp.sum(prior[:, None] * centred**2)
    return centred / jnp.sqrt(power), power


@compiled
def _slope(chain: Chain, tau: Array, key: Any, count: int, steps: Steps) -> tuple[Any, Array]:
    """The constant, and its fall along the sphere of sensors of the same power."""
    shape, power = _standardised(chain.levels, chain.prior)

    def loss(shape: Array) -> tuple[Array, FilterConstant]:
        levels = jnp.sqrt(power) * _standardised(shape, chain.prior)[0]
        found = constant_in(chain._replace(levels=levels), tau, key, count, steps)
        return -found.value, found

    return jax.grad(loss, has_aux=True)(shape)[::-1]
