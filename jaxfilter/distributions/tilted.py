"""Laws of the form exp(φ) times a Gaussian, which the exact nonlinear filters preserve."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..numerics.derivatives import tangent_only
from ..numerics.fusion import computed_once
from ..numerics.linalg import (
    clipped_root,
    diagonal,
    identity_like,
    invert_lower,
    matmul,
    matvec,
    sandwich,
    short_sum,
    small_cholesky,
)
from ..numerics.quadrature import Lattice
from ..numerics.random import normal, uniform
from ..numerics.rules import with_rule
from ..numerics.status import Status, first_failure, flag
from ..numerics.trees import as_float, as_function
from .base import AbstractDistribution, Draw
from .gaussian import Gaussian
from .weighted import Particles

_MOST_TERMS = 12
_NODES_PER_AXIS = {1: 128, 2: 48, 3: 24, 4: 16}
_ADAPTATIONS = 3
_METROPOLIS_STEPS = 100


class LogCosh(eqx.Module):
    """Beneš's potential φ(x) = Σᵢ log cosh(aᵢᵀx + bᵢ), which makes a mixture of a Gaussian.

    Args:
        slope: a: a number, a vector, or a matrix with a row for each of up to 12 terms.
        offset: b: a number, or one for each term.
    """

    slope: Float[Array, "*batch k d"]
    offset: Float[Array, "*batch k"]

    def __init__(self, slope: Any, offset: Any = 0.0) -> None:
        self.slope, offset = jnp.atleast_2d(as_float(slope, "slope")), as_float(offset, "offset")
        if self.slope.ndim > 2 or len(self.slope) > _MOST_TERMS:
            raise ValueError(
                f"`slope` must be a vector, or a matrix of up to {_MOST_TERMS} rows; got shape "
                f"{self.slope.shape}. Filter more independent components with jax.vmap."
            )
        if offset.shape not in ((), (len(self.slope),)):
            raise ValueError(f"`offset` needs one value per row of `slope`; got {offset.shape}.")
        self.offset = jnp.broadcast_to(offset, (len(self.slope),))

    def __call__(self, x: Float[Array, " d"], t: Any = None) -> Float[Array, ""]:
        z = matvec(self.slope, x) + self.offset
        return short_sum(with_rule(_log_cosh, lambda _, at, by: jnp.tanh(at[0]) * by[0], z))


def _log_cosh(z: Array) -> Array:
    return jnp.abs(z) + jnp.log((1 + jnp.exp(-2 * jnp.abs(z))) / 2)


class Summary(NamedTuple):
    """`log_mass` is log ∫ exp(φ) dN, and `status` says whether quadrature resolved it."""

    mean: Float[Array, " d"]
    cov: Float[Array, "d d"]
    log_mass: Float[Array, ""]
    status: Int[Array, ""]


class _Nodes(NamedTuple):
    """Weighted nodes `centre + root @ lattice`, in units in which the base law is white."""

    centre: Float[Array, " d"]
    root: Float[Array, "d d"]
    white: Float[Array, "d n"]
    weights: Float[Array, " n"]
    log_mass: Float[Array, ""]

    def moments(self) -> tuple[Float[Array, " d"], Float[Array, "d d"]]:
        mean = matvec(self.white, self.weights)
        deviations = self.white - mean[:, None]
        return mean, matmul(deviations * self.weights[None, :], deviations.T)


class TiltedGaussian(AbstractDistribution):
    """The law whose density is proportional to exp(φ(x, t)) N(x; mean, cov).

    With a `LogCosh` it is a Gaussian mixture, handled exactly. Any other potential is integrated
    by adaptive quadrature, in up to four dimensions, and sampled by Metropolis steps.

    Args:
        mean: The mean of the Gaussian factor, which is kept as `base`.
        cov: Its covariance.
        potential: φ, as `potential(x, t)`.
        t: The time at which the law holds, if φ depends on it.
    """

    base: Gaussian
    potential: Callable[..., Any]
    t: Float[Array, "*batch"]

    def __init__(self, mean: Any, cov: Any, potential: Callable[..., Any], t: Any = 0.0) -> None:
        self.base = Gaussian(mean, cov)
        self.potential = as_function(potential, "potential", "x, t")
        self.t = as_float(t, "t", scalar=True)
        if isinstance(potential, LogCosh) and potential.slope.shape[-1] != self.size:
            raise ValueError(
                f"The potential's `slope` needs {self.size} columns; got {potential.slope.shape}."
            )
        if not isinstance(potential, LogCosh):
            self._lattice(None)

    @property
    def size(self) -> int:
        return self.base.size

    @property
    def mean(self) -> Float[Array, "*batch d"]:
        return self._summaries().mean

    @property
    def var(self) -> Float[Array, "*batch d"]:
        return diagonal(self.cov)

    @property
    def cov(self) -> Float[Array, "*batch d d"]:
        return self._summaries().cov

    def potential_at(self, x: Float[Array, " d"], t: Any) -> Float[Array, ""]:
        value = jnp.asarray(self.potential(x, t))
        if value.size != 1:
            raise ValueError(f"`potential` must return one number; it returned {value.shape}.")
        return value.reshape(()).astype(x.dtype)

    def summary(self) -> Summary:
        mean, cov = self.base.mean, self.base.cov
        if isinstance(self.potential, LogCosh):
            log_weights, shifts = self._components(self.potential)
            mixture = Particles(shifts, log_weights)
            log_mass = jax.nn.logsumexp(log_weights)
            return Summary(mean + mixture.mean, cov + mixture.cov, log_mass, jnp.int32(Status.OK))
        nodes, root = self._adapted(None), clipped_root(cov)
        centre, spread = nodes.moments()
        rim, ripple = self._lattice(None).defects(nodes.weights)
        status = flag((rim > 1e-5) | (ripple > 0.1), Status.UNRESOLVED)
        return Summary(mean + matvec(root, centre), sandwich(root, spread), nodes.log_mass, status)

    def quadrature(self, n: int | None = None) -> tuple[Lattice, Array, Array, Float[Array, " n"]]:
        """A lattice, the centre and root that lay it over the law, and its nodes' weights."""
        nodes, root = self._adapted(n), clipped_root(self.base.cov)
        centre = self.base.mean + matvec(root, nodes.centre)
        return self._lattice(n), centre, matmul(root, nodes.root), nodes.weights

    def log_prob(self, x: Any) -> Float[Array, ""]:
        """The log density at `x`; NaN if the covariance is singular."""
        x = as_float(x, "x").reshape(self.size)
        return self.base.log_prob(x) + self.potential_at(x, self.t) - self.summary().log_mass

    def expect(self, f: Callable[[Array], Any]) -> Any:
        def expect_one(law: TiltedGaussian) -> Any:
            if not isinstance(law.potential, LogCosh):
                nodes = law._adapted(None)
                return Particles(law._place(nodes.white).T, law._log_weights(nodes.white)).expect(f)
            log_weights, shifts = law._components(law.potential)
            return Particles(shifts, log_weights).expect(
                lambda shift: law.base.expect(lambda x: f(x + shift))
            )

        return self._over_stack(expect_one, self.base.mean.ndim - 1)

    def draw(self, key: PRNGKeyArray, n: int) -> Draw:
        first, second = jax.random.split(key)
        if isinstance(self.potential, LogCosh):
            log_weights, shifts = self._components(self.potential)
            chosen = Particles(shifts, log_weights).draw(first, n)
            return Draw(self.base.draw(second, n).points + chosen.points, chosen.score)
        white = lax.stop_gradient(self)._metropolis(first, second, n)
        score = tangent_only(self._log_weights(white) - self.summary().log_mass)
        return Draw(self._place(white).T, score)

    def status(self) -> Int[Array, ""]:
        return first_failure(self.base.status(), self.summary().status)

    def _summaries(self) -> Summary:
        return self._over_stack(TiltedGaussian.summary, self.base.mean.ndim - 1)

    def _components(self, potential: LogCosh) -> tuple[Float[Array, " k"], Float[Array, "k d"]]:
        """The log weight of each Gaussian of the mixture, and its shift from the base."""
        terms, signs = len(potential.slope), _signs(potential)
        tilts = matmul(signs, potential.slope)
        shifts = matmul(tilts, self.base.cov)
        levels = matvec(signs, matvec(potential.slope, self.base.mean) + potential.offset)
        return levels + short_sum(tilts * shifts) / 2 - terms * math.log(2), shifts

    def _lattice(self, n: int | None) -> Lattice:
        if self.size not in _NODES_PER_AXIS:
            raise ValueError(
                f"Quadrature over a TiltedGaussian works in up to 4 dimensions; got {self.size}. "
                "Benes with a LogCosh potential needs none."
            )
        return Lattice(self.size, n or _NODES_PER_AXIS[self.size])

    def _place(self, white: Float[Array, "d n"]) -> Float[Array, "d n"]:
        return self.base.mean[:, None] + matmul(clipped_root(self.base.cov), white)

    def _log_weights(self, white: Float[Array, "d n"]) -> Float[Array, " n"]:
        tilts = jax.vmap(self.potential_at, (1, None))(self._place(white), self.t)
        return tilts - short_sum(white.T**2) / 2

    def _adapted(self, n: int | None) -> _Nodes:
        """A lattice that has been moved and stretched to fit the law."""
        lattice, fixed = self._lattice(n), lax.stop_gradient(self)

        def lay(law: TiltedGaussian, centre: Array, cov: Array) -> _Nodes:
            root = small_cholesky(cov)
            white = centre[:, None] + matmul(root, lattice.nodes(root.dtype))
            log_weights = computed_once(law._log_weights(white))
            total = jax.nn.logsumexp(log_weights)
            cells = jnp.log(diagonal(root) * lattice.spacing / math.sqrt(2 * math.pi))
            weights = computed_once(jnp.exp(log_weights - total))
            return _Nodes(centre, root, white, weights, total + cells.sum())

        centre, cov = jnp.zeros_like(fixed.base.mean), identity_like(fixed.base.cov)
        if isinstance(fixed.potential, LogCosh):
            # A component's shift P v is Lᵀ v in white units.
            log_weights, _ = fixed._components(fixed.potential)
            tilts = matmul(_signs(fixed.potential), fixed.potential.slope)
            mixture = Particles(matmul(tilts, clipped_root(fixed.base.cov)), log_weights)
            return lay(self, mixture.mean, cov + mixture.cov)
        for _ in range(_ADAPTATIONS):
            nodes = lay(fixed, centre, cov)
            centre, spread = nodes.moments()
            cut_short = lattice.defects(nodes.weights)[0] > 1e-3
            cov = jnp.where(cut_short, 16 * cov, spread + (lattice.spacing / 4) ** 2 * cov)
        return lay(self, centre, cov)

    def _metropolis(
        self, start_key: PRNGKeyArray, key: PRNGKeyArray, n: int
    ) -> Float[Array, "d n"]:
        """Independent chains that start on the nodes and propose from a wide Gaussian."""
        nodes = self._adapted(None)
        root = 2**0.5 * nodes.root

        def log_ratio(white: Array) -> Array:
            scaled = matmul(invert_lower(root), white - nodes.centre[:, None])
            return self._log_weights(white) + short_sum(scaled.T**2) / 2

        def step(white: Array, key: PRNGKeyArray) -> tuple[Array, None]:
            first, second = jax.random.split(key)
            offer = nodes.centre[:, None] + matmul(root, normal(first, white.shape, white.dtype))
            gain = log_ratio(offer) - log_ratio(white)
            taken = jnp.log(uniform(second, (n,), white.dtype)) < gain
            return jnp.where(taken[None, :], offer, white), None

        start = Particles(nodes.white.T, jnp.log(nodes.weights)).draw(start_key, n).points.T
        return lax.scan(step, start, jax.random.split(key, _METROPOLIS_STEPS))[0]


def _signs(potential: LogCosh) -> Float[Array, "k terms"]:
    choices = itertools.product([1, -1], repeat=len(potential.slope))
    return jnp.asarray(np.array(list(choices)), potential.slope.dtype)
