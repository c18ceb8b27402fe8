"""Naming the entry that makes a finite model invalid."""

from typing import Any

import numpy as np
from jax import lax

from ..distributions import Categorical
from ..distributions.weighted import are_probabilities
from ..numerics.status import Status
from ..numerics.trees import is_traced
from .chains import AbstractChain, JumpProcess
from .model import Model


def faulty_entry(model: Model, status: Status, true_prior: Any = None) -> str:
    """A sentence that names the entry behind a status, if one can be read."""
    if status == Status.NOT_DOMINATED:
        index = np.argmax((_probs(true_prior) > 0) & (_probs(model.prior) == 0))
        return f"Here prior[{index}] is 0, and true_prior[{index}] is not."
    if status != Status.INVALID_PROBABILITIES:
        return ""
    for name, law in [("prior", model.prior), ("true_prior", true_prior)]:
        probs = _probs(law) if isinstance(law, Categorical) else None
        if probs is not None and not are_probabilities(probs):
            return _describe(probs, name, "", None)
    chain = model.dynamics
    matrix = _known(chain.matrix_at(None)) if isinstance(chain, AbstractChain) else None
    if matrix is None or not isinstance(chain, AbstractChain):
        return ""
    row = int(np.argmin(chain.valid_rows(matrix)))
    if isinstance(chain, JumpProcess):
        return _describe(matrix[row], "rate_matrix", f"{row}, ", row)
    return _describe(matrix[row], "matrix", f"{row}, ", None)


def _probs(law: Any) -> Any:
    return _known(law.probs)


def _known(values: Any) -> Any:
    values = lax.stop_gradient(values)
    return None if is_traced(values) else values


def _describe(values: Any, name: str, row: str, diagonal: int | None) -> str:
    values = np.asarray(values)
    wrong = ~np.isfinite(values) | ((values < 0) & (np.arange(len(values)) != diagonal))
    if wrong.any():
        return f"Here {name}[{row}{wrong.argmax()}] is {values[wrong.argmax()]:g}."
    total = f"Here {name}[{row}:] sums to {values.sum():g}"
    if diagonal is None:
        return f"{total}."
    return f"{total}: {name}[{row}{diagonal}] must be {0 - np.delete(values, diagonal).sum():g}."
