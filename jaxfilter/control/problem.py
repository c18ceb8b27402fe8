"""A control problem with a quadratic cost."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..distributions.covariance import as_covariance, densify
from ..models.coefficients import check_matrix, evaluate
from ..numerics.linalg import cholesky, epsilon, psd_root
from ..numerics.trees import all_finite, as_float, as_function, as_length


class Problem(eqx.Module):
    """Minimise ∫ ½(xᵀQx + uᵀRu) dt + ½ x_Tᵀ P_T x_T, where ẋ = dynamics(x, t, u).

    Args:
        dynamics: A simulator `dynamics(x, t, u)` of ẋ, affine in u.
        Q: The cost of the state: a `(d, d)` matrix or its diagonal.
        R: The cost of the input: an `(m, m)` matrix or its diagonal, positive definite.
        terminal: P_T; by default the identity.
        horizon: T; by default infinite, and the dynamics are then read at t = 0.
        equilibrium: The pair `(x, u)` that the cost is measured from; by default zeros.
    """

    dynamics: Callable[..., Any]
    Q: Float[Array, "d d"]
    R: Float[Array, "m m"]
    terminal: Float[Array, "d d"]
    equilibrium: tuple[Float[Array, " d"], Float[Array, " m"]]
    horizon: float | None = eqx.field(static=True)

    def __init__(
        self,
        dynamics: Callable[..., Any],
        Q: Any,
        R: Any,
        *,
        terminal: Any = None,
        horizon: float | None = None,
        equilibrium: tuple[Any, Any] | None = None,
    ) -> None:
        self.dynamics = as_function(dynamics, "dynamics", "x, t, u")
        self.Q, self.R = _square(Q, "Q"), _square(R, "R")
        self.terminal = _square(1.0 if terminal is None else terminal, "terminal", len(self.Q))
        self.horizon = None if horizon is None else as_length(horizon, "horizon")
        x, u = (0.0, 0.0) if equilibrium is None else equilibrium
        self.equilibrium = _vector(x, "state", len(self.Q)), _vector(u, "input", len(self.R))

    @classmethod
    def linear(cls, A: Any, B: Any, Q: Any, R: Any, **options: Any) -> "Problem":
        """The problem with ẋ = A x + B u. A number for Q or R multiplies the identity."""
        a, b = jnp.atleast_2d(as_float(A, "A")), as_float(B, "B")
        b = b.reshape(-1, 1) if b.ndim < 2 else b
        if a.ndim != 2 or b.ndim != 2:
            raise ValueError(f"`A` and `B` must be matrices; got shapes {a.shape} and {b.shape}.")
        check_matrix(a, "`A`", len(a), len(a))
        check_matrix(b, "`B`", len(a), None)
        return cls(_Linear(a, b), _square(Q, "Q", len(a)), _square(R, "R", b.shape[1]), **options)

    def field(self, x: Float[Array, " d"], t: Any, u: Float[Array, " m"]) -> Float[Array, " d"]:
        """One call to the simulator, with `x` and `u` measured from the equilibrium."""
        centre, rest = self.equilibrium
        name = "The problem's `dynamics`, to match `Q`,"
        return evaluate(self.dynamics, name, x.shape, x.dtype, centre + x, t, rest + u)

    def has_valid_cost(self) -> Bool[Array, ""]:
        return all_finite((psd_root(self.Q), cholesky(self.R), psd_root(self.terminal)))

    def drifts(
        self, slope: Float[Array, " d"], a: Float[Array, "d d"], b: Float[Array, "d m"]
    ) -> Bool[Array, ""]:
        """Whether `slope`, at the equilibrium, exceeds the effect of rounding or short decimals."""
        x, u = (1e-3 * jnp.abs(part) + epsilon(part) ** 0.5 for part in self.equilibrium)
        return jnp.any(jnp.abs(slope) > jnp.abs(a) @ x + jnp.abs(b) @ u)

    def steering(self, input_matrix: Float[Array, "d m"]) -> Float[Array, "m d"]:
        """R⁻¹Bᵀ. The optimal gain is minus this times the value matrix."""
        return jnp.linalg.solve(self.R, input_matrix.T)


class _Linear(eqx.Module):
    A: Float[Array, "d d"]
    B: Float[Array, "d m"]

    def __call__(self, x: Array, t: Any, u: Array) -> Array:
        return self.A @ x + self.B @ u


def _square(value: Any, name: str, size: int | None = None) -> Float[Array, "n n"]:
    array = as_float(value, name)
    if array.ndim > 2 or (array.ndim == 2 and array.shape[0] != array.shape[1]):
        raise ValueError(f"`{name}` must be a square matrix or its diagonal; got {array.shape}.")
    size = size or as_covariance(array, name).size or 1
    check_matrix(array, f"`{name}`", size, size)
    return densify(array, size)


def _vector(value: Any, part: str, size: int) -> Float[Array, " n"]:
    array = as_float(value, "equilibrium")
    if array.shape not in ((), (size,)):
        raise ValueError(f"The {part} of `equilibrium` must be ({size},); got {array.shape}.")
    return jnp.broadcast_to(array, (size,))
