"""Dense linear algebra for filters.

On CPU a loop over tiny matrices is bound by the dispatch of `dot` and LAPACK calls. Written as
elementwise operations, which XLA fuses, a four-state Kalman step is about four times faster.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .lapack import invert_triangle, solve
from .loops import all_in_batch
from .products import LONGEST_SUM, precisely

_UNROLLED_ELIMINATION = 4
_UNROLLED_PRODUCT = 6
_UNROLLED_FACTOR = 8
_UNROLLED_SUM = 16
_SERIAL_SOLVE = 31
# Files and float32 arithmetic leave about this much relative asymmetry in a covariance.
_ASYMMETRY = 1e-4


def epsilon(x: Array) -> float:
    return float(jnp.finfo(x.dtype).eps)


def matmul(a: Float[Array, "i k"], b: Float[Array, "k j"]) -> Float[Array, "i j"]:
    if not 0 < a.shape[1] <= _UNROLLED_PRODUCT:
        if 1 in (len(a), b.shape[1]) or len(b) > LONGEST_SUM:
            return precisely(jnp.matmul, a, b, (1, 0))
        return jnp.matmul(a, b, precision="highest")
    terms = (a[:, k : k + 1] * b[k : k + 1, :] for k in range(a.shape[1]))
    return functools.reduce(operator.add, terms)


def cross(a: Float[Array, "k i"], b: Float[Array, "k j"]) -> Float[Array, "i j"]:
    """Aᵀ B. The barrier keeps the transpose out of the product, whose kernel is then faster."""
    return matmul(lax.optimization_barrier(a.T), b)


def inner(a: Float[Array, "i n"], b: Float[Array, "j n"]) -> Float[Array, "i j"]:
    """A Bᵀ. With few rows on one side, a product for each is up to five times faster on CPU.

    For A Aᵀ, as in `cross`, the kernel is faster if it is given the transpose ready.
    """
    if len(a) > len(b):
        return inner(b, a).T
    if not 0 < len(a) <= _UNROLLED_ELIMINATION:
        return matmul(a, lax.optimization_barrier(b.T) if a is b else b.T)
    return jnp.stack([precisely(jnp.matmul, b, row) for row in a])


def weighted_sum(
    weights: Float[Array, "*batch n"], values: Float[Array, "*batch n d"]
) -> Float[Array, "*batch d"]:
    if values.shape[-1] > _UNROLLED_SUM:
        return precisely(
            functools.partial(jnp.einsum, "...n,...nd->...d"), weights, values, (-1, -2)
        )
    columns = _by_component(values)
    return precisely(functools.partial(jnp.einsum, "...dn,...n->...d"), columns, weights)


def subtract_row(
    values: Float[Array, "*batch n d"], row: Float[Array, "*batch d"]
) -> Float[Array, "*batch n d"]:
    if values.shape[-1] > _UNROLLED_SUM:
        return values - row[..., None, :]
    return (_by_component(values) - row[..., None]).mT


def _by_component(values: Float[Array, "*batch n d"]) -> Float[Array, "*batch d n"]:
    # With few components, passes over many points are up to ten times faster this way round.
    return lax.optimization_barrier(values.mT)


def short_sum(x: Float[Array, "*batch k"]) -> Float[Array, "*batch"]:
    """The sum over the last axis. Under `vmap`, XLA's reduction of a short one is very slow."""
    if not 0 < x.shape[-1] <= _UNROLLED_SUM:
        return x.sum(axis=-1)
    terms = (lax.index_in_dim(x, k, x.ndim - 1, keepdims=False) for k in range(x.shape[-1]))
    return functools.reduce(operator.add, terms)


def leading_sum(x: Float[Array, "k ..."]) -> Float[Array, "..."]:
    """The sum over the first axis, unrolled so that it fuses if that is short."""
    if not 0 < len(x) <= _UNROLLED_SUM:
        return x.sum(axis=0)
    return functools.reduce(operator.add, x)


def map_and_sum(fn: Callable[[Array], Array], rows: Float[Array, "k ..."]) -> Array:
    """The sum of `fn` over the rows. A few are unrolled, for the reason of `short_sum`."""
    if not 0 < len(rows) <= _UNROLLED_ELIMINATION:
        return jax.vmap(fn)(rows).sum(axis=0)
    return functools.reduce(operator.add, map(fn, rows))


def matvec(a: Float[Array, "i k"], x: Float[Array, " k"]) -> Float[Array, " i"]:
    return matmul(a, x[:, None])[:, 0]


def row_means(values: Float[Array, "k n"]) -> Float[Array, " k"]:
    count = values.shape[1]
    if len(values) == 1:
        return values[0].mean()[None]
    return matvec(values, jnp.full(count, 1 / count, values.dtype))


def sandwich(a: Float[Array, "i k"], middle: Float[Array, "k k"]) -> Float[Array, "i i"]:
    """A M Aᵀ."""
    return matmul(matmul(a, middle), a.T)


def symmetrise(a: Float[Array, "n n"]) -> Float[Array, "n n"]:
    return (a + a.T) / 2


def identity_like(a: Float[Array, "n k"]) -> Float[Array, "n n"]:
    return jnp.eye(a.shape[0], dtype=a.dtype)


def diagonal(a: Float[Array, "*batch n n"]) -> Float[Array, "*batch n"]:
    """A strided slice, which fuses where `jnp.diagonal` may gather."""
    size = a.shape[-1]
    return lax.slice_in_dim(a.reshape(*a.shape[:-2], -1), 0, size * size, size + 1, axis=-1)


def safe_sqrt(variance: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """A square root whose derivative at zero is zero, so that singular noise stays usable."""
    zero = variance == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, variance)))


def row_norms(a: Float[Array, "n k"]) -> Float[Array, " n"]:
    return jnp.sqrt(short_sum(lax.stop_gradient(a) ** 2))


def row_sum_norm(a: Float[Array, "n k"]) -> Float[Array, ""]:
    return short_sum(jnp.abs(lax.stop_gradient(a))).max()


def spectral_bound(a: Float[Array, "n n"]) -> Float[Array, ""]:
    """An upper bound on the spectral norm, within a factor n^⅛, at far less cost than an SVD."""
    size = jnp.abs(lax.stop_gradient(a)).max()
    unit = a / jnp.where(size == 0, 1, size)
    gram = matmul(unit.T, unit)
    return size * jnp.sqrt(jnp.sqrt(row_sum_norm(matmul(gram, gram))))


def triangularise(root: Float[Array, "n k"]) -> tuple[Float[Array, "n n"], Float[Array, "k n"]]:
    """Lower-triangular L and a basis B with root = L Bᵀ and L Lᵀ = root rootᵀ, at any rank.

    Not for differentiation.
    """
    size, width = root.shape
    if size > _UNROLLED_FACTOR:
        basis, upper = jnp.linalg.qr(jnp.pad(root, ((0, 0), (0, max(size - width, 0)))).T)
        flipped = diagonal(upper)[None, :] < 0
        return jnp.where(flipped, -upper.T, upper.T), jnp.where(flipped, -basis, basis)[:width]
    # Modified Gram-Schmidt gives as accurate a triangle as Householder reflections do.
    columns, basis = [], []
    for index in range(size):
        products = precisely(jnp.matmul, root, root[0])
        squared_norm = jnp.where(products[0] == 0, 1, products[0])
        scale = lax.rsqrt(squared_norm)
        columns.append(jnp.pad(scale * products, (index, 0)))
        basis.append(scale * root[0])
        root = root[1:] - (products[1:] / squared_norm)[:, None] * root[:1]
    # Its basis is less orthogonal, and needs the same projections in the same order.
    rows = jnp.stack(basis)
    overlaps = identity_like(rows) + jnp.tril(matmul(rows, rows.T), -1)
    return jnp.stack(columns, axis=1), matmul(invert_lower(overlaps), rows).T


def small_cholesky(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The Cholesky factor of a matrix that is known to be definite, unrolled if it is tiny."""
    if len(matrix) > _UNROLLED_PRODUCT:
        return jnp.linalg.cholesky(matrix)
    columns = []
    for index in range(len(matrix)):
        column = matrix[:, 0] * lax.rsqrt(matrix[0, 0])
        columns.append(jnp.pad(column, (index, 0)))
        matrix = matrix[1:, 1:] - column[1:, None] * column[None, 1:]
    return jnp.stack(columns, axis=1)


def invert_lower(lower: Float[Array, "n n"]) -> Float[Array, "n n"]:
    size, identity = len(lower), identity_like(lower)
    if _SERIAL_SOLVE < size <= 8 * _SERIAL_SOLVE:
        # BLAS would start threads of its own here, and they stall against XLA's for a millisecond.
        half = (size + 1) // 2
        even = jnp.eye(2 * half, dtype=lower.dtype).at[:size, :size].set(lower)
        first, second = jax.vmap(invert_lower)(jnp.stack([even[:half, :half], even[half:, half:]]))
        corner = -matmul(second, matmul(even[half:, :half], first))
        return jnp.block([[first, jnp.zeros_like(corner)], [corner, second]])[:size, :size]
    if size > _UNROLLED_PRODUCT:
        return invert_triangle(lower)
    rows: list[Array] = []
    for i in range(size):
        rows.append((identity[i] - sum(lower[i, j] * rows[j] for j in range(i))) / lower[i, i])
    return jnp.stack(rows)


def inverse_root(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Lower-triangular L with L Lᵀ = matrix⁻¹, for a matrix that is known to be definite."""
    return invert_lower(jnp.flip(small_cholesky(jnp.flip(matrix))).T)


def invert_gram(lower: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """(L Lᵀ)⁻¹."""
    inverse = invert_lower(lower)
    return matmul(inverse.T, inverse)


def cholesky(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The Cholesky factor, or NaN unless `matrix` is symmetric and clearly positive definite.

    A NaN factor that goes unused leaves gradients finite.
    """
    definite = _is_definite(lax.stop_gradient(matrix))
    weight = definite.astype(matrix.dtype)
    lower = jnp.linalg.cholesky(weight * matrix + (1 - weight) * identity_like(matrix))
    return lower + jnp.where(definite, 0, jnp.full((), jnp.nan, matrix.dtype))


def eliminate(
    matrix: Float[Array, "n n"], right: Float[Array, "n k"]
) -> tuple[Float[Array, "n k"], Float[Array, ""]]:
    """matrix⁻¹ right, and log det matrix, which is NaN if the determinant is negative."""
    size = len(matrix)
    if _UNROLLED_ELIMINATION < size <= _SERIAL_SOLVE:
        return solve(matrix, right)
    indices = jnp.arange(size, dtype=jnp.int32)

    def clear_column(rows: Array, index: Any) -> tuple[Array, Array]:
        column, own = rows[:, index], indices == index
        # Adding the row of the largest pivot, unlike swapping it in, keeps the determinant.
        sizes = jnp.where(indices > index, jnp.abs(column), 0)
        best = (sizes == sizes.max()) & (sizes > 2 * jnp.abs(column[index]))
        signs = jnp.where(column * column[index] < 0, -1, 1).astype(rows.dtype)
        row = rows[index] + matmul(jnp.where(best, signs, 0)[None, :], rows)[0]
        unit = row / row[index]
        rest = rows - column[:, None] * unit[None, :]
        return jnp.where(own[:, None], unit[None, :], rest), row[index]

    rows, pivots = _each_column(clear_column, jnp.hstack([matrix, right]))
    sign = functools.reduce(operator.mul, jnp.sign(pivots))
    return rows[:, size:], short_sum(jnp.log(jnp.abs(pivots))) + jnp.log(sign)


def solve_definite(
    matrix: Float[Array, "n n"], right: Float[Array, "n ..."]
) -> Float[Array, "n ..."]:
    inverse = invert_lower(small_cholesky(matrix))
    return matmul(inverse.T, matmul(inverse, right.reshape(len(right), -1))).reshape(right.shape)


def clipped_root(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """A Cholesky factor that forgives what an integrator leaves indefinite in a singular matrix."""
    if len(matrix) <= _UNROLLED_ELIMINATION:
        return _clip_by_columns(matrix)
    definite = has_clear_pivots(jnp.linalg.cholesky(lax.stop_gradient(matrix)), matrix)
    return lax.cond(all_in_batch(definite), jnp.linalg.cholesky, _clip_by_columns, matrix)


def _clip_by_columns(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    floors = 4 * epsilon(matrix) * diagonal(matrix)

    def take_column(rest: Array, index: Any) -> tuple[Array, Array]:
        usable = ~(rest[index, index] <= jnp.maximum(floors[index], 0))
        column = rest[index] * lax.rsqrt(jnp.where(usable, rest[index, index], 1))
        limit = lax.stop_gradient(1.001 * jnp.sqrt(jnp.maximum(diagonal(rest), 0)))
        column = jnp.where(jnp.abs(column) > limit, jnp.sign(column) * limit, column)
        column = jnp.where(usable & (jnp.arange(len(rest), dtype=jnp.int32) >= index), column, 0)
        return rest - column[:, None] * column[None, :], column

    return _each_column(take_column, symmetrise(matrix))[1].T


def whitening(root: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The inverse of a `clipped_root`, with a unit in place of each zero pivot."""
    return invert_lower(root + jnp.diag((diagonal(root) == 0).astype(root.dtype)))


def _each_column(step: Callable[..., tuple[Array, Array]], rows: Array) -> tuple[Array, Array]:
    if len(rows) > _UNROLLED_ELIMINATION:
        return lax.scan(step, rows, jnp.arange(len(rows), dtype=jnp.int32))
    outputs = []
    for index in range(len(rows)):
        rows, output = step(rows, index)
        outputs.append(output)
    return rows, jnp.stack(outputs)


def has_clear_pivots(lower: Float[Array, "n n"], matrix: Float[Array, "n n"]) -> Bool[Array, ""]:
    """Whether every pivot of a Cholesky factor stands above the rounding of its own row."""
    return jnp.all(diagonal(lower) ** 2 > 4 * epsilon(matrix) * diagonal(matrix))


def psd_root(
    matrix: Float[Array, "n n"], lower: Float[Array, "n n"] | None = None
) -> Float[Array, "n n"]:
    """L with L Lᵀ = matrix at any rank, or NaN unless the matrix is positive semidefinite.

    `lower` is `cholesky(matrix)`, if that is at hand.
    """
    if len(matrix) == 1:
        return safe_sqrt(matrix)
    factor = cholesky(matrix) if lower is None else lower
    definite = ~jnp.isnan(factor[0, 0])
    return lax.cond(
        all_in_batch(definite),
        lambda: factor,
        lambda: jnp.where(definite, factor, jax.checkpoint(_pivoted_root)(matrix)),
    )


def is_semidefinite(matrix: Float[Array, "n n"]) -> Bool[Array, ""]:
    return jnp.isfinite(psd_root(lax.stop_gradient(matrix))).all()


def _is_symmetric(matrix: Float[Array, "n n"]) -> Bool[Array, ""]:
    scale = jnp.sqrt(diagonal(matrix))
    return jnp.all(jnp.abs(matrix - matrix.T) <= _ASYMMETRY * scale[:, None] * scale[None, :])


def _is_definite(matrix: Float[Array, "n n"]) -> Bool[Array, ""]:
    return _is_symmetric(matrix) & has_clear_pivots(jnp.linalg.cholesky(matrix), matrix)


def _pivoted_root(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Pivoted Cholesky of the correlation matrix, so that units do not decide the rank."""
    size, eps = len(matrix), epsilon(matrix)
    scale = lax.stop_gradient(jnp.sqrt(diagonal(matrix)))
    divisor = jnp.where(scale == 0, 1, scale)

    def eliminate(rest: Array, _: None) -> tuple[Array, Array]:
        left = diagonal(rest)
        # The first large pivot, not the largest: rounding must not reorder equal ones.
        index = jnp.argmax(left >= 0.3 * left.max())
        usable = left[index] > 4 * size * eps
        column = jnp.where(usable, rest[index] / jnp.sqrt(jnp.where(usable, left[index], 1)), 0)
        return rest - column[:, None] * column[None, :], column

    correlation = symmetrise(matrix) / divisor[:, None] / divisor[None, :]
    rest, columns = lax.scan(eliminate, correlation, length=size)
    valid = (
        _is_symmetric(matrix)
        & jnp.all(jnp.abs(rest) <= max(1e-6, 32 * size * eps))
        & ~jnp.any((scale == 0)[:, None] & (matrix != 0))
    )
    return divisor[:, None] * columns.T + jnp.where(valid, 0, jnp.nan) * matrix
