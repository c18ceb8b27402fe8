"""The functionals that a proximal step descends. A plain function is one too, on vectors."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ...distributions import Gaussian, GridDensity
from ...distributions.weighted import AbstractWeighted
from ...numerics.linalg import clipped_root, diagonal, matmul, matvec, short_sum
from ...numerics.products import dot
from ...numerics.quadrature import positive_rule
from ...numerics.transport import safe_log
from ...numerics.trees import as_count, as_float, as_function, describe


class Penalised(eqx.Module):
    """φ + g on vectors, where φ is smooth and g is convex, but need not be smooth.

    Args:
        smooth: φ(x), or None.
        prox: `prox(x, h)`, the y that minimises ½ |y - x|² + h g(y), such as `L1(weight)`.
    """

    smooth: Callable[..., Any] | None
    prox: Callable[..., Any]

    def __init__(self, smooth: Callable[..., Any] | None, prox: Callable[..., Any]) -> None:
        self.smooth = None if smooth is None else as_function(smooth, "smooth", "x")
        self.prox = as_function(prox, "prox", "x, h")


class L1(eqx.Module):
    """The `prox` of g = Σ weight |xᵢ|."""

    weight: Float[Array, "..."]

    def __init__(self, weight: Any = 1.0) -> None:
        self.weight = as_float(weight, "weight")

    def __call__(self, x: Float[Array, "*shape"], h: Any) -> Float[Array, "*shape"]:
        return jnp.sign(x) * jnp.maximum(jnp.abs(x) - h * self.weight, 0)


class Projection(eqx.Module):
    """The `prox` of a constraint, given `project(x)`: the nearest point of a convex set."""

    project: Callable[..., Any]

    def __init__(self, project: Callable[..., Any]) -> None:
        self.project = as_function(project, "project", "x")

    def __call__(self, x: Float[Array, "*shape"], h: Any) -> Float[Array, "*shape"]:
        return self.project(x)


class Dirichlet(eqx.Module):
    """½ ∫ |∇ρ|² on a grid; or, given a `rate_matrix`, the Dirichlet form of that chain."""

    rate_matrix: Float[Array, "k k"] | None

    def __init__(self, rate_matrix: Any = None) -> None:
        self.rate_matrix = None if rate_matrix is None else as_float(rate_matrix, "rate_matrix")


class ExpectedLoss(eqx.Module):
    """E[ℓ], which `functional(law)` evaluates.

    Args:
        loss: ℓ(x) for one state; or for a law on nodes, its values there.
        order: The Gauss-Hermite nodes per axis under a Gaussian. By default 5, or 3 in five to
            seven dimensions; beyond those, a rule on 2d nodes.
    """

    loss: Callable[..., Any] | Float[Array, "..."]
    order: int | None = eqx.field(static=True)

    def __init__(self, loss: Any, order: int | None = None) -> None:
        self.loss = as_function(loss, "loss", "x") if callable(loss) else as_float(loss, "loss")
        self.order = None if order is None else as_count(order, "order", minimum=2)

    def __call__(self, law: Any) -> Float[Array, ""]:
        if isinstance(law, Gaussian):
            return self.under(law.mean, clipped_root(law.cov))
        if not isinstance(law, AbstractWeighted):
            raise TypeError(f"`law` must be a Gaussian or a law on nodes; got {describe(law)}.")
        return dot(law.weights, jnp.where(law.weights > 0, self.on_nodes(law), 0))

    def at(self, x: Array) -> Float[Array, ""]:
        if not callable(self.loss):
            raise TypeError("Values at nodes do not serve this law: give a function of one state.")
        return as_scalar(self.loss(x))

    def on_nodes(self, law: AbstractWeighted) -> Float[Array, " n"]:
        weights = law.weights
        if callable(self.loss):
            return jax.vmap(self.at)(law.nodes).astype(weights.dtype)
        if self.loss.size != len(weights):
            raise ValueError(f"The law has {len(weights)} nodes, but {self.loss.size} values came.")
        return self.loss.ravel()

    def under(self, mean: Array, root: Array, fn: Callable[[Array], Array] | None = None) -> Array:
        """The expectation of ℓ, or of `fn`, under N(mean, root rootᵀ)."""
        white, weights = (
            jnp.asarray(a.T, mean.dtype) for a in positive_rule(len(mean), self.order)
        )
        values = jax.vmap(fn or self.at, 1, -1)(mean[:, None] + matmul(root, white))
        return matvec(values.reshape(-1, len(weights)), weights).reshape(values.shape[:-1])


class FreeEnergy(eqx.Module):
    """E[U + θ log ρ], whose Wasserstein flow is that of dX = -∇U dt + √(2θ) dW.

    `functional(law)` evaluates it for a `Gaussian` or a `GridDensity`.

    Args:
        potential: U(x) for one state; or for a grid, its values there.
        temperature: θ.
        order: As in `ExpectedLoss`.
    """

    energy: ExpectedLoss
    temperature: Float[Array, ""]

    def __init__(self, potential: Any, temperature: Any = 1.0, order: int | None = None) -> None:
        self.energy = ExpectedLoss(potential, order)
        self.temperature = as_float(temperature, "temperature", scalar=True)

    def __call__(self, law: Any) -> Float[Array, ""]:
        if isinstance(law, Gaussian):
            logs = jnp.log(diagonal(clipped_root(law.cov)) ** 2 * (2 * jnp.pi * jnp.e))
            return self.energy(law) - self.temperature * short_sum(logs) / 2
        if not isinstance(law, GridDensity):
            raise TypeError(f"Entropy needs a Gaussian or a GridDensity; got {describe(law)}.")
        logs = safe_log(law.weights / law.volumes.ravel())
        return self.energy(law) + self.temperature * dot(law.weights, logs)


class Quadratic(eqx.Module):
    """gᵀe + ½ eᵀH e, with e = x - centre. On Gaussians, steps down it have closed forms."""

    centre: Float[Array, " d"]
    gradient: Float[Array, " d"]
    hessian: Float[Array, "d d"]

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        return short_sum((x - self.centre) * (self.gradient + self.slope_at(x))) / 2

    def slope_at(self, x: Float[Array, " d"]) -> Float[Array, " d"]:
        return self.gradient + matvec(self.hessian, x - self.centre)


def as_scalar(value: Any) -> Float[Array, ""]:
    value = jnp.asarray(value)
    if value.size != 1:
        raise ValueError(f"A loss or a potential must return one number; got shape {value.shape}.")
    return value.reshape(())
