"""The ways for `DualEnKF` to draw its random inputs and take a step."""

import abc
import math
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ..numerics.linalg import (
    cross,
    diagonal,
    identity_like,
    inverse_root,
    invert_gram,
    invert_lower,
    matmul,
    sandwich,
    small_cholesky,
)
from ..numerics.random import normal, split
from .problem import Problem
from .simulators import Sampler

Members = Float[Array, "n d"]


class Ensemble(NamedTuple):
    """Members at unit temperature, whose covariance estimates P⁻¹."""

    members: Members
    cov: Float[Array, "d d"]


class Backward(NamedTuple):
    """A problem's dynamics over one backward step of length `h`, at a temperature of scale²."""

    problem: Problem
    h: float
    scale: Float[Array, ""]

    def slopes(self, members: Members, t: Any, noise: Float[Array, "n m"], key: Any) -> Members:
        """f(Y, ξ/√h), for ξ of covariance R⁻¹ made from white `noise`."""
        root = self.scale / math.sqrt(self.h) * inverse_root(self.problem.R)
        keys = split(key, len(members)) if self.problem.is_sampled else None
        field = jax.vmap(self.problem.field, (0, None, 0, 0))
        return field(self.scale * members, t, matmul(noise, root.T), keys) / self.scale

    def excess(self) -> Float[Array, "d d"] | None:
        """The rate at which to remove covariance: what the simulator's noise adds, and θΣ."""
        problem = self.problem
        if isinstance(problem.dynamics, Sampler):
            share = self.h / problem.dynamics.dt / self.scale**2
            return share * problem.intensity + problem.aversion
        return None if problem.risk is None else problem.aversion


class AbstractScheme(eqx.Module):
    """An `orthogonal` scheme leaves no sampling error in a linear, noise-free problem."""

    orthogonal: eqx.AbstractClassVar[bool]
    stages: eqx.AbstractClassVar[int]

    def start(self, n: int, root: Float[Array, "d d"], key: PRNGKeyArray) -> Ensemble:
        return _measured(matmul(self.draw(jnp.zeros((n, 0), root.dtype), len(root), key), root.T))

    def draw(self, members: Float[Array, "n k"], width: int, key: PRNGKeyArray) -> Array:
        """White noise; if `orthogonal`, exactly so, and uncorrelated with the members."""
        noise = normal(key, (len(members), width), members.dtype)
        if not self.orthogonal:
            return noise
        basis, upper = jnp.linalg.qr(jnp.hstack([jnp.ones_like(noise[:, :1]), members, noise]))
        return (math.sqrt(len(members) - 1) * jnp.sign(diagonal(upper))[None, :] * basis)[
            :, -width:
        ]

    @abc.abstractmethod
    def step(self, system: Backward, state: Ensemble, t: Array, key: PRNGKeyArray) -> Ensemble: ...


class _AbstractEuler(AbstractScheme):
    stages: ClassVar[int] = 1

    def step(self, system: Backward, state: Ensemble, t: Array, key: PRNGKeyArray) -> Ensemble:
        (members, cov), problem, h = state, system.problem, system.h
        noise_key, simulator_key = split(key) if problem.is_sampled else (key, None)
        noise = self.draw(members, len(problem.R), noise_key)
        mean = members.mean(axis=0, keepdims=True)
        pull = matmul(members + mean, matmul(problem.Q, cov))
        if (excess := system.excess()) is not None:
            pull += matmul(members - mean, matmul(invert_gram(small_cholesky(cov)), excess))
        slopes = system.slopes(members, t, noise, simulator_key)
        return _measured(members - h * slopes - h / 2 * pull)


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

    def step(self, system: Backward, state: Ensemble, t: Array, key: PRNGKeyArray) -> Ensemble:
        problem, h, excess = system.problem, system.h, system.excess()
        noise_key, simulator_key = split(key)

        def analysed(cov: Array) -> Array:
            root = small_cholesky(cov)
            root = matmul(
                root, inverse_root(identity_like(cov) + h / 2 * sandwich(root.T, problem.Q))
            )
            return matmul(root, root.T)

        def deflated(cov: Array) -> Array:
            return cov if excess is None else cov - h / 2 * excess

        members = _recoloured(state, deflated(analysed(state.cov))).members
        noise = self.draw(members, len(problem.R), noise_key)
        middle = members - h / 2 * system.slopes(members, t, noise, simulator_key)
        halfway = t if problem.horizon is None else t - h / 2
        moved = _measured(members - h * system.slopes(middle, halfway, noise, simulator_key))
        return _recoloured(moved, analysed(deflated(moved.cov)))


def _measured(members: Members) -> Ensemble:
    centred = members - members.mean(axis=0, keepdims=True)
    return Ensemble(members, cross(centred, centred) / (len(members) - 1))


def _recoloured(state: Ensemble, cov: Float[Array, "d d"]) -> Ensemble:
    """The members, centred and moved linearly to have covariance `cov`."""
    change = matmul(small_cholesky(cov), invert_lower(small_cholesky(state.cov)))
    centred = state.members - state.members.mean(axis=0, keepdims=True)
    return Ensemble(matmul(centred, change.T), cov)
