"""The proximal step, argmin ½ d²(ρ, start) + h Φ(ρ), for any metric d and functional Φ."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ...distributions import AbstractDistribution, Gaussian
from ...numerics.implicit import fixed_point
from ...numerics.linalg import clipped_root, symmetrise
from ...numerics.status import Status, first_failure, flag, poison, raise_if_failed
from ...numerics.trees import as_count, as_float, as_function, cast, compiled, describe, float_type
from ..gaussian.linearised import gaussian
from .functionals import ExpectedLoss, Quadratic


class Step(NamedTuple):
    end: Any
    status: Any = Status.OK


class AbstractMetric(eqx.Module):
    @abc.abstractmethod
    def step(self, functional: Any, start: Any, h: Float[Array, ""]) -> Step:
        """The minimiser of ½ d²(·, start) + h `functional`, and a status."""

    def refuse(self, functional: Any, start: Any, serves: str) -> NoReturn:
        raise TypeError(
            f"{type(self).__name__} takes {serves}; got {describe(functional)} and "
            f"{describe(start)}."
        )


def step(metric: AbstractMetric, functional: Any, start: Any, h: Any) -> Any:
    """The minimiser of ½ d²(ρ, start) + h Φ(ρ), which is an implicit Euler step down Φ.

    A failure raises `FilterError`. Under `jit` and `vmap` it cannot, and shows as NaN.

    Args:
        metric: d: `Euclidean()`, `L2()`, `KL()`, `FisherRao()`, `Wasserstein()` or `Entropic()`.
        functional: Φ.
        start: An array, or a law.
        h: The length of the step.

    Example:
        >>> energy = jf.proximal.FreeEnergy(lambda x: x[0] ** 2 / 2, temperature=1)
        >>> law = jf.proximal.step(jf.proximal.Wasserstein(), energy, jf.Gaussian(2, 0.25), 0.1)
        >>> print(f"{law.mean[0]:.4f} {law.var[0]:.4f}")
        1.8182 0.3658
    """
    end, status = _step(*_read(metric, functional, start, h))
    raise_if_failed(status)
    return end


def descend(metric: AbstractMetric, functional: Any, start: Any, h: Any, steps: int) -> Any:
    """The results of `steps` proximal steps in turn, stacked. The arguments are those of `step`."""
    path, status, index = _descend(*_read(metric, functional, start, h), as_count(steps, "steps"))
    raise_if_failed(status, index)
    return path


def _read(metric: Any, functional: Any, start: Any, h: Any) -> tuple[Any, ...]:
    if not isinstance(metric, AbstractMetric):
        raise TypeError(f"`metric` must be like jf.proximal.KL(); got {describe(metric)}.")
    if not isinstance(functional, eqx.Module):
        functional = as_function(functional, "functional", "x")
    if not isinstance(start, AbstractDistribution):
        start = as_float(start, "start")
    if isinstance(h, int | float) and not h > 0:
        raise ValueError(f"`h` must be positive; got {h}.")
    # Making an array of a plain float would take a third of a small step's time.
    return metric, functional, start, h if type(h) is float else as_float(h, "h", scalar=True)


@compiled
def _step(*arguments: Any) -> Step:
    metric, functional, start, h = cast(arguments, float_type(arguments))
    if isinstance(start, AbstractDistribution) and start.mean.ndim > 1:
        raise ValueError("`start` is a stack of laws: use jax.vmap over them.")
    end, status = metric.step(functional, start, h)
    finite = jnp.isfinite(end.mean if isinstance(end, AbstractDistribution) else end).all()
    status = first_failure(
        flag(~(h > 0), Status.INVALID_SETTING),
        start.status() if isinstance(start, AbstractDistribution) else Status.OK,
        status,
        flag(~finite, Status.NOT_FINITE),
    )
    return Step(poison(end, status != 0), status)


@compiled
def _descend(metric: Any, functional: Any, start: Any, h: Array, steps: int) -> tuple[Any, ...]:
    def advance(law: Any, _: None) -> tuple[Any, Step]:
        found = _step(metric, functional, law, h)
        return found.end, found

    # A step may change how the law is held, so the first stays outside the loop.
    first = _step(metric, functional, start, h)
    _, rest = lax.scan(advance, first.end, length=steps - 1)
    path, codes = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), first, rest)
    index = jnp.argmax(codes != 0)
    return path, codes[index], index


def self_consistent(
    closed_form: Callable[[Quadratic], Step], expected: ExpectedLoss, start: Gaussian
) -> Step:
    """A Gaussian step, from its closed form for a quadratic loss.

    Any other loss acts as the quadratic with its mean gradient and Hessian under the result.
    """
    if isinstance(expected.loss, Quadratic):
        return closed_form(expected.loss)

    def improved(law: Gaussian) -> Step:
        root = clipped_root(law.cov)
        gradient = expected.under(law.mean, root, jax.grad(expected.at))
        hessian = expected.under(law.mean, root, jax.hessian(expected.at))
        return closed_form(Quadratic(law.mean, gradient, symmetrise(hessian)))

    first = improved(start).end
    scale = lax.stop_gradient(jnp.sqrt(start.var + first.var) + jnp.abs(first.mean) / 256)
    scale = jnp.where(scale == 0, 1, scale)
    units = jnp.vstack([scale, jnp.outer(scale, scale)])

    def pack(law: Gaussian) -> Array:
        return jnp.vstack([law.mean, law.cov]) / units

    def unpack(packed: Array) -> Gaussian:
        return gaussian(packed[0] * scale, packed[1:] * units[1:])

    packed, converged = fixed_point(lambda x: pack(improved(unpack(x)).end), pack(first))
    return Step(unpack(packed), flag(~converged, Status.NO_MINIMUM))
