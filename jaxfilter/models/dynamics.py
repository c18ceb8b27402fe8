"""The interface of dynamics, and the two kinds that take a discrete step by a user's function."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

from ..distributions import Draw
from ..distributions.covariance import AbstractCovariance
from ..distributions.sampled import draw_each
from ..numerics.angles import as_angles, wrap
from ..numerics.random import split
from ..numerics.status import Status
from ..numerics.trees import as_function
from .coefficients import (
    Context,
    Noise,
    as_noise,
    dense_noise,
    evaluate,
    noise_at,
    noise_status,
)
from .row import Row


class AbstractDynamics(eqx.Module):
    """How the state moves from one row to the next."""

    angles: eqx.AbstractVar[tuple[int, ...]]

    @abc.abstractmethod
    def propagate(self, key: PRNGKeyArray, points: Shaped[Array, "n ..."], row: Row) -> Draw:
        """Move each point from `row.t_prev` to `row.t`, with independent noise."""

    def status(self, row: Row | None = None) -> Int[Array, ""]:
        """Whether the constant parameters are valid, and given a row, those that vary."""
        return jnp.int32(Status.OK)

    def for_gaps(self, longest: float | None) -> "AbstractDynamics":
        """The dynamics, ready for gaps up to `longest`, which is None if the times are traced."""
        return self


def departure(row: Row) -> Context:
    """The context of the transition into `row`."""
    return Context(row.t_prev, row.u, row.dt.dtype)


class NonlinearDynamics(AbstractDynamics):
    """xₖ = fn(xₖ₋₁, t, u) + Gaussian noise.

    Args:
        fn: `fn(x, t, u)` for one state, where `t` is the time that the step starts from.
        cov: The covariance of the noise, or a function of `(t, u)`. None means no noise.
        angles: The components that wrap.
    """

    fn: Callable[..., Any]
    noise: Noise | None
    angles: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, fn: Callable[..., Any], cov: Any = None, *, angles: Any = ()) -> None:
        self.fn = as_function(fn, "fn", "x, t, u")
        self.noise = None if cov is None else as_noise(cov)
        self.angles = as_angles(angles)

    @property
    def cov(self) -> Any:
        return None if self.noise is None else dense_noise(self.noise)

    def law_from(
        self, x: Float[Array, " d"], row: Row
    ) -> tuple[Float[Array, " d"], AbstractCovariance]:
        """The mean and covariance of the state that follows `x`."""
        return self._move(x, row), self._noise_at(row, len(x))

    def propagate(self, key: PRNGKeyArray, points: Shaped[Array, "n ..."], row: Row) -> Draw:
        moved = jax.vmap(lambda x: self._move(x, row))(points)
        if self.noise is not None:
            moved = moved + self._noise_at(row, points.shape[1]).noise(key, len(points))
        return Draw(wrap(moved, self.angles))

    def _move(self, x: Array, row: Row) -> Array:
        return evaluate(self.fn, "NonlinearDynamics' `fn`", x.shape, x.dtype, x, row.t_prev, row.u)

    def _noise_at(self, row: Row, size: int) -> AbstractCovariance:
        noise = as_noise(0.0) if self.noise is None else self.noise
        return noise_at(noise, "dynamics.cov", size, departure(row))

    def status(self, row: Row | None = None) -> Int[Array, ""]:
        return noise_status(self.noise, row and departure(row))


class SampledDynamics(AbstractDynamics):
    """Any transition that can be sampled.

    Args:
        sample: `sample(key, x, t, u)` draws the next state.
        log_prob: `log_prob(x_next, x, t, u)`, through which discrete draws are differentiated.
        angles: The components that wrap.
        reparameterised: Whether `sample` is smooth in `x` and its parameters at a fixed key.
            By default, its traced program is searched for jumps.
    """

    sample: Callable[..., Any]
    log_prob: Callable[..., Any] | None
    angles: tuple[int, ...] = eqx.field(static=True)
    reparameterised: bool | None = eqx.field(static=True)

    def __init__(
        self,
        sample: Callable[..., Any],
        log_prob: Callable[..., Any] | None = None,
        *,
        angles: Any = (),
        reparameterised: bool | None = None,
    ) -> None:
        self.sample = as_function(sample, "sample", "key, x, t, u")
        self.log_prob = (
            None if log_prob is None else as_function(log_prob, "log_prob", "x_next, x, t, u")
        )
        self.angles = as_angles(angles)
        self.reparameterised = reparameterised

    def propagate(self, key: PRNGKeyArray, points: Shaped[Array, "n ..."], row: Row) -> Draw:
        def sample(key: PRNGKeyArray, x: Array) -> Array:
            name = "SampledDynamics' `sample`"
            return evaluate(self.sample, name, x.shape, x.dtype, key, x, row.t_prev, row.u)

        def log_prob(fn: Callable[..., Any], moved: Array, x: Array) -> Array:
            name = "SampledDynamics' `log_prob`"
            return evaluate(fn, name, (), row.dt.dtype, moved, x, row.t_prev, row.u)

        density = None if self.log_prob is None else functools.partial(log_prob, self.log_prob)
        keys = split(key, len(points))
        moved = draw_each("SampledDynamics", sample, density, self.reparameterised, keys, points)
        return Draw(wrap(moved.points, self.angles), moved.score)
