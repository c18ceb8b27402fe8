"""The directions that `PolicyGradient` can descend along."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray

from ..numerics.linalg import matmul, matvec, row_norms
from ..numerics.lyapunov import solve_lyapunov
from ..numerics.products import weighted_total
from ..numerics.random import normal, require_key, split
from ..numerics.trees import as_count, as_float, as_length
from .closed_loop import Run
from .local import Local
from .policies import NetworkPolicy
from .problem import Problem

_NETWORK_STARTS = 32


class Objective(NamedTuple):
    """The mean cost from x₀ ~ N(0, spread²), as a function of a gain or of a network's arrays."""

    problem: Problem
    local: Local
    spread: Float[Array, " d"]
    template: NetworkPolicy | None

    def policy(self, params: Any) -> NetworkPolicy:
        assert self.template is not None
        network = eqx.combine(params, self.template.network)
        return NetworkPolicy(self.template.equilibrium, self.template.base, network)

    def feedback(self, params: Any, x: Float[Array, " d"]) -> Float[Array, " m"]:
        return matvec(params, x) if self.template is None else self.policy(params).feedback(x, 0)

    def gain(self, params: Any) -> Float[Array, "m d"]:
        if self.template is None:
            return params
        return jax.jacfwd(lambda x: self.feedback(params, x))(jnp.zeros_like(self.spread))


class AbstractGradient(eqx.Module):
    """`model_free` reads only the simulator's values; `exact` reads A and B, with no samples."""

    model_free: eqx.AbstractClassVar[bool]
    exact: eqx.AbstractClassVar[bool]

    @abc.abstractmethod
    def estimate(self, objective: Objective, params: Any, key: Any) -> tuple[Float[Array, ""], Any]:
        """The cost, and the direction in which it rises."""

    @abc.abstractmethod
    def default_optimizer(self, size: int) -> optax.GradientTransformation:
        """The optimiser for `size` parameters, when none is given."""

    @abc.abstractmethod
    def calls(self, objective: Objective) -> int:
        """The simulator calls in one estimate."""


class _AbstractExact(AbstractGradient):
    """With P the gain's value matrix, E = RK + BᵀP, or RK + BᵀP(A + BK) in discrete time."""

    model_free: ClassVar[bool] = False
    exact: ClassVar[bool] = True

    def estimate(self, objective: Objective, params: Any, key: Any) -> tuple[Float[Array, ""], Any]:
        problem, local = objective.problem, objective.local
        value = local.value_of(problem, params)
        cost = jnp.sum(objective.spread**2 * jnp.diag(value)) / 2
        newton = params - local.best_gain(problem, value)
        return cost, self.direction(objective, params, local.curvature(problem, value), newton)

    @abc.abstractmethod
    def direction(
        self, objective: Objective, gain: Array, curvature: Array, newton: Array
    ) -> Array:
        """E is `curvature @ newton`."""

    def default_optimizer(self, size: int) -> optax.GradientTransformation:
        return optax.sgd(1.0)

    def calls(self, objective: Objective) -> int:
        return 0


class ExactGradient(_AbstractExact):
    """∇J = E X, where X is the state's covariance summed over time. It reads A and B."""

    def direction(
        self, objective: Objective, gain: Array, curvature: Array, newton: Array
    ) -> Array:
        closed, discrete = objective.local.closed_loop(gain), objective.problem.is_discrete
        visits = solve_lyapunov(closed.T, jnp.diag(objective.spread**2), discrete)
        return matmul(matmul(curvature, newton), visits)


class NaturalGradient(_AbstractExact):
    """E = ∇J X⁻¹. It reads A and B."""

    def direction(
        self, objective: Objective, gain: Array, curvature: Array, newton: Array
    ) -> Array:
        return matmul(curvature, newton)


class GaussNewton(_AbstractExact):
    """R⁻¹E. At its default rate of 1 this is Kleinman's iteration. It reads A and B."""

    def direction(
        self, objective: Objective, gain: Array, curvature: Array, newton: Array
    ) -> Array:
        return newton


class _AbstractSampled(AbstractGradient):
    """Rollouts last `duration`: by default 10, or 100 steps in discrete time."""

    exact: ClassVar[bool] = False
    dt: eqx.AbstractVar[float]
    duration: eqx.AbstractVar[float | None]

    def run(self, objective: Objective) -> Run:
        problem = objective.problem
        duration = round(self.duration or 100) if problem.is_discrete else self.duration or 10.0
        return Run(problem, duration, self.dt, training=True)

    def rollout(self, objective: Objective, params: Any, start: Array, key: Any) -> Array:
        return self.run(objective)(lambda x, t: objective.feedback(params, x), start, key)[1]

    def random_starts(self, objective: Objective, count: int, key: Any) -> Float[Array, "n d"]:
        spread = objective.spread
        return spread[None, :] * normal(require_key(key, self), (count, len(spread)), spread.dtype)


class Autodiff(_AbstractSampled):
    """Reverse-mode differentiation through rollouts. Only their forward calls are counted.

    Args:
        samples: The number of random starts in each estimate. By default a linear gain starts once
            from each axis, which is exact for a linear system, and a network from 32 random states.
        dt: The longest step of a rollout.
        duration: A rollout's length: by default 10, or 100 steps in discrete time.
    """

    model_free: ClassVar[bool] = False
    samples: int | None = eqx.field(static=True)
    dt: float = eqx.field(static=True)
    duration: float | None = eqx.field(static=True)

    def __init__(
        self, samples: int | None = None, *, dt: float = 0.1, duration: float | None = None
    ) -> None:
        self.samples = None if samples is None else as_count(samples, "samples")
        self.dt, self.duration = _read_rollouts(dt, duration)

    def estimate(self, objective: Objective, params: Any, key: Any) -> tuple[Float[Array, ""], Any]:
        count = self._random_count(objective)
        if count or objective.problem.is_noisy:
            key, noise_key = split(require_key(key, self))
            keys = split(noise_key, count or len(objective.spread))
        else:
            keys = None
        starts = self.random_starts(objective, count, key) if count else jnp.diag(objective.spread)

        def cost(params: Any) -> Array:
            costs = jax.vmap(lambda x, key: self.rollout(objective, params, x, key))(starts, keys)
            return costs.mean() if count else costs.sum()

        return jax.value_and_grad(cost)(params)

    def default_optimizer(self, size: int) -> optax.GradientTransformation:
        return optax.adam(min(0.05, 0.5 / size**0.5))

    def calls(self, objective: Objective) -> int:
        return self.run(objective).calls * (self._random_count(objective) or len(objective.spread))

    def _random_count(self, objective: Objective) -> int | None:
        return self.samples or (None if objective.template is None else _NETWORK_STARTS)


class _AbstractZerothOrder(_AbstractSampled):
    """The mean of (p / r) Ĵ(θ + r V) V, over directions V on the unit sphere of p parameters."""

    model_free: ClassVar[bool] = True
    signs: eqx.AbstractClassVar[tuple[float, ...]]
    samples: eqx.AbstractVar[int]
    radius: eqx.AbstractVar[Float[Array, ""]]

    def estimate(self, objective: Objective, params: Any, key: Any) -> tuple[Float[Array, ""], Any]:
        flat, unflatten = ravel_pytree(params)
        start_key, direction_key, noise_key = split(require_key(key, self), 3)
        directions = normal(direction_key, (self.samples, flat.size), flat.dtype)
        directions /= row_norms(directions)[:, None]
        starts, keys = (
            self.random_starts(objective, self.samples, start_key),
            split(noise_key, self.samples),
        )
        # The rollouts of a pair share their start and their noise.
        directions = jnp.concatenate([sign * directions for sign in self.signs])
        starts, keys = (jnp.concatenate([part] * len(self.signs)) for part in (starts, keys))

        def cost(direction: Array, start: Array, key: PRNGKeyArray) -> Array:
            return self.rollout(objective, unflatten(flat + self.radius * direction), start, key)

        costs = jax.vmap(cost)(directions, starts, keys)
        total = weighted_total(costs, directions)
        return costs.mean(), unflatten(flat.size / self.radius / len(costs) * total)

    def calls(self, objective: Objective) -> int:
        return self.run(objective).calls * self.samples * len(self.signs)


class OnePoint(_AbstractZerothOrder):
    """The one-point estimator of Fazel, Ge, Kakade and Mesbahi: one rollout for each direction.

    Args:
        samples: The number of directions in each estimate.
        radius: How far to perturb the parameters. Every perturbed policy should be stabilising.
        dt: The longest step of a rollout.
        duration: A rollout's length: by default 10, or 100 steps in discrete time.
    """

    signs: ClassVar[tuple[float, ...]] = (1.0,)
    samples: int = eqx.field(static=True)
    radius: Float[Array, ""]
    dt: float = eqx.field(static=True)
    duration: float | None = eqx.field(static=True)

    def __init__(
        self, samples: int = 5000, radius: Any = 0.4, *, dt: float = 0.1, duration: Any = None
    ) -> None:
        self.samples = as_count(samples, "samples")
        self.radius = as_float(radius, "radius", scalar=True)
        self.dt, self.duration = _read_rollouts(dt, duration)

    def default_optimizer(self, size: int) -> optax.GradientTransformation:
        return optax.sgd(lambda step: 0.2 / (1 + jnp.asarray(step, self.radius.dtype) / 25))


class TwoPoint(_AbstractZerothOrder):
    """The two-point estimator of Mohammadi, Soltanolkotabi and Jovanović: opposite perturbations.

    The arguments are those of `OnePoint`.
    """

    signs: ClassVar[tuple[float, ...]] = (1.0, -1.0)
    samples: int = eqx.field(static=True)
    radius: Float[Array, ""]
    dt: float = eqx.field(static=True)
    duration: float | None = eqx.field(static=True)

    def __init__(
        self, samples: int = 20, radius: Any = 1e-3, *, dt: float = 0.1, duration: Any = None
    ) -> None:
        self.samples = as_count(samples, "samples")
        self.radius = as_float(radius, "radius", scalar=True)
        self.dt, self.duration = _read_rollouts(dt, duration)

    def default_optimizer(self, size: int) -> optax.GradientTransformation:
        # The estimate's variance grows as size / samples.
        return optax.sgd(min(0.2, 0.06 * self.samples / size))


def _read_rollouts(dt: Any, duration: Any) -> tuple[float, float | None]:
    return as_length(dt, "dt"), None if duration is None else as_length(duration, "duration")
