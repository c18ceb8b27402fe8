"""The likelihood of increments against pure noise."""

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..distributions.gaussian import log_density
from ..models import Increments, Model, Row
from .results import Result

_NAME = "log_likelihood_ratios"


def log_likelihood_ratio(result: Result) -> Float[Array, "*batch"]:
    """log ρ(1): a result's log-likelihood of increments, less that under dZ = R^½ dW.

    Unlike the log-likelihood, it has a limit as the gaps shrink.
    """
    if _NAME not in result.diagnostics:
        raise TypeError("`log_likelihood_ratio` needs a model whose observation is Increments.")
    return result.diagnostics[_NAME].sum(axis=-1)


def ratio_terms(model: Model, rows: Row, terms: Float[Array, " time"]) -> dict[str, Array]:
    """Each row's share of the ratio as a diagnostic, if the model observes increments."""
    observation = model.observation
    if not isinstance(observation, Increments):
        return {}

    def under_noise(row: Row) -> Array:
        whitener = observation.noise_at(row, len(row.y)).whitener(row.observed)
        whitened = whitener(jnp.where(row.observed, row.y, 0))
        return log_density(whitened, whitener.log_det, row.observed.sum().astype(row.y.dtype))

    return {_NAME: terms - lax.map(under_noise, eqx.filter(rows, eqx.is_array))}
