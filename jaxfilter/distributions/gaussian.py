"""The Gaussian law."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..numerics.linalg import matmul, short_sum
from ..numerics.products import weighted_total
from ..numerics.quadrature import gauss_hermite
from ..numerics.status import Status, flag
from ..numerics.trees import as_count, as_float
from .base import AbstractDistribution, Draw
from .covariance import AbstractCovariance, Diffuse, Factored, as_covariance, densify


def log_density(
    whitened: Float[Array, " m"], log_det: Float[Array, ""], size: Any
) -> Float[Array, ""]:
    """The Gaussian log density over `size` components, from W(y - mean) and log det W."""
    return log_det - (short_sum(whitened**2) + size * math.log(2 * math.pi)) / 2


class Gaussian(AbstractDistribution):
    """A Gaussian law over vectors.

    Args:
        mean: A vector. A number stands for every component of `cov`.
        cov: A matrix, a vector of variances or one variance. It may be singular.
    """

    mean: Float[Array, "*batch d"]
    covariance: AbstractCovariance

    def __init__(self, mean: Any, cov: Any) -> None:
        mean, covariance = as_float(mean, "mean"), as_covariance(cov, "cov")
        if mean.ndim > 1 or mean.size == 0:
            raise ValueError(f"`mean` must be a number or a vector; got shape {mean.shape}.")
        self.mean = mean if mean.ndim else jnp.broadcast_to(mean, (covariance.size or 1,))
        self.covariance = covariance.sized(len(self.mean), "cov")

    @classmethod
    def from_factor(cls, mean: Any, factor: Any) -> "Gaussian":
        """The law with covariance `factor @ factor.T`, for a `(d, k)` factor."""
        factor = as_float(factor, "factor")
        if factor.ndim != 2:
            raise ValueError(f"`factor` must be a (d, k) matrix; got shape {factor.shape}.")
        return cls(mean, Factored(factor))

    @classmethod
    def diffuse(
        cls, size: int = 1, *, components: Any = None, mean: Any = 0.0, cov: Any = 0.0
    ) -> "Gaussian":
        """A prior of infinite variance, which `Kalman` handles exactly.

        Args:
            size: The dimension of the state.
            components: The indices that are diffuse; all, by default.
            mean: The mean, which matters for the other components.
            cov: The covariance of the whole state, less the infinite part.
        """
        size = as_count(size, "size")
        indices = np.arange(size) if components is None else np.unique(components)
        if not np.isin(indices, np.arange(size)).all():
            raise ValueError(f"`components` must be indices below {size}; got {components}.")
        finite = cls(mean, as_covariance(cov, "cov").sized(size, "cov"))
        flat = jnp.where(np.arange(size)[:, None] == indices[None, :], 1.0, 0.0)
        return cls(finite.mean, Diffuse(finite.covariance, flat))

    @property
    def size(self) -> int:
        return self.mean.shape[-1]

    @property
    def var(self) -> Float[Array, "*batch d"]:
        return self.covariance.variances

    @property
    def cov(self) -> Float[Array, "*batch d d"]:
        return self.covariance.dense()

    def log_prob(self, x: Any) -> Float[Array, ""]:
        """The log density at `x`; NaN if the covariance is singular."""
        residual = as_float(x, "x").reshape(self.mean.shape) - self.mean
        whitener = self.covariance.whitener(jnp.ones(residual.shape, bool))
        return log_density(whitener(residual), whitener.log_det, len(residual))

    def expect(self, f: Callable[[Array], Any], order: int | None = None) -> Any:
        """The expectation of `f(x)` by quadrature.

        Gauss-Hermite quadrature with `order` nodes per axis is exact for polynomials of degree
        below 2·order. By default, `order` is the largest up to 32 that needs at most 10⁵ nodes.
        Beyond ten dimensions the default is a rule on 2d² + 1 nodes, exact to degree five.
        """

        def expect_one(law: Gaussian) -> Any:
            root = densify(law.covariance.root(), len(law.mean))
            size = root.shape[1]
            usual = min(32, int(1e5 ** (1 / size) + 1e-9)) if size <= 10 else None
            rule = gauss_hermite(size, usual if order is None else order)
            nodes, weights = (jnp.asarray(part, root.dtype) for part in rule)
            values = jax.vmap(f)(law.mean[None, :] + matmul(nodes, root.T))
            return jax.tree.map(lambda v: weighted_total(weights, v), values)

        return self._over_stack(expect_one, self.mean.ndim - 1)

    def draw(self, key: PRNGKeyArray, n: int) -> Draw:
        return Draw(self.mean[None, :] + self.covariance.noise(key, n))

    def status(self) -> Int[Array, ""]:
        return flag(~self.covariance.is_valid(), Status.INVALID_COVARIANCE)
