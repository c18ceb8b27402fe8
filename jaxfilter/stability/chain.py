"""A jump process in white noise as three arrays, and the algebra of its rate matrix."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..distributions import Categorical
from ..models import Increments, JumpProcess, Model, Row
from ..numerics.integrators import exponential
from ..numerics.linalg import diagonal, epsilon, identity_like, matmul, matvec, safe_sqrt, sandwich
from ..numerics.loops import repeat_while
from ..numerics.status import Status, first_failure, flag, poison
from ..numerics.trees import all_finite, cast, compiled, describe, float_type
from .arguments import check, horizon_status, unit_row
from .quotients import (
    complement,
    ratio,
)

_MOST_SQUARINGS = 256
_ALSO_LINEAR = {
    "poincare_constant",
    "controllable_subspace",
    "is_observable",
    "is_ergodic",
    "is_detectable",
}


class Chain(NamedTuple):
    """`levels` is h for unit noise, and `status` says whether the model was valid."""

    rates: Float[Array, "k k"]
    levels: Float[Array, "k m"]
    prior: Float[Array, " k"]
    status: Int[Array, ""]

    @property
    def fastest(self) -> Float[Array, ""]:
        return jnp.abs(diagonal(self.rates)).max()

    @property
    def centred_levels(self) -> Float[Array, "k m"]:
        """h about the middle of its range. A constant tells the filter nothing."""
        middle = (self.levels.max(0, keepdims=True) + self.levels.min(0, keepdims=True)) / 2
        return self.levels - lax.stop_gradient(middle)

    def transition(self, duration: Float[Array, ""]) -> Float[Array, "k k"]:
        matrix = exponential(self.rates, duration)
        # Rounding must leave no negative entry, but one that is zero still has a slope.
        return jnp.where(matrix < 0, 0, matrix)

    def carre_du_champ(self, f: Float[Array, " k"], g: Float[Array, " k"]) -> Float[Array, " k"]:
        """Γ(f, g) at each state."""
        return jnp.sum(self.rates * (f[None] - f[:, None]) * (g[None] - g[:, None]), axis=1)

    def links(self, law: Float[Array, " k"]) -> Float[Array, "k k"]:
        """The flow of probability between each pair of states, both ways together."""
        flows = law[:, None] * (self.rates - jnp.diag(diagonal(self.rates)))
        return flows + flows.T

    def energy(self, law: Float[Array, " k"]) -> Float[Array, "modes modes"]:
        """The quadratic form law(Γg), on the coordinates of g in `complement(law)`."""
        links, root = self.links(law), safe_sqrt(law)
        form = ratio(ratio(jnp.diag(links.sum(1)) - links, root[:, None]), root[None])
        return sandwich(complement(law), form)

    def limit(self) -> Float[Array, "k k"]:
        """exp(A t) as t → ∞. Every term is positive, so rates may lie any distance apart."""
        fastest = lax.stop_gradient(self.fastest)
        step = identity_like(self.rates) + self.rates / jnp.where(fastest > 0, 2 * fastest, 1)

        def square(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            power = matmul(state[0], state[0])
            power /= power.sum(1, keepdims=True)
            return power, jnp.any(jnp.abs(power - state[0]) > epsilon(power) ** 0.75 * power)

        return repeat_while(lambda _, s: s[1], square, _MOST_SQUARINGS, (step, jnp.array(True)))[0]

    def invariant(self) -> Float[Array, " k"]:
        """The law that the prior tends to."""
        return matvec(self.limit().T, self.prior)


def read_chain(model: Any, user: str, sensor: bool = True) -> Chain:
    """The arrays of a model. Without `sensor`, any observation will do and `levels` is zero."""
    if not (isinstance(model, Model) and isinstance(model.dynamics, JumpProcess)):
        got = f"a {describe(model.dynamics)}" if isinstance(model, Model) else describe(model)
        raise TypeError(
            f"`{user}` needs a jf.Model with a JumpProcess, such as jf.zoo.hidden_markov; got "
            f"{got}.{' A LinearSDE will do too.' * (user in _ALSO_LINEAR)} `forgetting` serves any "
            "model."
        )
    if sensor and not isinstance(model.observation, Increments):
        raise TypeError(
            f"`{user}` needs the state observed in white noise: wrap a NonlinearObservation in "
            "jf.Increments. `forgetting` serves any model."
        )
    if model.states == 1:
        raise ValueError(f"`{user}` needs a chain with two states or more.")
    return _read_chain(model, user, sensor)


def valid_chain(model: Any, user: str, sensor: bool = True) -> Chain:
    """For results that carry no status: an invalid model raises, or if it is traced gives NaN."""
    chain = read_chain(model, user, sensor)
    check(chain.status, model)
    return poison(chain, chain.status != 0)


@compiled
def _read_chain(model: Model, user: str, sensor: bool) -> Chain:
    model = cast(model, float_type(model))
    prior, dynamics, observation = model.prior, model.dynamics, model.observation
    assert isinstance(prior, Categorical)
    assert isinstance(dynamics, JumpProcess)

    def read(row: Row) -> tuple[Any, ...]:
        if not (sensor and isinstance(observation, Increments)):
            return dynamics.matrix_at(row), *[jnp.zeros_like(prior.probs)[:, None]] * 2
        levels = jax.vmap(partial(observation.expected, row=row))(prior.nodes)
        whitener = observation.noise_at(row, levels.shape[1]).whitener(
            jnp.ones(levels.shape[1], bool)
        )
        return dynamics.matrix_at(row), levels, jax.vmap(whitener)(levels)

    row = unit_row(read, prior.probs.dtype, user)
    rates, signals, levels = read(row)
    status = first_failure(
        model.status(),
        dynamics.status(row),
        flag(~all_finite(signals), Status.NOT_FINITE),
        flag(~all_finite(levels), Status.SINGULAR_OBSERVATION),
    )
    rates -= jnp.diag(diagonal(rates))
    return Chain(rates - jnp.diag(rates.sum(1)), levels, prior.probs / prior.probs.sum(), status)


def constant_status(chain: Chain, tau: Array) -> Int[Array, ""]:
    """Whether the chain has a Poincaré constant at its prior."""
    lone = flag(jnp.sum(chain.prior > 0) < 2, Status.POINT_MASS)
    return first_failure(chain.status, horizon_status(tau), lone)
