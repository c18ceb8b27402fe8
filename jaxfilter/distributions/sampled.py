"""Laws that are known only by a sampler."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray

from ..numerics.derivatives import inspect_sampler, refuse_derivative, tangent_only
from ..numerics.random import Keys
from ..numerics.status import Status
from ..numerics.trees import Static, is_float, take
from .base import Draw


def draw_each(
    owner: str,
    sample: Callable[..., Array],
    log_prob: Callable[..., Array] | None,
    reparameterised: bool | None,
    keys: Keys,
    *given: Array,
) -> Draw:
    """Map `sample(key, *given)` over the leading axis, in a way that differentiates correctly."""
    points = jax.vmap(sample)(keys, *given)
    if reparameterised:
        return Draw(points)
    inspection = inspect_sampler(sample, keys[0], *take(given, 0))
    if reparameterised is None and inspection.reparameterised:
        return Draw(points)
    points = lax.stop_gradient(points)
    if log_prob is not None:
        return Draw(points, tangent_only(jax.vmap(log_prob)(points, *given)))
    message = (
        f"{owner} makes a discrete or non-reparameterised draw, which autodiff cannot see "
        "through. Give it a `log_prob`."
    )
    score = jnp.zeros(len(keys), jnp.float32)
    return Draw(points, refuse_derivative(score, (given, inspection.parameters), message))


class Sampled(eqx.Module):
    """Any object with `sample(key)`, such as a NumPyro distribution, as a prior."""

    leaves: list[Any]
    structure: Any = eqx.field(static=True)

    def __init__(self, law: Any) -> None:
        leaves, self.structure = jax.tree.flatten(law)
        numeric = [eqx.is_array(leaf) or is_float(leaf) for leaf in leaves]
        self.leaves = [
            jnp.asarray(leaf) if is_numeric else Static(leaf)
            for leaf, is_numeric in zip(leaves, numeric, strict=True)
        ]

    @property
    def law(self) -> Any:
        leaves = [leaf.wrapped if isinstance(leaf, Static) else leaf for leaf in self.leaves]
        return jax.tree.unflatten(self.structure, leaves)

    def sample(self, key: PRNGKeyArray) -> Array:
        return jnp.asarray(self.law.sample(key))

    def draw(self, key: PRNGKeyArray, n: int) -> Draw:
        law = self.law
        log_prob = (lambda x: jnp.sum(law.log_prob(x))) if hasattr(law, "log_prob") else None
        keys = jax.random.split(key, n)
        return draw_each("The prior", lambda key: self.sample(key), log_prob, None, keys)

    def represent(self, key: PRNGKeyArray, n: int) -> Draw:
        return self.draw(key, n)

    def status(self) -> Int[Array, ""]:
        return jnp.int32(Status.OK)
