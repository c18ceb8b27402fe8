"""The likelihood of increments against pure noise."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..distributions.gaussian import log_density
from ..models import Increments, Model, Row
from ..numerics.trees import compiled
from .data import Data, build_rows, read_data
from .results import Result


def log_likelihood_ratio(
    result: Result, model: Model, ys: Any, *, ts: Any = None, t0: Any = None, inputs: Any = None
) -> Float[Array, ""]:
    """log ρ(1): the log-likelihood of increments, less that under dZ = R^½ dW.

    Unlike the log-likelihood, it has a limit as the gaps shrink. Pass the result of `filter`,
    and the arguments that gave it.
    """
    model, data = read_data(model, ys, ts, t0, inputs)
    if not isinstance(model.observation, Increments):
        raise TypeError("`log_likelihood_ratio` needs a model whose observation is Increments.")
    if result.log_likelihoods.shape != (len(data.ys),):
        shape = result.log_likelihoods.shape
        raise ValueError(f"`ys` has {len(data.ys)} rows, but `result` has terms of shape {shape}.")
    return _ratio(result.log_likelihoods, model, data)


@compiled
def _ratio(terms: Float[Array, " time"], model: Model, data: Data) -> Float[Array, ""]:
    model, rows, _, _ = build_rows(model, data)
    observation = model.observation
    assert isinstance(observation, Increments)

    def under_noise(row: Row) -> Array:
        whitener = observation.noise_at(row, len(row.y)).whitener(row.observed)
        whitened = whitener(jnp.where(row.observed, row.y, 0))
        return log_density(whitened, whitener.log_det, row.observed.sum().astype(row.y.dtype))

    return jnp.sum(terms - lax.map(under_noise, eqx.filter(rows, eqx.is_array)))
