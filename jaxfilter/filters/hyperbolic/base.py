"""Filters that push masses on nodes through a map's transfer operator, at two resolutions.

A chaotic map makes ever finer detail. The coarser run shows when the nodes no longer hold it.
"""

import abc
import itertools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ...distributions import Gaussian, TiltedGaussian
from ...distributions.sampled import Sampled
from ...models import Model, Row
from ...numerics.angles import embed
from ...numerics.linalg import matvec
from ...numerics.status import Status, first_failure, flag
from ...numerics.trees import cast, compiled, describe, float_type
from ..base import AbstractFilter, Info, Key
from ..splitting import weigh_masses

Sizes = tuple[int, ...]

_MOST_NODES = 2**24
_MOST_MISSED = 1e-3
_TURNS = range(-2, 3)


class Layer(NamedTuple):
    """Masses that sum to one, and their `points` if those move."""

    masses: Float[Array, "..."]
    points: Float[Array, "n d"] | None = None


class Resolutions(eqx.Module):
    """`missed` is the part of the prior that the nodes did not find."""

    fine: Layer
    coarse: Layer
    missed: Float[Array, ""]
    smooth: bool = eqx.field(static=True)


class AbstractTransferFilter(AbstractFilter):
    tol: eqx.AbstractVar[Float[Array, ""]]

    @abc.abstractmethod
    def sizes(self, model: Model) -> tuple[Sizes, Sizes]:
        """The shape of the masses at both resolutions. It refuses dynamics of another kind."""

    @abc.abstractmethod
    def lay(self, model: Model, shape: Sizes, dtype: Any) -> Layer:
        """The volume that each node stands for."""

    @abc.abstractmethod
    def nodes(self, layer: Layer) -> Float[Array, "n d"]: ...

    @abc.abstractmethod
    def transfer(self, model: Model, layer: Layer) -> Layer:
        """The layer one step later."""

    def init(self, model: Model, key: Key = None) -> Resolutions:
        shapes, dtype = self.sizes(model), float_type(model)
        if math.prod(shapes[0]) > _MOST_NODES:
            raise ValueError(f"{type(self).__name__} takes 2²⁴ nodes; `n` asks for {shapes[0]}.")
        layers, totals = [], []
        for shape in shapes:
            layer = self.lay(model, shape, dtype)
            masses = layer.masses * _prior_density(model, self.nodes(layer), self).reshape(shape)
            totals.append(masses.sum())
            layers.append(layer._replace(masses=masses / totals[-1]))
        missed = lax.stop_gradient(jnp.abs(totals[0] - 1))
        return Resolutions(layers[0], layers[1], missed, getattr(model.dynamics, "expands", False))

    @compiled
    def predict(self, model: Model, carry: Resolutions, row: Row, key: Key = None) -> Resolutions:
        fine, coarse = (self.transfer(model, layer) for layer in (carry.fine, carry.coarse))
        return Resolutions(fine, coarse, carry.missed, carry.smooth)

    @compiled
    def update(
        self, model: Model, carry: Resolutions, row: Row, key: Key = None
    ) -> tuple[Resolutions, Info]:
        layers, summaries = [], []
        for layer in (carry.fine, carry.coarse):
            nodes = self.nodes(layer)
            masses, term = weigh_masses(layer.masses, model.observation.log_likelihoods(nodes, row))
            moments = matvec(embed(nodes.T, model.dynamics.angles), masses.ravel())
            layers.append(layer._replace(masses=masses))
            summaries.append(jnp.append(moments, jnp.where(row.observed.any(), term, 0)))
        error = lax.stop_gradient(jnp.abs(summaries[0] - summaries[1]).max())
        term = summaries[0][-1]
        status = self._status(model, carry, row, term, error)
        updated = Resolutions(layers[0], layers[1], carry.missed, carry.smooth)
        return updated, Info(term, status, {"error": error})

    def _status(
        self, model: Model, carry: Resolutions, row: Row, term: Array, error: Array
    ) -> Int[Array, ""]:
        return first_failure(
            flag(~(self.tol > 0), Status.INVALID_SETTING),
            flag(~(carry.missed <= _MOST_MISSED), Status.PRIOR_OFF_NODES),
            model.observation.density_status(row),
            flag(term == -jnp.inf, Status.ZERO_WEIGHTS),
            flag(~(error <= self.tol), Status.PAST_HORIZON),
        )


def dynamics_of[Kind](model: Model, kind: type[Kind], user: object, other: str) -> Kind:
    dynamics = model.dynamics
    if not isinstance(dynamics, kind):
        raise TypeError(
            f"{type(user).__name__} needs a {kind.__name__}, but `model.dynamics` is a "
            f"{describe(dynamics)}. {other}, and ParticleFilter any model."
        )
    return dynamics


def even_angles(count: int) -> np.ndarray:
    """Evenly spaced in [-π, π), with zero as number `count // 2`."""
    return 2 * np.pi * (np.arange(count) - count // 2) / count


def turn(count: int, dtype: Any) -> Float[Array, " n"]:
    return jnp.asarray(even_angles(count), dtype)


def _prior_density(model: Model, nodes: Float[Array, "n d"], user: object) -> Float[Array, " n"]:
    prior = cast(model.prior, nodes.dtype)
    law = prior.law if isinstance(prior, Sampled) else prior
    if model.is_diffuse or not hasattr(law, "log_prob"):
        raise TypeError(
            f"{type(user).__name__} needs a prior with a density: a finite Gaussian, a "
            f"GridDensity, or any law with `log_prob`; got {describe(law)}."
        )
    wrapped = model.dynamics.angles if isinstance(law, Gaussian | TiltedGaussian) else ()
    turns = itertools.product(*(_TURNS if k in wrapped else [0] for k in range(nodes.shape[1])))
    shifts = jnp.asarray(2 * np.pi * np.array(list(turns)), nodes.dtype)

    def add(total: Array, shift: Array) -> tuple[Array, None]:
        logs = jax.vmap(lambda x: jnp.sum(law.log_prob(x + shift)))(nodes)  # pyright: ignore[reportAttributeAccessIssue]
        return total + jnp.exp(logs).astype(total.dtype), None

    return lax.scan(add, jnp.zeros_like(nodes[:, 0]), shifts)[0]
