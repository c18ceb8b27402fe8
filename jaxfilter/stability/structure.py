"""What a model's structure says of its filter's stability."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ..models import LinearSDE, Model
from ..numerics.linalg import safe_sqrt
from ..numerics.status import raise_if_failed
from ..numerics.trees import compiled, is_traced
from .chain import Chain, valid_chain
from .linear import read_linear

# A direction counts if it stands this far out of the subspace; a function lies in it if this near.
_NEW_DIRECTION, _INSIDE = 1e-9, 1e-7


class Subspace(NamedTuple):
    """An orthonormal `basis`, one row each, and the `margin` by which its weakest one counted."""

    basis: np.ndarray
    margin: float

    @property
    def dimension(self) -> int:
        return len(self.basis)


class RateBounds(NamedTuple):
    """Lower bounds on forgetting that hold for every sensor.

    Attributes:
        b1: The least √(Aᵢⱼ Aⱼᵢ) over pairs of states.
        b2: The mean, under the invariant law, of each state's slowest rate out.
        b3: The sum over the states of their slowest rate in.
        almost_sure: max(2 b1, b2, b3 / 2), which bounds the almost-sure rate of total variation.
        poincare: max(4 b1, b3), which bounds the filter's Poincaré constant at every prior and
            horizon. `b2` is a long-time average, and does not.
    """

    b1: Float[Array, ""]
    b2: Float[Array, ""]
    b3: Float[Array, ""]
    almost_sure: Float[Array, ""]
    poincare: Float[Array, ""]


def rate_bounds(model: Model) -> RateBounds:
    """Bounds on how fast the filter of a `JumpProcess` forgets, from its rates alone."""
    return _rate_bounds(valid_chain(model, "rate_bounds", sensor=False))


@compiled
def _rate_bounds(chain: Chain) -> RateBounds:
    own = jnp.eye(len(chain.rates), dtype=bool)
    rates, products = (
        jnp.where(own, jnp.inf, x) for x in (chain.rates, chain.rates * chain.rates.T)
    )
    b1, b3 = safe_sqrt(products.min()), rates.min(0).sum()
    b2 = jnp.sum(chain.invariant() * rates.min(1))
    return RateBounds(b1, b2, b3, jnp.stack([2 * b1, b2, b3 / 2]).max(), jnp.maximum(4 * b1, b3))


def controllable_subspace(model: Model) -> Subspace:
    """The functions of the first state whose means the law of the observations determines.

    For a chain it is the smallest subspace that holds the constants and is closed under the rate
    matrix and under products with each component of h. For a linear Gaussian model it holds the
    linear functions, as rows of coefficients.
    """
    structure = _Structure.of(model, "controllable_subspace")
    basis, margin = structure.subspace()
    return Subspace(np.linalg.qr((basis * structure.units).T)[0].T, margin)


def is_observable(model: Model) -> bool:
    """Whether different priors always give different laws of the observations.

    Example:
        >>> cycle = [[-1, 1, 0, 0], [0, -1, 1, 0], [0, 0, -1, 1], [1, 0, 0, -1]]
        >>> model = jf.zoo.hidden_markov(cycle, [1, 0, 1, 0], [0.25] * 4)
        >>> jf.stability.is_observable(model), jf.stability.is_detectable(model)
        (False, True)
    """
    structure = _Structure.of(model, "is_observable")
    return structure.subspace().dimension == len(structure.generator)


def is_ergodic(model: Model) -> bool:
    """Whether the state itself forgets its start: one closed class, or a stable linear drift."""
    structure = _Structure.of(model, "is_ergodic", sensor=False)
    if structure.chain is None:
        return structure.decays(np.eye(len(structure.generator)))
    return len(_invariant_functions(structure.chain)) == 1


def is_detectable(model: Model) -> bool:
    """Whether whatever the state does not forget can be observed.

    For a chain, that is exactly when its filter forgets every prior (van Handel 2009).
    """
    structure = _Structure.of(model, "is_detectable")
    basis = structure.subspace().basis
    if structure.chain is None:
        return structure.decays(np.linalg.svd(basis)[2][len(basis) :])
    functions = _invariant_functions(structure.chain)
    outside = np.linalg.norm(functions - functions @ basis.T @ basis, axis=1)
    return bool(outside.max() < max(_INSIDE, 10 * structure.rounding))


class _Structure(NamedTuple):
    """On the host, in float64. `rounding` is what the model's own precision leaves uncertain."""

    generator: np.ndarray
    seeds: np.ndarray
    factors: np.ndarray
    rounding: float
    chain: Chain | None
    units: np.ndarray

    @classmethod
    def of(cls, model: Any, user: str, sensor: bool = True) -> "_Structure":
        linear = isinstance(model, Model) and isinstance(model.dynamics, LinearSDE)
        system = (
            read_linear(model, user, sensor, prior=False)
            if linear
            else valid_chain(model, user, sensor)
        )
        system = lax.stop_gradient(system)
        if is_traced(system):
            raise TypeError(
                f"`{user}` needs a concrete model: call it outside jit, vmap and sweeps."
            )
        raise_if_failed(system.status)
        rounding = 32 * float(jnp.finfo(system[0].dtype).eps)
        if isinstance(system, Chain):
            rates, levels = (np.asarray(x, float) for x in (system.rates, system.levels.T))
            varies = np.ptp(levels, axis=1) > rounding * np.abs(levels).max(1)
            factors = (levels - levels.mean(1, keepdims=True))[varies]
            rates = rates - np.diag(rates.sum(1))
            return cls(
                rates, np.ones((1, len(rates))), factors, rounding, system, np.ones(len(rates))
            )
        drift, seen = np.asarray(system.drift, float), np.asarray(system.sensor, float)
        units = _visibilities(drift, seen)
        drift = drift * units[:, None] / units
        return cls(drift.T, seen / units, np.zeros((0, len(drift))), rounding, None, units)

    def subspace(self) -> Subspace:
        """By repeated orthogonalisation. The rank of stacked powers would be lost to rounding."""
        operators: list[Callable[[np.ndarray], np.ndarray]] = [
            lambda rows, factor=factor: rows * factor / np.abs(factor).max()
            for factor in self.factors
        ]
        if size := np.linalg.norm(self.generator, 2):
            operators.append(lambda rows: rows @ self.generator.T / size)
        basis, margin, candidates = self.seeds[:0], 1.0, _unit_rows(self.seeds)
        while len(candidates) and len(basis) < len(self.generator):
            for _ in range(2):
                candidates = candidates - candidates @ basis.T @ basis
            _, sizes, directions = np.linalg.svd(candidates, full_matrices=False)
            # A weak direction passes its own rounding on, enlarged.
            counted = sizes > max(_NEW_DIRECTION, self.rounding / margin**0.5)
            fresh = directions[counted][: len(self.generator) - len(basis)]
            basis, margin = np.vstack([basis, fresh]), float(sizes[counted].min(initial=margin))
            candidates = np.vstack([fresh[:0], *(apply(fresh) for apply in operators)])
        return Subspace(basis, margin)

    def decays(self, rows: np.ndarray) -> bool:
        """Whether a linear drift is stable on the invariant subspace that these rows span.

        It must stay so when each of its entries is moved by its own rounding.
        """
        sizes = np.abs(self.generator)
        signs = [1, -1, *np.random.default_rng(0).choice([-1, 1], (4, *sizes.shape))]
        drifts = np.stack([self.generator + self.rounding * sizes * sign for sign in signs])
        rates = np.real(np.linalg.eigvals(rows @ drifts @ rows.T))
        return bool(np.all(rates < -1e-14 * (_pace(sizes) or sizes.max())))


def _pace(sizes: np.ndarray) -> float:
    """A rate of the drift that does not depend on the units of the state."""
    return float(np.abs(np.linalg.eigvals(sizes)).max())


def _visibilities(drift: np.ndarray, sensor: np.ndarray) -> np.ndarray:
    """How strongly each component reaches the sensors. In these units, the user's do not matter."""
    links, seen = np.abs(drift) / (_pace(np.abs(drift)) or 1), np.abs(sensor).max(0)
    for _ in range(len(drift)):
        seen = np.maximum(seen, (seen[:, None] * links).max(0))
    # A component that no sensor sees is made too faint to set the drift's scale.
    pulls = (links / np.where(seen > 0, seen, np.inf)).max()
    return np.where(seen > 0, seen, 1 / (pulls or 1))


def _unit_rows(rows: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(rows, axis=1)
    return rows[norms > 0] / norms[norms > 0, None]


def _invariant_functions(chain: Chain) -> np.ndarray:
    """A basis of the rate matrix's kernel: for each closed class, the chance of ending in it."""
    size = len(chain.rates)
    reaches = (np.asarray(chain.rates) > 0) | np.eye(size, dtype=bool)
    for _ in range(size.bit_length()):
        reaches = reaches.astype(np.float32) @ reaches.astype(np.float32) > 0
    recurrent = np.all(reaches <= reaches.T, axis=1)
    classes = np.unique(reaches[recurrent], axis=0)
    return _unit_rows(classes @ np.asarray(_limit(chain), float).T)


_limit = compiled(Chain.limit)
