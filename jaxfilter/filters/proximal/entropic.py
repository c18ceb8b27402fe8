"""The Wasserstein step on masses, with an entropic cost (Caluya and Halder 2020)."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ...distributions import GridDensity, Particles
from ...numerics.implicit import fixed_point
from ...numerics.linalg import (
    clipped_root,
    diagonal,
    epsilon,
    identity_like,
    inner,
    map_and_sum,
    matmul,
    matvec,
    whitening,
)
from ...numerics.products import dot
from ...numerics.quadrature import even_normal_points
from ...numerics.status import Status, first_failure, flag
from ...numerics.transport import GridKernel, PointKernel, safe_log
from ...numerics.trees import as_setting
from ..density.priors import are_even, spacings
from .functionals import FreeEnergy
from .steps import AbstractMetric, Step

MOST_POINTS = 2**15
_NODES_PER_KERNEL = {1: 12, 2: 24}
# Twice E |z|⁸ under the standard normal law.
_USUAL_EIGHTH_MOMENT = {1: 210, 2: 768}
# The share of a step's variance that the grid may lose.
MOST_FROZEN = 0.01
MOST_RIM_MASS = 0.02


class Entropic(AbstractMetric):
    """The cost of transport between masses, smoothed by ε times the entropy of the plan.

    It descends `FreeEnergy` from a `GridDensity` with even axes, or from `Particles` of one or two
    components, which move to as many new nodes.

    Args:
        regularisation: ε / 2θh. The default is 1, which needs no iteration.
        corrected: The smoothing heats the law by ε / 2h, which is taken off θ. If false it is not,
            and the flow has the wrong limit, so filters refuse it.
    """

    regularisation: Float[Array, ""] | None
    corrected: bool = eqx.field(static=True)

    def __init__(self, regularisation: Any = None, corrected: bool = True) -> None:
        self.regularisation = as_setting(regularisation, "regularisation")
        self.corrected = bool(corrected)

    @property
    def ratio(self) -> Any:
        return 1.0 if self.regularisation is None else self.regularisation

    @property
    def is_direct(self) -> bool:
        """Whether the entropy drops out, and the kernel is tilted by exp(-U / 2θ) alone."""
        return self.regularisation is None and self.corrected

    def step(self, functional: Any, start: Any, h: Float[Array, ""]) -> Step:
        if not (isinstance(functional, FreeEnergy) and isinstance(start, GridDensity | Particles)):
            self.refuse(functional, start, "FreeEnergy, and a GridDensity or Particles")
        if start.angles:
            raise ValueError("Entropic takes no angles. GridFilter does.")
        theta = functional.temperature
        take = self._on_grid if isinstance(start, GridDensity) else self._on_cloud
        end, status = take(functional, start, h, jnp.sqrt(2 * theta * h * self.ratio))
        return Step(end, first_failure(flag(~(theta > 0), Status.SINGULAR_NOISE), status))

    def transport(
        self, kernel: GridKernel | PointKernel, energies: Array, log_volumes: Any, masses: Array
    ) -> Step:
        """The step's masses, given U / θ at the targets and a kernel of variance ε."""
        if self.is_direct:
            return Step(kernel.flow(masses, log_volumes - energies / 2))
        ratio, floor = self.ratio, epsilon(masses) ** 1.5
        heat = 1 - ratio if self.corrected else 1
        energies -= lax.stop_gradient(energies.min())

        def improved(g: Array) -> Array:
            arriving = jnp.log(kernel.flow(masses, log_volumes + g) + floor) - log_volumes - g
            return -(energies + heat * arriving) / (2 * ratio + heat)

        g, converged = fixed_point(improved, -energies / 2, heat / (2 * ratio + heat))
        status = first_failure(
            flag(~(jnp.asarray(ratio) > 0), Status.INVALID_SETTING),
            flag(~converged, Status.NO_MINIMUM),
        )
        return Step(kernel.flow(masses, log_volumes + g), status)

    def _on_grid(self, functional: FreeEnergy, start: Any, h: Array, width: Array) -> Step:
        shape = start.density.shape
        energies = functional.energy.on_nodes(start).reshape(shape) / functional.temperature
        kernel = GridKernel.of(tuple((axis - axis[0]) / width for axis in start.axes))
        volumes = jnp.log(start.volumes / spacings(start.axes).prod())
        masses, status = self.transport(kernel, energies, volumes, start.weights.reshape(shape))
        status = first_failure(
            flag(~are_even(start), Status.UNEVEN_GRID),
            flag(frozen_share(width / spacings(start.axes)) > MOST_FROZEN, Status.FROZEN),
            status,
        )
        return Step(start.with_weights(masses.ravel()), status)

    def _on_cloud(self, functional: FreeEnergy, start: Any, h: Array, width: Array) -> Step:
        sources, masses, theta = start.points.T, start.weights, functional.temperature
        slopes = jax.vmap(jax.grad(functional.energy.at), 1, 1)
        ahead = landing(lambda columns: -h * slopes(columns), sources, masses)
        noise = identity_like(sources)
        nodes = Layout.around(ahead, masses, 2 * theta * h * noise, len(masses))
        energies = jax.vmap(functional.energy.at, 1)(nodes.columns) / theta
        kernel = nodes.kernel(sources, noise / width)
        masses, status = self.transport(kernel, energies, nodes.log_volumes, masses)
        status = first_failure(
            flag(nodes.needed(width ** len(noise)) > len(masses), Status.FROZEN),
            flag(rim_mass(len(noise), masses) > MOST_RIM_MASS, Status.UNRESOLVED),
            status,
        )
        return Step(Particles(nodes.columns.T, safe_log(masses)), status)


WITHOUT_ITERATION = Entropic()


def frozen_share(widths: Float[Array, " d"]) -> Float[Array, ""]:
    """The share of its variance that a kernel loses on a grid, given its widths in spacings."""
    exponent = jnp.maximum(2 * math.pi**2 * lax.stop_gradient(widths).min() ** 2, 1)
    return jnp.minimum(4 * exponent * jnp.exp(-exponent), 1)


def landing(
    shifts: Callable[[Array], Array], sources: Float[Array, "d n"], masses: Float[Array, " n"]
) -> Float[Array, "d n"]:
    """Roughly where an implicit step takes each source, given the `shifts` of an explicit one."""
    ahead = sources + shifts(sources)
    # Far from rest, the two steps may differ by many times the width of the law.
    at_means = shifts(jnp.stack([matvec(ahead, masses), matvec(sources, masses)], axis=1))
    return ahead + at_means[:, :1] - at_means[:, 1:]


class Layout(NamedTuple):
    """A cloud's nodes: evenly spread normal points, at twice the law's own scale."""

    mean: Float[Array, " d"]
    root: Float[Array, "d d"]
    white: Float[Array, "d n"]

    @classmethod
    def of(cls, mean: Float[Array, " d"], cov: Float[Array, "d d"], n: int) -> "Layout":
        _check_size(len(mean), n)
        white = jnp.asarray(even_normal_points(len(mean), n), mean.dtype)
        return cls(mean, clipped_root(cov), white)

    @classmethod
    def around(cls, columns: Float[Array, "d n"], masses: Array, noise: Any, n: int) -> "Layout":
        """Stretched by the eighth moment, so as to reach any mode with over 2e-4 of the mass."""
        _check_size(len(columns), n)
        mean = matvec(columns, masses)
        deviations = columns - mean[:, None]
        cov = inner(deviations * masses[None, :], deviations) + noise
        squares = map_and_sum(jnp.square, matmul(whitening(clipped_root(cov)), deviations))
        tails, usual = masses * jnp.minimum(squares, 1e4) ** 3, _USUAL_EIGHTH_MOMENT[len(mean)]
        moment = jnp.maximum(dot(tails, squares), usual)
        directions = inner(deviations * tails[None, :], deviations) / moment
        return cls.of(mean, cov + ((moment / usual) ** 0.25 - 1) * directions, n)

    @property
    def columns(self) -> Float[Array, "d n"]:
        return self.mean[:, None] + matmul(2 * self.root, self.white)

    @property
    def log_volumes(self) -> Float[Array, " n"]:
        size, count = self.white.shape
        cell = jnp.log(diagonal(self.root).prod() * ((8 * math.pi) ** (size / 2) / count))
        return cell + jnp.sum(self.white**2, axis=0) / 2

    def kernel(self, sources: Float[Array, "d n"], whitener: Float[Array, "d d"]) -> PointKernel:
        return PointKernel(
            matmul(whitener, sources - self.mean[:, None]),
            matmul(matmul(2 * whitener, self.root), self.white),
        )

    def needed(self, kernel_volume: Float[Array, ""]) -> Float[Array, ""]:
        """How many nodes resolve a kernel, given the determinant of its root."""
        return _NODES_PER_KERNEL[len(self.mean)] * diagonal(self.root).prod() / kernel_volume


def rim_mass(size: int, masses: Float[Array, " n"]) -> Float[Array, ""]:
    """The mass on the outermost nodes of a `Layout`."""
    return lax.stop_gradient(masses[0] + masses[-1] if size == 1 else masses[-8:].sum())


def _check_size(size: int, n: int) -> None:
    if size > 2 or n > MOST_POINTS:
        raise ValueError(
            f"A proximal cloud takes up to {MOST_POINTS:,} nodes in one or two dimensions; got "
            f"{n:,} in {size}. Beyond two it diverges: use BranchingFilter."
        )
