"""Ways to minimise a diffusion's Rayleigh quotient μ(Γf) / var(f)."""

import abc
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ..distributions import AbstractDistribution, Cubature, Gaussian, GridDensity, Particles
from ..distributions.covariance import densify
from ..distributions.weighted import AbstractWeighted
from ..filters.base import Key
from ..models import Row
from ..models.continuous import AbstractDiffusion
from ..numerics.angles import embed
from ..numerics.bases import polynomials
from ..numerics.linalg import epsilon, matmul, matvec
from ..numerics.products import dot
from ..numerics.quadrature import gauss_hermite, positive_rule
from ..numerics.random import require_key, split
from ..numerics.trees import as_count, as_function
from .estimates import Estimate
from .networks import Network, train
from .quotients import (
    extreme_eigenvalue,
    ratio,
    slope_at_extremal,
    variance,
)

_DEGREES = {1: 15, 2: 9, 3: 6, 4: 4, 5: 3, 6: 3}
_GAUSS_NODES = {1: 96, 2: 48, 3: 24, 4: 12}
_MOST_ENTRIES, _DRAWS, _BATCH, _GROUPS = 2**27, 2**15, 512, 32


class Trial(eqx.Module):
    """A function of one state: `(raw(x) - mean) / deviation`."""

    raw: Callable[[Array], Array]
    mean: Float[Array, ""]
    deviation: Float[Array, ""]

    def __call__(self, x: Any) -> Float[Array, ""]:
        return (
            self.raw(jnp.atleast_1d(jnp.asarray(x, self.mean.dtype))) - self.mean
        ) / self.deviation


class Dirichlet(NamedTuple):
    """The energy μ(Γf) of a diffusion."""

    dynamics: AbstractDiffusion
    row: Row

    def responses(self, f: Callable[[Array], Array], x: Float[Array, " d"]) -> Array:
        """The slope of `f` along each noise, in a last axis. Their squares add up to Γf."""
        noise = densify(self.dynamics.diffusion_at(x, self.row.t_prev, self.row), len(x))
        return jax.vmap(lambda column: jax.jvp(f, (x,), (column,))[1], 1, -1)(noise)

    def judge(self, raw: Callable[[Array], Array], law: AbstractWeighted) -> tuple[Estimate, Trial]:
        """The quotient of a fixed function, whose derivative is that of the least quotient."""
        raw, weights = lax.stop_gradient(raw), law.weights
        values = jax.vmap(raw)(law.nodes)
        mean = dot(weights, values)
        energies = weights * jax.vmap(lambda x: jnp.sum(self.responses(raw, x) ** 2))(law.nodes)
        spreads = weights * (values - mean) ** 2
        # Runs of neighbours stay together, since a path's states depend on each other.
        groups = min(_GROUPS, len(weights))
        sums = (jnp.pad(x, (0, -len(x) % groups)).reshape(groups, -1) for x in (energies, spreads))
        value, error = Estimate.of(*(x.sum(1) for x in sums))
        value = lax.stop_gradient(value) + slope_at_extremal(value)
        trial = lax.stop_gradient(Trial(raw, mean, jnp.sqrt(spreads.sum())))
        return Estimate(value, error if isinstance(law, Particles) else 0 * error), trial


class AbstractRayleigh(eqx.Module):
    @abc.abstractmethod
    def solve(self, form: Dirichlet, law: AbstractDistribution, key: Key) -> tuple[Estimate, Trial]:
        """The least quotient that the method finds, and its function."""


class _Features(eqx.Module):
    """The state on a unit scale, with a cosine and a sine for each angle."""

    centre: Float[Array, " e"]
    scale: Float[Array, " e"]
    angles: tuple[int, ...] = eqx.field(static=True)

    @classmethod
    def under(cls, law: AbstractWeighted, angles: tuple[int, ...]) -> "_Features":
        values = embed(law.nodes.T, angles)
        centre = matvec(values, law.weights)
        scale = jnp.sqrt(matvec((values - centre[:, None]) ** 2, law.weights))
        return cls(centre, jnp.where(scale > 0, scale, 1), angles)

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, " e"]:
        return (embed(x, self.angles) - self.centre) / self.scale


def _fit_and_judge(law: Any, linear: bool = False) -> tuple[AbstractWeighted, AbstractWeighted]:
    """Nodes to fit on, and to judge on. They differ unless they are a rule of integration."""
    if isinstance(law, Gaussian):
        size, dtype = law.size, law.mean.dtype
        root = densify(law.covariance.root(), size)
        if linear or root.shape[1] in _GAUSS_NODES:
            width = root.shape[1]
            rule = (
                positive_rule(width, None) if linear else gauss_hermite(width, _GAUSS_NODES[width])
            )
            nodes, weights = (jnp.asarray(part, dtype) for part in rule)
            law = Cubature(law.mean[None] + matmul(nodes, root.T), weights)
        else:
            law = Particles(law.draw(jax.random.key(0), _DRAWS).points)
    if not isinstance(law, Particles):
        return law, law
    if len(law.points) < 4 * _GROUPS:
        raise ValueError(
            f"A sample needs {4 * _GROUPS} points or more; got {len(law.points)}. Give a rule of "
            "integration as jf.Cubature(points, masses)."
        )
    logs = jnp.zeros_like(law.weights) if law.log_weights is None else law.log_weights
    return Particles(law.points[::2], logs[::2]), Particles(law.points[1::2], logs[1::2])


class Galerkin(AbstractRayleigh):
    """The best combination of a basis, which is differentiated by autodiff.

    Args:
        degree: Of the polynomials, in the components and in the cosine and sine of each angle. By
            default it falls from 15 for one of those to 2 for seven, and 1 beyond 20.
        basis: In their place, a function from one state to a vector.
    """

    degree: int | None = eqx.field(static=True)
    basis: Callable[..., Any] | None

    def __init__(self, degree: int | None = None, basis: Callable[..., Any] | None = None) -> None:
        if degree is not None and basis is not None:
            raise TypeError("Give Galerkin a `degree` or a `basis`, not both.")
        self.degree = None if degree is None else as_count(degree, "degree")
        self.basis = None if basis is None else as_function(basis, "basis", "x")

    def solve(self, form: Dirichlet, law: AbstractDistribution, key: Key) -> tuple[Estimate, Trial]:
        size = law.size + len(form.dynamics.angles)
        degree = self.degree or _DEGREES.get(size, 2 if size <= 20 else 1)
        fit, judged = _fit_and_judge(law, degree == 1 and self.basis is None and size == law.size)
        fixed, fit, basis = lax.stop_gradient((form, fit, self.basis))
        if basis is None:
            if math.comb(size + degree, size) * fit.nodes.size > _MOST_ENTRIES:
                raise ValueError(f"Degree {degree} has too many polynomials for these nodes.")
            basis = _Polynomials(_Features.under(fit, form.dynamics.angles), degree)

        def vector(x: Array) -> Array:
            return jnp.asarray(basis(x), x.dtype).ravel()

        roots, values = jnp.sqrt(fit.weights)[:, None], jax.vmap(vector)(fit.nodes)
        sizes = jnp.linalg.norm(roots * values, axis=0, keepdims=True)
        centred = ratio(roots * (values - matmul(fit.weights[None], values)), sizes)
        # Unlike the triangle alone, its singular values show which functions repeat others.
        _, singular, directions = jnp.linalg.svd(jnp.linalg.qr(centred, "r"), full_matrices=False)
        usable = singular > epsilon(singular) ** 0.75
        whitener = ratio(directions, jnp.where(usable, singular, 0)[:, None] * sizes)
        slopes = roots[..., None] * jax.vmap(lambda x: fixed.responses(vector, x))(fit.nodes)
        slopes = matmul(whitener, jnp.moveaxis(slopes, 1, 0).reshape(values.shape[1], -1))
        energy = matmul(slopes, slopes.T)
        energy += jnp.diag(jnp.where(usable, 0, 2 * jnp.trace(energy) + jnp.all(energy == 0)))
        best = extreme_eigenvalue(energy, 0)[1]
        return form.judge(_Combination(basis, matvec(whitener.T, best)), judged)


class _Polynomials(eqx.Module):
    features: _Features
    degree: int = eqx.field(static=True)

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, " b"]:
        return self.features(x) if self.degree == 1 else polynomials(self.features(x), self.degree)


class _Combination(eqx.Module):
    basis: Callable[..., Any]
    coefficients: Float[Array, " b"]

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        return jnp.sum(self.coefficients * jnp.asarray(self.basis(x), x.dtype).ravel())


class NeuralRayleigh(AbstractRayleigh):
    """A network of two tanh layers, trained on fresh draws from the law. It needs a key.

    Args:
        width: The size of each layer.
        iterations: The number of batches.
        optimizer: By default Adam, with a learning rate that falls from 0.02 to zero.
    """

    width: int = eqx.field(static=True)
    iterations: int = eqx.field(static=True)
    optimizer: optax.GradientTransformation | None = eqx.field(static=True)

    def __init__(self, width: int = 16, iterations: int = 2000, optimizer: Any = None) -> None:
        self.width, self.iterations = as_count(width, "width"), as_count(iterations, "iterations")
        self.optimizer = optimizer

    def solve(self, form: Dirichlet, law: AbstractDistribution, key: Key) -> tuple[Estimate, Trial]:
        start_key, key = split(require_key(key, self))
        fit, judged = _fit_and_judge(law)
        if isinstance(law, Gaussian):
            source = law
        elif isinstance(fit, GridDensity):
            source = fit
        else:
            # A network hides a step between fixed nodes, and others must be there to find it.
            source, judged = _fit_and_judge(Particles(law.nodes).with_weights(law.weights))  # pyright: ignore[reportAttributeAccessIssue]
        fixed, source, fit = lax.stop_gradient((form, source, fit))
        features = _Features.under(fit, form.dynamics.angles)

        def loss(network: Network, key: PRNGKeyArray) -> Array:
            points, weights = _batch(source, key)
            f = _Composed(network, features)
            energies = jax.vmap(lambda x: jnp.sum(fixed.responses(f, x) ** 2))(points)
            return jnp.log(dot(weights, energies) / variance(weights, jax.vmap(f)(points)))

        network = Network.start(len(features.centre), start_key, features.centre.dtype, self.width)
        network = train(loss, network, key, self.optimizer, self.iterations)[0]
        return form.judge(_Composed(network, features), judged)


def _batch(law: AbstractDistribution, key: PRNGKeyArray) -> tuple[Array, Array]:
    """Weighted points. A grid's are drawn from the root of its density, to cover its barriers."""
    if isinstance(law, GridDensity):
        points = eqx.tree_at(lambda g: g.density, law, jnp.sqrt(law.density)).represent(
            key, _BATCH
        )[0]
        return points, jax.nn.softmax(jax.vmap(law.log_prob)(points) / 2)
    points = law.draw(key, _BATCH).points
    return points, jnp.full(_BATCH, 1 / _BATCH, points.dtype)


class _Composed(eqx.Module):
    network: Network
    features: _Features

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        return self.network(self.features(x)[:, None])[0]
