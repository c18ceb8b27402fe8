"""The ways for `DualEnKF` to draw its random inputs and take a step."""

import abc
import math
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ..numerics.linalg import (
    diagonal,
    identity_like,
    inner,
    inverse_root,
    invert_gram,
    invert_lower,
    matmul,
    row_means,
    sandwich,
    small_cholesky,
)
from ..numerics.random import normal, split
from .ensemble import Heat
from .marching import Moment
from .problem import Problem
from .simulators import Sampler

# One member to a column: passes over many members with few components vectorise this way round.
Members = Float[Array, "d n"]


class Ensemble(NamedTuple):
    """Members at a temperature of 1, with their mean, and their covariance, which estimates P⁻¹."""

    members: Members
    mean: Float[Array, "d 1"]
    cov: Float[Array, "d d"]


class Backward(NamedTuple):
    """A problem's dynamics over one backward step of length `h`."""

    heat: Heat
    h: float

    @property
    def problem(self) -> Problem:
        return self.heat.problem

    def slopes(self, members: Members, cov: Array, moment: Moment) -> Members:
        """f(Y, ξ/√h) at the working temperature, for ξ of covariance R⁻¹ from the white noise."""
        scale, keys = (
            self._scale(cov),
            None if moment.key is None else split(moment.key, members.shape[1]),
        )
        field = jax.vmap(self.problem.field, (1, None, 1, 0), 1)
        return (
            field(scale * members, moment.t, matmul(scale * self._kick_root(), moment.noise), keys)
            / scale
        )

    def spread(self, state: Ensemble) -> Float[Array, " d"]:
        return self._scale(state.cov) * jnp.sqrt(diagonal(state.cov))

    def _kick_root(self) -> Float[Array, "m m"]:
        return inverse_root(self.problem.R) / math.sqrt(self.h)

    def _scale(self, cov: Array) -> Any:
        variances = jnp.concatenate([diagonal(cov), (self._kick_root() ** 2).sum(axis=1)])
        return self.heat.scale(2 * jnp.sqrt(variances))

    def excess(self) -> Float[Array, "d d"] | None:
        """The rate at which to remove covariance: what the simulator's noise adds, and θΣ."""
        problem = self.problem
        if isinstance(problem.dynamics, Sampler):
            assert self.heat.temperature is not None
            share = self.h / problem.dynamics.dt / self.heat.temperature
            return share * problem.intensity + problem.aversion
        return None if problem.risk is None else problem.aversion


class AbstractScheme(eqx.Module):
    """An `orthogonal` scheme leaves no sampling error in a linear, noise-free problem."""

    orthogonal: eqx.AbstractClassVar[bool]
    stages: eqx.AbstractClassVar[int]
    longest_step: eqx.AbstractClassVar[float]

    def start(self, n: int, root: Array, key: PRNGKeyArray) -> Ensemble:
        noise = normal(key, (len(root), n), root.dtype)
        return _measured(matmul(root, self.prepare(noise, noise[:0])))

    def prepare(self, noise: Float[Array, "k n"], members: Float[Array, "j n"]) -> Array:
        """If `orthogonal`, the noise made exactly white and uncorrelated with the members."""
        width, n = noise.shape
        if not self.orthogonal:
            return noise
        basis, upper = jnp.linalg.qr(jnp.vstack([jnp.ones_like(noise[:1]), members, noise]).T)
        return (math.sqrt(n - 1) * jnp.sign(diagonal(upper))[:, None] * basis.T)[-width:]

    @abc.abstractmethod
    def step(self, system: Backward, state: Ensemble, moment: Moment) -> Ensemble: ...


class _AbstractEuler(AbstractScheme):
    stages: ClassVar[int] = 1
    longest_step: ClassVar[float] = 0.5

    def step(self, system: Backward, state: Ensemble, moment: Moment) -> Ensemble:
        (members, mean, cov), problem, h = state, system.problem, system.h
        slopes = system.slopes(
            members, cov, moment._replace(noise=self.prepare(moment.noise, members))
        )
        pull, excess = h / 2 * matmul(cov, problem.Q), system.excess()
        shrink = 0 if excess is None else h / 2 * matmul(excess, invert_gram(small_cholesky(cov)))
        pulled = matmul(identity_like(cov) - pull - shrink, members) - matmul(pull - shrink, mean)
        return _measured(pulled - h * slopes)


class Independent(_AbstractEuler):
    """The published scheme: Euler steps and independent noise. The error is of order n^-½ + dt."""

    orthogonal: ClassVar[bool] = False


class Orthogonal(_AbstractEuler):
    """Euler steps and orthogonal noise. d + m + 1 members leave an error of order dt alone."""

    orthogonal: ClassVar[bool] = True


class Split(AbstractScheme):
    """Half an analysis, a midpoint step with orthogonal noise, and the other half: order dt²."""

    orthogonal: ClassVar[bool] = True
    stages: ClassVar[int] = 2
    longest_step: ClassVar[float] = 1.0

    def step(self, system: Backward, state: Ensemble, moment: Moment) -> Ensemble:
        problem, h, excess = system.problem, system.h, system.excess()

        def analysed(cov: Array) -> Array:
            root = small_cholesky(cov)
            information = identity_like(cov) + h / 2 * sandwich(root.T, problem.Q)
            root = matmul(root, inverse_root(information))
            return matmul(root, root.T)

        def deflated(cov: Array) -> Array:
            return cov if excess is None else cov - h / 2 * excess

        members = _recoloured(state, deflated(analysed(state.cov))).members
        moment = moment._replace(noise=self.prepare(moment.noise, members))
        middle = members - h / 2 * system.slopes(members, state.cov, moment)
        halfway = moment if problem.horizon is None else moment._replace(t=moment.t - h / 2)
        moved = _measured(members - h * system.slopes(middle, state.cov, halfway))
        return _recoloured(moved, analysed(deflated(moved.cov)))


def _measured(members: Members) -> Ensemble:
    # The mean stays well inside the spread, so the members need no pass to centre them.
    n, mean = members.shape[1], row_means(members)[:, None]
    return Ensemble(members, mean, (inner(members, members) - n * mean * mean.T) / (n - 1))


def _recoloured(state: Ensemble, cov: Float[Array, "d d"]) -> Ensemble:
    """The members, centred and moved linearly to have covariance `cov`."""
    change = matmul(small_cholesky(cov), invert_lower(small_cholesky(state.cov)))
    return Ensemble(matmul(change, state.members - state.mean), jnp.zeros_like(state.mean), cov)
