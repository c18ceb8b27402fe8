"""How the data depend on the state."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

from ..distributions import Draw
from ..distributions.covariance import AbstractCovariance, Whitener, apply
from ..distributions.gaussian import log_density
from ..distributions.sampled import draw_each
from ..numerics.angles import as_angles, wrap
from ..numerics.loops import any_in_batch
from ..numerics.random import split
from ..numerics.status import Status, flag
from ..numerics.trees import as_function, is_float
from .coefficients import (
    AbstractAffine,
    Coefficient,
    Context,
    Noise,
    as_coefficient,
    as_noise,
    as_optional,
    dense_noise,
    evaluate,
    noise_at,
    noise_status,
)
from .row import Row


class AbstractObservation(eqx.Module):
    """The law of an observation, given the state."""

    @abc.abstractmethod
    def log_likelihoods(self, points: Shaped[Array, "n ..."], row: Row) -> Float[Array, " n"]:
        """The log density of the observed part of `row.y` at each point; zero if there is none."""

    @abc.abstractmethod
    def draw(self, key: PRNGKeyArray, points: Shaped[Array, "n ..."], row: Row) -> Draw:
        """An observation of each point. `row.y` is empty."""

    def status(self, row: Row | None = None) -> Int[Array, ""]:
        """Whether the constant parameters are valid, and given a row, those that vary."""
        return jnp.int32(Status.OK)

    @property
    def accrues(self) -> bool:
        """Whether a row speaks of its whole gap. `log_likelihoods` is then a rate times the gap."""
        return False

    def density_status(self, row: Row) -> Int[Array, ""]:
        """Whether the observation has a density at a known state."""
        return jnp.int32(Status.OK)


def arrival(row: Row) -> Context:
    """The context of the observation in `row`."""

    def stand_in(u: Array) -> Array:
        # Nothing reads an empty row's observation, but a blank input would still reach gradients.
        return jnp.where(jnp.isnan(u) & ~row.observed.any(), 1, u) if is_float(u) else u

    return Context(row.t, jax.tree.map(stand_in, row.u) if row.y.size else row.u, row.dt.dtype)


class AbstractGaussianObservation(AbstractObservation):
    """A function of the state, plus Gaussian noise."""

    angles: eqx.AbstractVar[tuple[int, ...]]

    @abc.abstractmethod
    def expected(self, x: Shaped[Array, "..."], row: Row) -> Float[Array, " m"]:
        """The mean of the observation, given the state."""

    @abc.abstractmethod
    def noise_at(self, row: Row, size: int) -> AbstractCovariance: ...

    def residual(self, expected: Float[Array, " m"], row: Row) -> Float[Array, " m"]:
        """y less `expected`: the short way round for angles, and zero where y is missing."""
        return wrap(jnp.where(row.observed, row.y - expected, 0), self.angles)

    def misfit(self, row: Row) -> "Misfit":
        return Misfit(self, row, self.noise_at(row, len(row.y)).whitener(row.observed))

    def log_likelihoods(self, points: Shaped[Array, "n ..."], row: Row) -> Float[Array, " n"]:
        misfit = self.misfit(row)
        return jax.vmap(lambda x: misfit.log_density(misfit(x)))(points)

    def density_status(self, row: Row) -> Int[Array, ""]:
        return flag(~jnp.isfinite(self.misfit(row).whitener.log_det), Status.SINGULAR_OBSERVATION)

    def draw(self, key: PRNGKeyArray, points: Shaped[Array, "n ..."], row: Row) -> Draw:
        means = jax.vmap(lambda x: self.expected(x, row))(points)
        noise = self.noise_at(row, means.shape[1]).noise(key, len(means))
        return Draw(wrap(means + noise, self.angles))


class Misfit(NamedTuple):
    """A row's residual as a function of the state, in units that make its noise white."""

    observation: AbstractGaussianObservation
    row: Row
    whitener: Whitener

    def __call__(self, x: Shaped[Array, "..."]) -> Float[Array, " m"]:
        expected = self.observation.expected(x, self.row)
        return self.whitener(self.observation.residual(expected, self.row))

    @property
    def of_noise(self) -> Float[Array, " m"]:
        """The misfit if the row were noise alone."""
        return self.whitener(jnp.where(self.row.observed, self.row.y, 0))

    def log_density(self, misfit: Float[Array, " k"]) -> Float[Array, ""]:
        size = self.row.observed.sum().astype(misfit.dtype)
        return log_density(misfit, self.whitener.log_det, size)


class LinearObservation(AbstractGaussianObservation, AbstractAffine):
    """y = H x + D u + c + noise of covariance R. Each may be a function of `(t, u)`.

    Args:
        matrix: H, of shape `(m, d)`. A number or a vector stands for a diagonal matrix.
        cov: R, as a matrix, a vector of variances or one variance. It may be singular.
        input_matrix: D.
        offset: c.
        angles: The components of y that wrap.
    """

    matrix: Coefficient
    noise: Noise
    input_matrix: Coefficient | None
    offset: Coefficient | None
    angles: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self,
        matrix: Any,
        cov: Any,
        input_matrix: Any = None,
        offset: Any = None,
        *,
        angles: Any = (),
    ) -> None:
        self.matrix = as_coefficient(matrix, "matrix")
        self.noise = as_noise(cov)
        self.input_matrix = as_optional(input_matrix, "input_matrix")
        self.offset = as_optional(offset, "offset")
        self.angles = as_angles(angles)

    @property
    def cov(self) -> Any:
        return dense_noise(self.noise, self.matrix)

    def affine(self, row: Row, size: int) -> tuple[Float[Array, "..."], Float[Array, " m"]]:
        """H and D u + c, for a state of `size` components."""
        matrix, shift = self.affine_at(None, size, arrival(row))
        _check_width(len(shift), row)
        if callable(self.matrix) and matrix.ndim and row.y.size:
            matrix = jnp.where(row.observed.reshape(-1, *[1] * (matrix.ndim - 1)), matrix, 0)
        return matrix, shift

    def expected(self, x: Shaped[Array, "..."], row: Row) -> Float[Array, " m"]:
        matrix, shift = self.affine(row, len(x))
        return apply(matrix, x) + shift

    def noise_at(self, row: Row, size: int) -> AbstractCovariance:
        return noise_at(self.noise, "observation.cov", size, arrival(row))

    def status(self, row: Row | None = None) -> Int[Array, ""]:
        return noise_status(self.noise, row and arrival(row))


class NonlinearObservation(AbstractGaussianObservation):
    """y = fn(x, t, u) + Gaussian noise.

    Args:
        fn: `fn(x, t, u)` for one state. It returns a vector, or a number.
        cov: The covariance of the noise, or a function of `(t, u)`.
        angles: The components of y that wrap.
    """

    fn: Callable[..., Any]
    noise: Noise
    angles: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, fn: Callable[..., Any], cov: Any, *, angles: Any = ()) -> None:
        self.fn = as_function(fn, "fn", "x, t, u")
        self.noise = as_noise(cov)
        self.angles = as_angles(angles)

    @property
    def cov(self) -> Any:
        return dense_noise(self.noise)

    def expected(self, x: Shaped[Array, "..."], row: Row) -> Float[Array, " m"]:
        shape = row.y.shape if row.y.size else None
        name = "NonlinearObservation's `fn`, to match `ys`,"
        return evaluate(self.fn, name, shape, row.dt.dtype, x, row.t, arrival(row).u)

    def noise_at(self, row: Row, size: int) -> AbstractCovariance:
        return noise_at(self.noise, "observation.cov", size, arrival(row))

    def status(self, row: Row | None = None) -> Int[Array, ""]:
        return noise_status(self.noise, row and arrival(row))


class Increments(AbstractGaussianObservation):
    """dZ = h(X) dt + R^½ dW, observed as the change in Z over each gap.

    Continuous-time methods join the samples of Z by straight lines. The others take the change to
    have mean h(x) Δt, at the state that ends the gap, and covariance R Δt.

    Args:
        observation: A `LinearObservation` or `NonlinearObservation`, which gives h and R.
    """

    observation: LinearObservation | NonlinearObservation

    def __init__(self, observation: Any) -> None:
        if not isinstance(observation, LinearObservation | NonlinearObservation):
            raise TypeError(
                "Increments wraps a LinearObservation or a NonlinearObservation; got "
                f"{type(observation).__name__}."
            )
        if observation.angles:
            raise ValueError("An increment does not wrap: remove `angles` from the observation.")
        self.observation = observation

    @property
    def angles(self) -> tuple[int, ...]:
        return ()

    @property
    def accrues(self) -> bool:
        return True

    def expected(self, x: Shaped[Array, "..."], row: Row) -> Float[Array, " m"]:
        return row.dt * self.observation.expected(x, row)

    def noise_at(self, row: Row, size: int) -> AbstractCovariance:
        return self.observation.noise_at(row, size).scaled(row.dt)

    def status(self, row: Row | None = None) -> Int[Array, ""]:
        return self.observation.status(row)


class Likelihood(AbstractObservation):
    """Any observation with a density.

    Args:
        log_prob: `log_prob(y, x, t, u)` for one state. `y` always has shape `(m,)`. Empty rows
            are skipped, and partly missing ones arrive with their NaN.
        sample: `sample(key, x, t, u)`, which only `simulate` needs.
    """

    log_prob: Callable[..., Any]
    sample: Callable[..., Any] | None

    def __init__(
        self, log_prob: Callable[..., Any], sample: Callable[..., Any] | None = None
    ) -> None:
        self.log_prob = as_function(log_prob, "log_prob", "y, x, t, u")
        self.sample = None if sample is None else as_function(sample, "sample", "key, x, t, u")

    def log_likelihoods(self, points: Shaped[Array, "n ..."], row: Row) -> Float[Array, " n"]:
        present = row.observed.any()

        def evaluate_all() -> Array:
            # A batch member with an empty row runs too. Its NaN must not reach the gradient.
            log_prob, y, states, u = jax.tree.map(
                lambda v: jnp.where(present, v, lax.stop_gradient(v)) if is_float(v) else v,
                (self.log_prob, jnp.where(present, row.y, 1), points, row.u),
            )
            name = "Likelihood's `log_prob`"
            at = jax.vmap(lambda x: evaluate(log_prob, name, (), y.dtype, y, x, row.t, u))
            return jnp.where(present, at(states), 0)

        skipped = jnp.zeros(len(points), row.y.dtype)
        return lax.cond(any_in_batch(present), evaluate_all, lambda: skipped)

    def draw(self, key: PRNGKeyArray, points: Shaped[Array, "n ..."], row: Row) -> Draw:
        fn = self.sample
        if fn is None:
            raise TypeError("To simulate a Likelihood, give it `sample(key, x, t, u)`.")

        def sample(key: PRNGKeyArray, x: Array) -> Array:
            return evaluate(fn, "Likelihood's `sample`", None, row.dt.dtype, key, x, row.t, row.u)

        def log_prob(y: Array, x: Array) -> Array:
            name = "Likelihood's `log_prob`"
            return evaluate(self.log_prob, name, (), y.dtype, y, x, row.t, row.u)

        keys = split(key, len(points))
        return draw_each("Likelihood", sample, log_prob, None, keys, points)


def is_linear(observation: AbstractObservation) -> bool:
    inner = observation.observation if isinstance(observation, Increments) else observation
    return isinstance(inner, LinearObservation)


def linear_part(observation: AbstractObservation, row: Row, size: int) -> Float[Array, "..."]:
    """The matrix of an observation that `is_linear`."""
    if isinstance(observation, Increments):
        return row.dt * linear_part(observation.observation, row, size)
    assert isinstance(observation, LinearObservation)
    return observation.affine(row, size)[0]


def _check_width(size: int, row: Row) -> None:
    if row.y.size not in (0, size):
        raise ValueError(
            f"`ys` must have shape (T, {size}) to match the observation's `matrix`, but its rows "
            f"have {row.y.size} components. A number or a vector stands for a diagonal matrix."
        )
