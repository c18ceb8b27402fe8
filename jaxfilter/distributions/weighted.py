"""Laws held as weights on finitely many points."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ..numerics.angles import as_angles, on_angles, wrap
from ..numerics.derivatives import tangent_only
from ..numerics.linalg import epsilon, subtract_row, weighted_sum
from ..numerics.products import precisely, weighted_total
from ..numerics.resampling import systematic
from ..numerics.status import Status, flag
from ..numerics.trees import as_float
from .base import AbstractDistribution, Draw


def are_probabilities(probs: Float[Array, "*batch k"]) -> Bool[Array, ""]:
    """Whether the last axis is non-negative and sums to one, as typed to five digits."""
    tolerance = max(1e-4, probs.shape[-1] * epsilon(probs))
    return jnp.all(probs >= 0) & jnp.all(jnp.abs(probs.sum(-1) - 1) <= tolerance)


class AbstractWeighted(AbstractDistribution):
    angles: eqx.AbstractVar[tuple[int, ...]]

    @property
    @abc.abstractmethod
    def weights(self) -> Float[Array, "*batch n"]:
        """The probability of each point."""

    @property
    @abc.abstractmethod
    def _vectors(self) -> Float[Array, "*batch n d"]: ...

    @property
    def size(self) -> int:
        return self._vectors.shape[-1]

    @property
    def nodes(self) -> Array:
        """The state at each point."""
        return self._vectors

    @abc.abstractmethod
    def with_weights(self, weights: Float[Array, " n"]) -> "AbstractWeighted":
        """The law with these probabilities on the same points."""

    def _average(self, values: Float[Array, "*batch n d"]) -> Float[Array, "*batch d"]:
        return weighted_sum(self.weights, values)

    @property
    def mean(self) -> Float[Array, "*batch d"]:
        points = self._vectors
        mean = self._average(points)
        if not self.angles:
            return mean
        turns = on_angles(self.angles, points, jnp.zeros_like(points))
        circular = jnp.arctan2(self._average(jnp.sin(turns)), self._average(jnp.cos(turns)))
        return on_angles(self.angles, circular, mean)

    @property
    def deviations(self) -> Float[Array, "*batch n d"]:
        """Each point less the mean, the short way round for angles."""
        return wrap(subtract_row(self._vectors, self.mean), self.angles)

    @property
    def var(self) -> Float[Array, "*batch d"]:
        return self._average(self.deviations**2) * self._correction()

    @property
    def cov(self) -> Float[Array, "*batch d d"]:
        deviations = self.deviations
        weighted = self.weights[..., None] * deviations
        return precisely(jnp.matmul, weighted.mT, deviations, (-1, -2)) * self._correction()

    def _correction(self) -> float:
        return 1.0

    def expect(self, f: Callable[[Array], Any]) -> Any:
        def expect_one(law: AbstractWeighted) -> Any:
            weights = law.weights

            def average(values: Array) -> Array:
                # A point of zero weight may lie outside the domain of f.
                usable = (weights != 0).reshape(-1, *(1,) * (values.ndim - 1))
                values = jnp.where(usable | jnp.isfinite(values), values, 0).astype(weights.dtype)
                return weighted_total(weights, values)

            return jax.tree.map(average, jax.vmap(f)(law.nodes))

        return self._over_stack(expect_one, self.weights.ndim - 1)

    def draw(self, key: PRNGKeyArray, n: int) -> Draw:
        key, place_key = jax.random.split(key)
        weights = lax.stop_gradient(self.weights)
        return self._pick(place_key, jax.random.choice(key, len(weights), (n,), p=weights))

    def represent(self, key: PRNGKeyArray, n: int) -> Draw:
        key, place_key = jax.random.split(key)
        return self._pick(place_key, systematic(key, jnp.log(lax.stop_gradient(self.weights)), n))

    def _pick(self, key: PRNGKeyArray, indices: Int[Array, " n"]) -> Draw:
        return Draw(self.nodes[indices], tangent_only(jnp.log(self.weights[indices])))

    def status(self) -> Int[Array, ""]:
        return flag(~are_probabilities(self.weights), Status.INVALID_PROBABILITIES)


class Particles(AbstractWeighted):
    """A weighted cloud of points, or an ensemble.

    Args:
        points: `(n, d)`, or `(n,)` for one component.
        log_weights: `(n,)`, in any normalisation. Without them the points are an equally
            weighted sample, and `var` and `cov` divide by n - 1.
        angles: The components that wrap. They are averaged on the circle.
    """

    points: Float[Array, "*batch n d"]
    log_weights: Float[Array, "*batch n"] | None
    angles: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, points: Any, log_weights: Any = None, *, angles: Any = ()) -> None:
        points = as_float(points, "points")
        if points.ndim not in (1, 2) or points.size == 0:
            raise ValueError(f"`points` must have shape (n, d) or (n,); got {points.shape}.")
        self.points = points.reshape(len(points), -1)
        self.log_weights = None if log_weights is None else as_float(log_weights, "log_weights")
        self.angles = as_angles(angles)
        if self.log_weights is not None and self.log_weights.shape != (len(points),):
            shape = self.log_weights.shape
            raise ValueError(f"`log_weights` must have shape ({len(points)},); got {shape}.")

    @property
    def weights(self) -> Float[Array, "*batch n"]:
        if self.log_weights is None:
            shape = self.points.shape[:-1]
            return jnp.full(shape, 1 / shape[-1], self.points.dtype)
        return jax.nn.softmax(self.log_weights)

    @property
    def ess(self) -> Float[Array, "*batch"]:
        """The effective sample size, 1 / Σ w²."""
        return 1 / jnp.sum(self.weights**2, axis=-1)

    @property
    def _vectors(self) -> Float[Array, "*batch n d"]:
        return self.points

    def with_weights(self, weights: Float[Array, " n"]) -> "Particles":
        nil = weights == 0
        logs = jnp.where(nil, -jnp.inf, jnp.log(jnp.where(nil, 1, weights)))
        return Particles(self.points, logs, angles=self.angles)

    def _correction(self) -> float:
        n = self.points.shape[-2]
        return n / (n - 1) if self.log_weights is None and n > 1 else 1.0


class Categorical(AbstractWeighted):
    """A law over the states 0, …, k - 1 of a finite chain. Its moments are those of the index."""

    probs: Float[Array, "*batch k"]

    def __init__(self, probs: Any) -> None:
        self.probs = as_float(probs, "probs")
        if self.probs.ndim != 1 or self.probs.size == 0:
            raise ValueError(f"`probs` must be a vector; got shape {self.probs.shape}.")

    @property
    def angles(self) -> tuple[int, ...]:
        return ()

    @property
    def weights(self) -> Float[Array, "*batch k"]:
        return self.probs

    @property
    def _vectors(self) -> Float[Array, "*batch k 1"]:
        indices = self.nodes.astype(self.probs.dtype)
        return jnp.broadcast_to(indices, self.probs.shape)[..., None]

    @property
    def nodes(self) -> Int[Array, " k"]:
        return jnp.arange(self.probs.shape[-1], dtype=jnp.int32)

    def with_weights(self, weights: Float[Array, " n"]) -> "Categorical":
        return Categorical(weights)


class Cubature(AbstractWeighted):
    """A law held as a rule of integration, whose points are not a sample.

    Args:
        points: `(n, d)`, or `(n,)` for one component.
        masses: `(n,)`, in any normalisation.
        angles: The components that wrap.
        signed: Whether masses may be negative. Only the means of smooth functions then count.
    """

    points: Float[Array, "*batch n d"]
    masses: Float[Array, "*batch n"]
    angles: tuple[int, ...] = eqx.field(static=True)
    signed: bool = eqx.field(static=True)

    def __init__(self, points: Any, masses: Any, *, angles: Any = (), signed: bool = False) -> None:
        self.points, self.masses = Particles(points).points, as_float(masses, "masses")
        self.angles, self.signed = as_angles(angles), signed
        if self.masses.shape != (len(self.points),):
            raise ValueError(
                f"`masses` must have shape ({len(self.points)},); got {self.masses.shape}."
            )

    @property
    def weights(self) -> Float[Array, "*batch n"]:
        return self.masses / self.masses.sum(-1, keepdims=True)

    @property
    def _vectors(self) -> Float[Array, "*batch n d"]:
        return self.points

    def with_weights(self, weights: Float[Array, " n"]) -> "Cubature":
        return Cubature(self.points, weights, angles=self.angles, signed=self.signed)


class Trajectories(AbstractWeighted):
    """Points that a flow has carried, each with the `log_density` of the law there.

    Moments use the `masses` that the points started with. A density is not a weight.
    """

    points: Float[Array, "*batch n d"]
    masses: Float[Array, "*batch n"]
    log_density: Float[Array, "*batch n"]
    angles: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self, points: Array, masses: Array, log_density: Array, angles: tuple[int, ...] = ()
    ) -> None:
        self.points, self.masses, self.log_density = points, masses, log_density
        self.angles = angles

    @property
    def weights(self) -> Float[Array, "*batch n"]:
        return self.masses

    @property
    def _vectors(self) -> Float[Array, "*batch n d"]:
        return self.points

    def with_weights(self, weights: Float[Array, " n"]) -> Particles:
        return Particles(self.points, angles=self.angles).with_weights(weights)
