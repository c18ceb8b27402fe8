"""Covariances that keep their structure. An invalid one has NaN in its root."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ..numerics import linalg
from ..numerics.loops import all_in_batch
from ..numerics.random import normal
from ..numerics.trees import all_finite, as_float


class Whitener(NamedTuple):
    """W with W Σ Wᵀ = I, as a matrix or its diagonal, and log det W. NaN if Σ is singular."""

    matrix: Float[Array, "..."]
    log_det: Float[Array, ""]

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, " d"]:
        return apply(self.matrix, x)


def apply(matrix: Float[Array, "..."], x: Float[Array, " k"]) -> Float[Array, " d"]:
    """Multiply by a matrix, where a scalar or a vector stands for a diagonal one."""
    return linalg.matvec(matrix, x) if matrix.ndim == 2 else matrix * x


def densify(matrix: Float[Array, "..."], size: int) -> Float[Array, "d k"]:
    if matrix.ndim == 2:
        return matrix
    return jnp.where(jnp.eye(size, dtype=bool), jnp.broadcast_to(matrix, (size, size)), 0)


class AbstractCovariance(eqx.Module):
    @property
    @abc.abstractmethod
    def variances(self) -> Float[Array, "..."]: ...

    @abc.abstractmethod
    def dense(self) -> Float[Array, "*batch d d"]: ...

    @abc.abstractmethod
    def root(self) -> Float[Array, "..."]:
        """L with L Lᵀ = Σ; a vector stands for a diagonal matrix."""

    @abc.abstractmethod
    def scaled(self, factor: Float[Array, ""]) -> "AbstractCovariance": ...

    @property
    def size(self) -> int | None:
        """The dimension, or None for one variance shared by any number of components."""
        return self.variances.shape[-1] if self.variances.ndim else None

    def sized(self, size: int, name: str) -> "AbstractCovariance":
        if self.size is None:
            return Diagonal(jnp.broadcast_to(self.variances, (size,)))
        if self.variances.shape != (size,):
            raise ValueError(
                f"`{name}` must be one variance, {size} variances or a {size}×{size} matrix, "
                f"but covers shape {self.variances.shape}."
            )
        return self

    def factorised(self) -> "AbstractCovariance":
        """The same covariance with its factors computed, for use in a loop."""
        return self

    def is_valid(self) -> Bool[Array, ""]:
        return all_finite(self.root())

    def restrict(self, observed: Bool[Array, " d"]) -> "AbstractCovariance":
        """Replace the unobserved components by independent ones of unit variance."""
        return Dense(_restrict(self.dense(), observed))

    def whitener(self, observed: Bool[Array, " d"]) -> Whitener:
        """The whitener of `restrict(observed)`."""
        return _whitener(linalg.cholesky(_restrict(self.dense(), observed)))

    def noise(self, key: PRNGKeyArray, n: int) -> Float[Array, "n d"]:
        """`n` centred Gaussian draws, from one call to the generator."""
        root = self.root()
        return jax.vmap(apply, (None, 0))(root, normal(key, (n, root.shape[-1]), root.dtype))


class Diagonal(AbstractCovariance):
    entries: Float[Array, "..."]

    @property
    def variances(self) -> Float[Array, "..."]:
        return self.entries

    def dense(self) -> Float[Array, "*batch d d"]:
        return jnp.vectorize(jnp.diag, signature="(d)->(d,d)")(jnp.atleast_1d(self.variances))

    def root(self) -> Float[Array, "..."]:
        return linalg.safe_sqrt(self.variances)

    def scaled(self, factor: Float[Array, ""]) -> AbstractCovariance:
        return Diagonal(factor * self.variances)

    def restrict(self, observed: Bool[Array, " d"]) -> AbstractCovariance:
        return Diagonal(jnp.where(observed, self.variances, 1))

    def whitener(self, observed: Bool[Array, " d"]) -> Whitener:
        variances = self.restrict(observed).variances
        return Whitener(lax.rsqrt(variances), -jnp.log(variances).sum() / 2)


class Dense(AbstractCovariance):
    """A full matrix, with its factors once they are known."""

    matrix: Float[Array, "*batch d d"]
    known_root: Float[Array, "*batch d k"] | None = None
    known_whitener: Whitener | None = None

    @property
    def variances(self) -> Float[Array, "*batch d"]:
        return linalg.diagonal(self.matrix)

    def dense(self) -> Float[Array, "*batch d d"]:
        return self.matrix

    def root(self) -> Float[Array, "d k"]:
        return linalg.psd_root(self.matrix) if self.known_root is None else self.known_root

    def factorised(self) -> AbstractCovariance:
        lower = linalg.cholesky(self.matrix)
        return Dense(self.matrix, linalg.psd_root(self.matrix, lower), _whitener(lower))

    def scaled(self, factor: Float[Array, ""]) -> AbstractCovariance:
        if self.known_root is None or self.known_whitener is None:
            return Dense(factor * self.matrix)
        scale = jnp.sqrt(factor)
        matrix, log_det = self.known_whitener
        whitener = Whitener(matrix / scale, log_det - len(matrix) * jnp.log(scale))
        return Dense(factor * self.matrix, scale * self.known_root, whitener)

    def restrict(self, observed: Bool[Array, " d"]) -> AbstractCovariance:
        root = None if self.known_root is None else _restrict_root(self.known_root, observed)
        return Dense(_restrict(self.matrix, observed), root)

    def whitener(self, observed: Bool[Array, " d"]) -> Whitener:
        def refactorise() -> Whitener:
            return AbstractCovariance.whitener(self, observed)

        if self.known_whitener is None:
            return refactorise()
        return lax.cond(all_in_batch(observed.all()), lambda: self.known_whitener, refactorise)


class Factored(AbstractCovariance):
    """L Lᵀ, for a factor with any number of columns."""

    factor: Float[Array, "*batch d k"]

    @property
    def variances(self) -> Float[Array, "*batch d"]:
        return jnp.sum(self.factor**2, axis=-1)

    def dense(self) -> Float[Array, "*batch d d"]:
        return jnp.matmul(self.factor, self.factor.mT, precision="highest")

    def root(self) -> Float[Array, "d k"]:
        return self.factor

    def scaled(self, factor: Float[Array, ""]) -> AbstractCovariance:
        return Factored(jnp.sqrt(factor) * self.factor)

    def restrict(self, observed: Bool[Array, " d"]) -> AbstractCovariance:
        return Factored(_restrict_root(self.factor, observed))


class Diffuse(AbstractCovariance):
    """The limit of `finite` + κ flat flatᵀ as κ grows without bound."""

    finite: AbstractCovariance
    flat: Float[Array, "*batch d k"]

    @property
    def variances(self) -> Float[Array, "*batch d"]:
        return jnp.where(jnp.any(self.flat != 0, axis=-1), jnp.inf, self.finite.variances)

    def dense(self) -> Float[Array, "*batch d d"]:
        growth = Factored(self.flat).dense()
        return jnp.where(growth == 0, self.finite.dense(), jnp.copysign(jnp.inf, growth))

    def root(self) -> Float[Array, "..."]:
        return self.finite.root() * jnp.where(jnp.any(self.flat != 0), jnp.nan, 1)

    def is_valid(self) -> Bool[Array, ""]:
        return self.finite.is_valid()

    def scaled(self, factor: Float[Array, ""]) -> AbstractCovariance:
        return Diffuse(self.finite.scaled(factor), self.flat)


def as_covariance(value: Any, name: str) -> AbstractCovariance:
    """Read a matrix, a vector of variances or one variance."""
    if isinstance(value, AbstractCovariance):
        return value
    array = as_float(value, name)
    if array.ndim < 2:
        return Diagonal(array)
    if array.ndim > 2 or array.shape[0] != array.shape[1]:
        raise ValueError(
            f"`{name}` must be one variance, a vector of variances or a square matrix; got shape "
            f"{array.shape}. One that varies in time is a function of (t, u)."
        )
    return Diagonal(array[0]) if len(array) == 1 else Dense(array)


def _restrict(matrix: Float[Array, "d d"], observed: Bool[Array, " d"]) -> Float[Array, "d d"]:
    return jnp.where(observed[:, None] & observed[None, :], matrix, linalg.identity_like(matrix))


def _restrict_root(root: Float[Array, "d k"], observed: Bool[Array, " d"]) -> Float[Array, "d j"]:
    filler = densify((~observed).astype(root.dtype), len(root))
    return jnp.hstack([jnp.where(observed[:, None], root, 0), filler])


def _whitener(lower: Float[Array, "d d"]) -> Whitener:
    # Work on a stand-in for a NaN factor, so that an unused whitener leaves gradients finite.
    failed = jnp.isnan(lower[0, 0])
    safe = jnp.where(failed, linalg.identity_like(lower), lower)
    mark = jnp.where(failed, lower[0, 0], 0)
    return Whitener(linalg.invert_lower(safe) + mark, mark - jnp.log(linalg.diagonal(safe)).sum())
