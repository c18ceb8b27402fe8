"""The likelihood of increments against pure noise."""

import equinox as eqx
from jax import lax
from jaxtyping import Array, Float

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
        misfit = observation.misfit(row)
        return misfit.log_density(misfit.of_noise)

    return {_NAME: terms - lax.map(under_noise, eqx.filter(rows, eqx.is_array))}
