"""What every prior and belief offers."""

import abc
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

from ..numerics.derivatives import refuse_derivative
from ..numerics.random import as_key
from ..numerics.status import poison


class Draw(NamedTuple):
    """Sampled points, and a score for draws that autodiff cannot see through.

    The score is zero in value and has the derivative of each point's log probability. Added to
    log weights, it makes gradients consistent.
    """

    points: Shaped[Array, "n ..."]
    score: Float[Array, " n"] | None = None

    def unweighted(self, user: str) -> Shaped[Array, "n ..."]:
        """The points, for a user that has no weights to carry the score."""
        return refuse_derivative(
            self.points,
            self.score,
            f"{user} cannot differentiate a discrete or non-reparameterised draw. "
            "ParticleFilter can, through `log_prob`.",
        )


class AbstractDistribution(eqx.Module):
    """A law over states. `mean`, `var`, `cov` and `expect` also work on a stack of saved ones."""

    mean: eqx.AbstractVar[Float[Array, "*batch d"]]

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The number of components."""

    @property
    @abc.abstractmethod
    def var(self) -> Float[Array, "*batch d"]:
        """The variance of each component."""

    @property
    @abc.abstractmethod
    def cov(self) -> Float[Array, "*batch d d"]:
        """The dense covariance."""

    @abc.abstractmethod
    def expect(self, f: Callable[[Array], Any]) -> Any:
        """The expectation of `f(x)`."""

    @abc.abstractmethod
    def draw(self, key: PRNGKeyArray, n: int) -> Draw:
        """`n` independent points."""

    @abc.abstractmethod
    def status(self) -> Int[Array, ""]:
        """Whether the parameters are valid."""

    def represent(self, key: PRNGKeyArray, n: int) -> Draw:
        """`n` points to stand for the law. They need not be independent."""
        return self.draw(key, n)

    def sample(self, key: Any, shape: int | tuple[int, ...] = ()) -> Array:
        """Independent draws, with `shape` as their leading axes."""
        if self.mean.ndim > 1:
            raise ValueError("Cannot sample a stack of beliefs at once: use jax.vmap over them.")
        shape = (shape,) if isinstance(shape, int) else tuple(shape)
        points = self.draw(as_key(key), math.prod(shape)).unweighted("`sample`")
        return poison(points, self.status() != 0).reshape(shape + points.shape[1:])

    def _over_stack(self, fn: Callable[[Any], Any], axes: int) -> Any:
        for _ in range(axes):
            fn = jax.vmap(fn)
        return fn(self)
