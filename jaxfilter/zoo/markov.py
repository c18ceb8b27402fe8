"""Hidden finite chains."""

from typing import Any

import equinox as eqx
from jaxtyping import Array, Float, Int

from ..distributions import Categorical
from ..models import Increments, JumpProcess, Model, NonlinearObservation
from ..numerics.trees import as_float


def hidden_markov(rate_matrix: Any, h: Any, prior: Any) -> Model:
    """A jump process observed in unit white noise, dZ = h(X) dt + dW.

    Args:
        rate_matrix: The `(k, k)` generator.
        h: The signal in each state, of shape `(k,)` or `(k, m)`.
        prior: The probability of each state at the start.
    """
    prior = prior if isinstance(prior, Categorical) else Categorical(prior)
    levels = as_float(h, "h")
    if levels.ndim not in (1, 2) or len(levels) != len(prior.probs):
        raise ValueError(
            f"`h` needs a row for each of {len(prior.probs)} states; got {levels.shape}."
        )
    observation = Increments(NonlinearObservation(_Levels(levels), 1.0))
    return Model(prior, JumpProcess(rate_matrix), observation)


class _Levels(eqx.Module):
    levels: Float[Array, "k ..."]

    def __call__(self, x: Int[Array, ""], t: Any, u: Any) -> Float[Array, "..."]:
        return self.levels[x]
