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
    inverse_root,
    invert_gram,
    invert_lower,
    matmul,
    sandwich,
    small_cholesky,
    wide_gram,
)
from ..numerics.random import coarse_normal, split
from .marching import Moment
from .problem import Problem
from .simulators import Sampler

# One member to a column: passes over many members with few components vectorise this way round.
Members = Float[Array, "d n"]


class Ensemble(NamedTuple):
    """Members with their mean, and their covariance over the temperature, which estimates P⁻¹."""

    members: Members
    mean: Float[Array, "d 1"]
    cov: Float[Array, "d d"]


class Backward(NamedTuple):
    """A problem's dynamics over one backward step of length `h`."""

    problem: Problem
    h: float
    temperature: Float[Array, ""]

    def slopes(self, members: Members, t: Any, noise: Float[Array, "m n"], key: Any) -> Members:
        """f(Y, ξ/√h), for ξ of covariance temperature·R⁻¹ made from white `noise`."""
        root = jnp.sqrt(self.temperature / self.h) * inverse_root(self.problem.R)
        keys = None if key is None else split(key, members.shape[1])
        field = jax.vmap(self.problem.field, (1, None, 1, 0), 1)
        return field(members, t, matmul(root, noise), keys)

    def excess(self) -> Float[Array, "d d"] | None:
        """The rate at which to remove covariance: what the simulator's noise adds, and θΣ."""
        problem = self.problem
        if isinstance(problem.dynamics, Sampler):
            share = self.h / problem.dynamics.dt / self.temperature
            return share * problem.intensity + problem.aversion
        return None if problem.risk is None else problem.aversion

    def measure(self, members: Members) -> Ensemble:
        # The mean stays well inside the spread, so the members need no pass to centre them.
        n = members.shape[1]
        mean = jnp.matmul(members, jnp.full((n, 1), 1 / n, members.dtype), precision="highest")
        scatter = wide_gram(members) - n * mean * mean.T
        return Ensemble(members, mean, scatter / (self.temperature * (n - 1)))


class AbstractScheme(eqx.Module):
    """An `orthogonal` scheme leaves no sampling error in a linear, noise-free problem."""

    orthogonal: eqx.AbstractClassVar[bool]
    stages: eqx.AbstractClassVar[int]

    def start(self, system: Backward, n: int, root: Array, key: PRNGKeyArray) -> Ensemble:
        noise = coarse_normal(key, (len(root), n), root.dtype)
        return system.measure(
            matmul(jnp.sqrt(system.temperature) * root, self.prepare(noise, noise[:0]))
        )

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

    def step(self, system: Backward, state: Ensemble, moment: Moment) -> Ensemble:
        (members, mean, cov), problem, h = state, system.problem, system.h
        slopes = system.slopes(members, moment.t, self.prepare(moment.noise, members), moment.key)
        pull, excess = h / 2 * matmul(cov, problem.Q), system.excess()
        shrink = 0 if excess is None else h / 2 * matmul(excess, invert_gram(small_cholesky(cov)))
        pulled = matmul(identity_like(cov) - pull - shrink, members) - matmul(pull - shrink, mean)
        return system.measure(pulled - h * slopes)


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

    def step(self, system: Backward, state: Ensemble, moment: Moment) -> Ensemble:
        problem, h, excess = system.problem, system.h, system.excess()
        t, _, noise, key = moment

        def analysed(cov: Array) -> Array:
            root = small_cholesky(cov)
            information = identity_like(cov) + h / 2 * sandwich(root.T, problem.Q)
            root = matmul(root, inverse_root(information))
            return matmul(root, root.T)

        def deflated(cov: Array) -> Array:
            return cov if excess is None else cov - h / 2 * excess

        members = _recoloured(state, deflated(analysed(state.cov))).members
        noise = self.prepare(noise, members)
        middle = members - h / 2 * system.slopes(members, t, noise, key)
        halfway = t if problem.horizon is None else t - h / 2
        moved = system.measure(members - h * system.slopes(middle, halfway, noise, key))
        return _recoloured(moved, analysed(deflated(moved.cov)))


def _recoloured(state: Ensemble, cov: Float[Array, "d d"]) -> Ensemble:
    """The members, centred and moved linearly to have covariance `cov`."""
    change = matmul(small_cholesky(cov), invert_lower(small_cholesky(state.cov)))
    return Ensemble(matmul(change, state.members - state.mean), jnp.zeros_like(state.mean), cov)
