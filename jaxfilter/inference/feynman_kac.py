"""Feynman-Kac flows: any Markov process, weighted along its path by any potential."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from ..distributions import Draw
from ..filters import AbstractFilter
from ..models import AbstractObservation, Model, Row
from ..models.coefficients import evaluate
from ..models.continuous import AbstractContinuousDynamics
from ..numerics.trees import as_function, float_type
from .filtering import filter
from .results import Result
from .simulation import read_length


class Potential(AbstractObservation):
    """A log weight in the place of a likelihood. In continuous time it is a rate."""

    fn: Callable[..., Any]
    is_rate: bool = eqx.field(static=True)

    @property
    def accrues(self) -> bool:
        return self.is_rate

    def log_likelihoods(self, points: Shaped[Array, "n ..."], row: Row) -> Float[Array, " n"]:
        def at(x: Array) -> Array:
            return evaluate(self.fn, "`potential`", (), row.dt.dtype, x, row.t, row.u)

        return jax.vmap(at)(points) * (row.dt if self.is_rate else 1)

    def draw(self, key: PRNGKeyArray, points: Shaped[Array, "n ..."], row: Row) -> Draw:
        raise TypeError("A potential has no observations to draw.")


def feynman_kac(
    method: AbstractFilter,
    prior: Any,
    dynamics: Any,
    potential: Callable[..., Any],
    length: Any = None,
    *,
    ts: Any = None,
    **options: Any,
) -> Result:
    """Follow γ(φ) = E[φ(X) exp Σ V] in discrete time, or E[φ(X) exp ∫ V dt] in continuous time.

    The result's beliefs are γ / γ(1), and its `log_likelihood` is log γ(1), whose exponential the
    weighted particle methods estimate without bias. In continuous time, `ts` holds the ends of the
    intervals from `t0`, which is 0 by default.

    Args:
        method: A filter that takes any likelihood, such as `BranchingFilter`, `MoranFilter`,
            `GridFilter` or `Wonham`.
        prior: The first law, as in a `Model`.
        dynamics: The mutation, as in a `Model`.
        potential: V, as `potential(x, t, u)`. It may be -inf, which kills a particle.
        length: The number of rows, or the times themselves.
        ts: The time of each row.
        options: Any other arguments of `filter`.

    Example:
        >>> out = jf.feynman_kac(
        ...     jf.GridFilter(201, (-6, 6)),
        ...     jf.Gaussian(0.0, 1.0),
        ...     jf.SDE(lambda x, t, u: 0 * x, 1.0, dt=0.02),
        ...     lambda x, t, u: -x[0] ** 2 / 2,
        ...     5,
        ... )
        >>> print(f"{-out.log_likelihoods[-1]:.2f}")  # The oscillator's lowest energy
        0.50
    """
    length, ts = read_length(length, ts, "feynman_kac")
    is_rate = isinstance(dynamics, AbstractContinuousDynamics)
    if is_rate and not method.follows_paths:
        raise TypeError(
            f"{type(method).__name__} cannot integrate a potential along a path. Use "
            "BranchingFilter or MoranFilter."
        )
    if is_rate and options.get("t0") is None:
        options["t0"] = 0
    model = Model(
        prior, dynamics, Potential(as_function(potential, "potential", "x, t, u"), is_rate)
    )
    return filter(method, model, np.zeros(length, float_type(model)), ts=ts, **options)
