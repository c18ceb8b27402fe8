"""The law of the state through time, when nothing is observed."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from ..distributions import Categorical
from ..filters import AbstractFilter
from ..models import LinearObservation, Model, NonlinearObservation
from ..models.continuous import AbstractContinuousDynamics
from ..numerics.trees import describe, float_type
from .filtering import filter
from .results import Result
from .simulation import read_length


def propagate(
    method: AbstractFilter, model: Any, length: Any = None, *, ts: Any = None, **options: Any
) -> Result:
    """Run a filter's predictions alone, and so carry the prior's uncertainty forward.

    Args:
        method: Any filter that serves the dynamics, or `Liouville`.
        model: A `Model`, whose observation is left out, or a pair `(prior, dynamics)`.
        length: The number of rows, or the times themselves.
        ts: The time of each row. In continuous time, the prior holds at `t0`, by default 0.
        options: Any other arguments of `filter`.

    Example:
        >>> system = jf.Gaussian(1.0, 0.25), jf.LinearSDE(-1.0, 1.0)
        >>> out = jf.propagate(jf.KalmanBucy(), system, [0.5, 1.0])
        >>> print(f"{out.mean[1, 0]:.3f} {out.var[1, 0]:.3f}")
        0.368 0.466
    """
    length, ts = read_length(length, ts, "propagate")
    blind = without_observation(model)
    if isinstance(blind.dynamics, AbstractContinuousDynamics) and options.get("t0") is None:
        options["t0"] = 0
    return filter(method, blind, np.full(length, np.nan, float_type(blind)), ts=ts, **options)


def without_observation(model: Any) -> Model:
    """A model that sees nothing, from a `Model` or a pair `(prior, dynamics)`."""
    if isinstance(model, Model):
        model = model.prior, model.dynamics
    if not (isinstance(model, tuple | list) and len(model) == 2):
        raise TypeError(f"`model` must be a jf.Model or (prior, dynamics); got {describe(model)}.")
    prior, dynamics = model
    blind = Model(prior, dynamics, NonlinearObservation(_nothing, 1.0))
    if isinstance(prior, Categorical):
        return blind
    matrix = jnp.zeros((1, blind.size), float_type(blind))
    return Model(prior, dynamics, LinearObservation(matrix, 1.0))


def _nothing(x: Any, t: Any, u: Any) -> float:
    return 0.0
