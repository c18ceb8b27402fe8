"""A state-space model."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from ..distributions import AbstractDistribution, Categorical, Draw
from ..distributions.covariance import AbstractCovariance, Diffuse
from ..distributions.sampled import Sampled
from ..numerics.angles import wrap
from ..numerics.status import first_failure
from ..numerics.trees import float_type
from .chains import AbstractChain
from .coefficients import check_matrix
from .continuous import AbstractContinuousDynamics
from .dynamics import AbstractDynamics, SampledDynamics
from .linear import AbstractLinearDynamics
from .observations import AbstractObservation, LinearObservation, is_linear
from .row import Row


class Model(eqx.Module):
    """A hidden Markov state and its observations. Every method takes one of these.

    Args:
        prior: The law of the first state: a `Gaussian`, `Particles`, `Categorical` or
            `GridDensity`, or any object with `sample(key)`.
        dynamics: How the state moves.
        observation: How the data depend on the state.
    """

    prior: AbstractDistribution | Sampled
    dynamics: AbstractDynamics
    observation: AbstractObservation

    def __init__(self, prior: Any, dynamics: Any, observation: Any) -> None:
        for name, value, fits, example in [
            ("prior", prior, hasattr(prior, "sample"), "jf.Gaussian(mean, cov)"),
            ("dynamics", dynamics, isinstance(dynamics, AbstractDynamics), "jf.LinearDynamics"),
            (
                "observation",
                observation,
                isinstance(observation, AbstractObservation),
                "jf.LinearObservation",
            ),
        ]:
            if not fits:
                raise TypeError(f"`{name}` must be like {example}; got {type(value).__name__}.")
        self.prior = prior if isinstance(prior, AbstractDistribution | Sampled) else Sampled(prior)
        self.dynamics = dynamics
        self.observation = observation

    def __check_init__(self) -> None:
        if self.states is not None or isinstance(self.dynamics, AbstractChain):
            self._check_finite()
        elif isinstance(self.prior, AbstractDistribution):
            self._check_size(self.prior.size)

    @property
    def states(self) -> int | None:
        """The number of states of a finite chain; None if the state is a vector."""
        return self.prior.probs.shape[-1] if isinstance(self.prior, Categorical) else None

    @property
    def size(self) -> int:
        """The number of components of the state."""
        if isinstance(self.prior, AbstractDistribution):
            return self.prior.size
        return jax.eval_shape(lambda: self.prior.sample(jax.random.key(0))).size

    @property
    def uses_gaps(self) -> bool:
        """Whether the time between rows matters, or each row is simply one step."""
        return isinstance(self.dynamics, AbstractContinuousDynamics) or self.observation.accrues

    @property
    def is_observed_continuously(self) -> bool:
        """Whether evidence builds up while the state moves, not only at the rows' times."""
        return isinstance(self.dynamics, AbstractContinuousDynamics) and self.observation.accrues

    @property
    def is_diffuse(self) -> bool:
        return isinstance(getattr(self.prior, "covariance", None), Diffuse)

    def draw_prior(self, key: PRNGKeyArray, n: int) -> Draw:
        """`n` states that stand for the prior."""
        if self.is_diffuse:
            raise TypeError(
                "A diffuse prior cannot be sampled. Use Kalman, or give the prior a finite `cov`."
            )
        points, score = self.prior.represent(key, n)
        if self.states is not None:
            return Draw(points, score)
        if points.ndim > 2:
            raise ValueError(f"The prior must sample a vector; got shape {points.shape[1:]}.")
        points = points.reshape(n, -1).astype(float_type(self))
        self._check_size(points.shape[1])
        return Draw(wrap(points, self.dynamics.angles), score)

    def factorised(self) -> "Model":
        """The same model with its constant covariances factorised, for use in a loop."""

        def is_covariance(node: Any) -> bool:
            return isinstance(node, AbstractCovariance)

        return jax.tree.map(
            lambda node: node.factorised() if is_covariance(node) else node,
            self,
            is_leaf=is_covariance,
        )

    def for_gaps(self, longest: float | None) -> "Model":
        dynamics = self.dynamics.for_gaps(longest)
        if dynamics is self.dynamics:
            return self
        return eqx.tree_at(lambda model: model.dynamics, self, dynamics)

    def status(self, row: Row | None = None) -> Int[Array, ""]:
        """Whether the constant parameters are valid, or given a row, those in use there."""
        if row is None:
            parts = self.prior, self.dynamics, self.observation
            return first_failure(*(part.status() for part in parts))
        moving = jnp.where(row.transition, self.dynamics.status(row), 0)
        return first_failure(moving, self.observation.status(row))

    def _check_finite(self) -> None:
        name = type(self.dynamics).__name__
        if self.states is None:
            raise TypeError(f"{name} has finitely many states, so `prior` must be a Categorical.")
        if not isinstance(self.dynamics, AbstractChain | SampledDynamics):
            raise TypeError(
                "A Categorical prior needs MarkovChain, JumpProcess or SampledDynamics; got "
                f"{name}."
            )
        if is_linear(self.observation):
            raise TypeError(
                "The state of a finite chain is an integer. Observe it through "
                "NonlinearObservation(lambda x, t, u: levels[x], cov), or a Likelihood."
            )
        matrix = self.dynamics.matrix_at(None) if isinstance(self.dynamics, AbstractChain) else None
        if matrix is not None and len(matrix) != self.states:
            raise ValueError(f"`prior` has {self.states} states, but {name} has {len(matrix)}.")

    def _check_size(self, size: int) -> None:
        context = f"For a prior of {size} component{'s' * (size > 1)}"
        dynamics, observation = self.dynamics, self.observation
        if isinstance(dynamics, AbstractLinearDynamics) and not callable(dynamics.matrix):
            check_matrix(dynamics.matrix, f"{context}, the dynamics' `matrix`", size, size)
        if isinstance(observation, LinearObservation) and not callable(observation.matrix):
            check_matrix(observation.matrix, f"{context}, the observation's `matrix`", None, size)
