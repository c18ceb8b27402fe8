"""The metrics of information, under which a step down an expected loss is a measurement update."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ...distributions import Gaussian
from ...distributions.weighted import AbstractWeighted
from ...numerics.implicit import minimise, root_of
from ...numerics.linalg import (
    clipped_root,
    diagonal,
    identity_like,
    matmul,
    matvec,
    sandwich,
    short_sum,
    solve_definite,
)
from ...numerics.products import dot
from ...numerics.spectra import lambert, modest_exponential
from ...numerics.status import Status, first_failure, flag
from ..gaussian.linearised import gaussian
from ..splitting import weigh_masses
from .functionals import ExpectedLoss, Quadratic
from .steps import AbstractMetric, Step, self_consistent

_SERVES = "ExpectedLoss, and a Gaussian, GridDensity, Particles or Categorical"
_MOST_VARIATIONAL_COMPONENTS = 32
# The variance of log(q / posterior) under q, past which a narrow start is tried as well.
_MOST_MISFIT, _PROBES, _NARROW = 0.25, 512, 0.02
# The corrected weight falls with the loss only above u = -2. This much of Bayes's may lie below.
_INVERTED_MASS = 1e-3


class KL(AbstractMetric):
    """½ d² = KL(ρ ‖ ρ₀), whose step is Bayes' rule: ρ ∝ ρ₀ exp(-hℓ).

    From a Gaussian, the step minimises over Gaussians, which is exact for a quadratic loss.
    """

    def step(self, functional: Any, start: Any, h: Float[Array, ""]) -> Step:
        return self.step_with_evidence(functional, start, h)[0]

    def step_with_evidence(
        self, functional: Any, start: Any, h: Float[Array, ""]
    ) -> tuple[Step, Float[Array, ""]]:
        """The step, and minus its objective: log E₀ exp(-hℓ), or over Gaussians a lower bound."""
        if isinstance(functional, ExpectedLoss) and isinstance(start, Gaussian):
            return _variational(_relative_entropy, functional, start, h)
        if not (isinstance(functional, ExpectedLoss) and isinstance(start, AbstractWeighted)):
            self.refuse(functional, start, _SERVES)
        masses, evidence = weigh_masses(start.weights, -h * functional.on_nodes(start))
        impossible = flag(evidence == -jnp.inf, Status.ZERO_WEIGHTS)
        return Step(start.with_weights(masses), impossible), evidence


BAYES = KL()


class FisherRao(AbstractMetric):
    """The Fisher-Rao distance, in a form whose steps converge to Bayes' rule on noisy data.

    A Gaussian's mean and covariance are measured apart. On nodes, the centred loss u = h(ℓ - Eℓ)
    is replaced by u + u²/4.

    Args:
        corrected: If false, it is the plain geodesic distance, on nodes or between Gaussians of one
            component. Noisy data then narrow the law at half the right rate, so filters refuse it.
    """

    corrected: bool = eqx.field(static=True)

    def __init__(self, corrected: bool = True) -> None:
        self.corrected = bool(corrected)

    def step(self, functional: Any, start: Any, h: Float[Array, ""]) -> Step:
        if isinstance(functional, ExpectedLoss) and isinstance(start, Gaussian):
            if self.corrected:
                return self_consistent(lambda loss: _split(loss, start, h), functional, start)
            if start.size > 1:
                raise ValueError("FisherRao(corrected=False) takes a Gaussian of one component.")
            return _variational(_half_squared_geodesic, functional, start, h)[0]
        if not (isinstance(functional, ExpectedLoss) and isinstance(start, AbstractWeighted)):
            self.refuse(functional, start, _SERVES)
        losses = h * functional.on_nodes(start)
        possible = (start.weights > 0) & (losses != jnp.inf)
        masses, losses = jnp.where(possible, start.weights, 0), jnp.where(possible, losses, 0)
        masses /= masses.sum()
        u = losses - dot(masses, losses)
        bayes, _ = weigh_masses(masses, -u)
        inverted = self.corrected and jnp.sum(jnp.where(u < -2, bayes, 0)) > _INVERTED_MASS
        masses = _on_the_sphere(masses, u + u**2 / 4 if self.corrected else u)
        status = first_failure(
            flag(~possible.any(), Status.ZERO_WEIGHTS), flag(inverted, Status.NO_MINIMUM)
        )
        return Step(start.with_weights(masses), status)


def _variational(
    distance: Callable[[Array, Array], Array], expected: ExpectedLoss, start: Gaussian, h: Array
) -> tuple[Step, Float[Array, ""]]:
    """Minimise over N(μ₀ + L a, L B Bᵀ Lᵀ), given ½ d² as `distance(a, B)`."""
    size, root = start.size, clipped_root(start.cov)
    if size > _MOST_VARIATIONAL_COMPONENTS:
        raise ValueError(
            f"The variational step takes up to {_MOST_VARIATIONAL_COMPONENTS} components; got "
            f"{size}. Use ExtendedKalmanBucy or EnsembleKalmanBucy."
        )
    below = np.eye(size**2)[:, np.tri(size, k=-1, dtype=bool).ravel()]

    def unpack(x: Array) -> tuple[Array, Array]:
        lower = matvec(jnp.asarray(below, x.dtype), x[2 * size :]).reshape(size, size)
        return x[:size], lower + jnp.diag(jnp.exp(x[size : 2 * size]))

    def objective(x: Array) -> Array:
        a, b = unpack(x)
        return distance(a, b) + h * expected.under(start.mean + matvec(root, a), matmul(root, b))

    def surprise(z: Array) -> Array:
        """Minus the log posterior at μ₀ + L z."""
        return short_sum(z**2) / 2 + h * expected.at(start.mean + matvec(root, z))

    def is_doubtful(x: Array) -> Array:
        # A loss that levels off can hide a narrow posterior between the nodes.
        a, b = unpack(x)
        misfit = ExpectedLoss(lambda w: surprise(a + matvec(b, w)) - short_sum(w**2) / 2)
        frame = jnp.zeros_like(a), identity_like(b)
        level = misfit.under(*frame)
        return misfit.under(*frame, lambda w: (misfit.at(w) - level) ** 2) > _MOST_MISFIT

    def at_the_likeliest_probe() -> Array:
        probes = jnp.asarray(2 * np.random.default_rng(0).normal(size=(_PROBES, size)), root.dtype)
        best = probes[jnp.argmin(jnp.nan_to_num(jax.vmap(surprise)(probes), nan=jnp.inf))]
        return zeros.at[:size].set(best).at[size : 2 * size].set(math.log(_NARROW))

    zeros = jnp.zeros(size * (size + 3) // 2, root.dtype)
    found, converged = minimise(objective, zeros, is_doubtful, at_the_likeliest_probe)
    a, b = unpack(found)
    law = gaussian(start.mean + matvec(root, a), sandwich(root, matmul(b, b.T)))
    return Step(law, flag(~converged, Status.NO_MINIMUM)), -objective(found)


def _relative_entropy(a: Float[Array, " d"], b: Float[Array, "d d"]) -> Float[Array, ""]:
    return short_sum(a**2 + short_sum(b**2) - 1 - 2 * jnp.log(diagonal(b))) / 2


def _half_squared_geodesic(a: Float[Array, " 1"], b: Float[Array, "1 1"]) -> Float[Array, ""]:
    """arccosh²(1 + 2z) = 4 asinh² √z."""
    z = (a[0] ** 2 / 2 + (b[0, 0] - 1) ** 2) / (4 * b[0, 0])
    return 4 * z * _arc_over_chord(-z, lambda z: jnp.arcsinh(jnp.sqrt(-z)) / jnp.sqrt(-z)) ** 2


def _split(loss: Quadratic, start: Gaussian, h: Array) -> Step:
    root = clipped_root(start.cov)
    curvature = h * sandwich(root.T, loss.hessian)
    pull = -h * matvec(root.T, loss.slope_at(start.mean))
    mean = start.mean + matvec(root, solve_definite(identity_like(root) + curvature, pull))
    return Step(gaussian(mean, sandwich(root, modest_exponential(-lambert(curvature)))))


def _on_the_sphere(masses: Float[Array, " n"], u: Float[Array, " n"]) -> Float[Array, " n"]:
    """ρ₀ κ² / (λ + u)², where κ = 2α / sin α, α is the angle moved, and λ makes the mass one."""
    u = jnp.where(masses > 0, u - jnp.min(jnp.where(masses > 0, u, jnp.inf)), 1)

    def candidate(log_gap: Array) -> tuple[Array, Array]:
        ratios = 1 / (1 + u * jnp.exp(-log_gap))
        squares = masses * ratios**2
        total = squares.sum()
        sine_squared = jnp.clip(1 - dot(masses, ratios) ** 2 / total, 0, 1)
        kappa = 2 * _arc_over_chord(sine_squared, lambda z: jnp.arcsin(z**0.5) / z**0.5)
        return squares / total, jnp.log(kappa**2 * total) - 2 * log_gap

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        heavy = lax.stop_gradient(candidate(middle)[1]) > 0
        return jnp.where(heavy, middle, ends[0]), jnp.where(heavy, ends[1], middle)

    # Since 2 ≤ κ ≤ π, these bracket λ + min u.
    low = jnp.log(4 * lax.stop_gradient(jnp.sum(jnp.where(u == 0, masses, 0)))) / 2
    ends = low, jnp.full_like(low, math.log(math.pi))
    found = lax.fori_loop(0, jnp.finfo(u.dtype).nmant + 6, halve, ends)[1]
    found = root_of(lambda x: candidate(x)[1], found, lambda slope, b, x: b / slope(1 + 0 * x))
    return candidate(found)[0]


def _arc_over_chord(z: Float[Array, ""], exact: Callable[[Array], Array]) -> Float[Array, ""]:
    """arcsin(√z) / √z, by its series near zero, where the quotient has no derivative."""
    small = jnp.abs(z) < 1e-3
    series = 1 + z * (1 / 6 + z * (3 / 40 + z * (5 / 112 + z * 35 / 1152)))
    return jnp.where(small, series, exact(jnp.where(small, jnp.copysign(0.5, z), z)))
