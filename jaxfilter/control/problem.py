"""A control problem with a quadratic cost."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ..distributions.covariance import as_covariance, densify
from ..models.coefficients import check_matrix, evaluate
from ..models.external import External
from ..numerics.linalg import cholesky, is_semidefinite, matmul, matvec, short_sum
from ..numerics.trees import all_finite, as_count, as_float, as_function, as_length
from .simulators import Linear, Sampler, Stepper


class Problem(eqx.Module):
    """Minimise ∫ ½(xᵀQx + uᵀRu) dt + ½ x_Tᵀ P_T x_T, where ẋ = dynamics(x, t, u).

    Args:
        dynamics: A simulator `dynamics(x, t, u)` of ẋ, affine in u.
        Q: The cost of the state: a `(d, d)` matrix or its diagonal.
        R: The cost of the input: an `(m, m)` matrix or its diagonal, positive definite.
        terminal: P_T; by default the identity.
        horizon: T; by default infinite, and the dynamics are then read at t = 0.
        equilibrium: The pair `(x, u)` that the cost is measured from; by default zeros.
        diffusion: σ, which adds σ dW to the dynamics: a `(d, k)` matrix, a diagonal or a number.
        risk: θ in the objective θ⁻¹ log E exp(θ·cost). Positive is averse, and 0 is the mean cost.
    """

    dynamics: Callable[..., Any] | Stepper | Sampler
    Q: Float[Array, "d d"]
    R: Float[Array, "m m"]
    terminal: Float[Array, "d d"]
    equilibrium: tuple[Float[Array, " d"], Float[Array, " m"]]
    diffusion: Float[Array, "d k"] | None
    risk: Float[Array, ""] | None
    horizon: float | int | None = eqx.field(static=True)

    def __init__(
        self,
        dynamics: Callable[..., Any] | Stepper | Sampler,
        Q: Any,
        R: Any,
        *,
        terminal: Any = None,
        horizon: Any = None,
        equilibrium: Any = None,
        diffusion: Any = None,
        risk: Any = 0,
    ) -> None:
        wrapped = isinstance(dynamics, Stepper | Sampler)
        self.dynamics = dynamics if wrapped else as_function(dynamics, "dynamics", "x, t, u")
        self.Q, self.R = _square(Q, "Q"), _square(R, "R")
        self.terminal = _square(1.0 if terminal is None else terminal, "terminal", len(self.Q))
        read_span = as_count if isinstance(dynamics, Stepper) else as_length
        self.horizon = None if horizon is None else read_span(horizon, "horizon")
        if equilibrium is not None and len(equilibrium) != 2:
            raise ValueError("`equilibrium` must be the pair (x, u): a state, and its input.")
        x, u = (0.0, 0.0) if equilibrium is None else equilibrium
        self.equilibrium = _vector(x, "state", len(self.Q)), _vector(u, "input", len(self.R))
        self.diffusion = None if diffusion is None else _diffusion(diffusion, len(self.Q))
        neutral = isinstance(risk, int | float) and risk == 0
        self.risk = None if neutral else as_float(risk, "risk", scalar=True)

    def __check_init__(self) -> None:
        if self.is_discrete and (self.diffusion is not None or self.risk is not None):
            raise ValueError(
                "`diffusion` and `risk` need continuous time. Additive noise leaves the gain for "
                "the mean cost unchanged, so a discrete problem can leave it out."
            )
        if self.risk is not None and not self.is_noisy:
            raise ValueError("`risk` needs noise: give `diffusion`, or use Problem.stochastic.")

    @classmethod
    def linear(
        cls, A: Any, B: Any, Q: Any, R: Any, *, discrete: bool = False, **options: Any
    ) -> "Problem":
        """The problem with ẋ = A x + B u, or x⁺ = A x + B u if `discrete`.

        A number for Q or R multiplies the identity.
        """
        a, b = jnp.atleast_2d(as_float(A, "A")), as_float(B, "B")
        b = b.reshape(-1, 1) if b.ndim < 2 else b
        if a.ndim != 2 or b.ndim != 2:
            raise ValueError(f"`A` and `B` must be matrices; got shapes {a.shape} and {b.shape}.")
        check_matrix(a, "`A`", len(a), len(a))
        check_matrix(b, "`B`", len(a), None)
        make = cls.discrete if discrete else cls
        return make(Linear(a, b), _square(Q, "Q", len(a)), _square(R, "R", b.shape[1]), **options)

    @classmethod
    def stochastic(
        cls, sample: Callable[..., Any], Q: Any, R: Any, *, dt: float = 1.0, **options: Any
    ) -> "Problem":
        """The problem with dx = f dt + σ dW, from a noisy simulator.

        `sample(key, x, t, u)` returns f(x, t, u) + σ ξ / √dt, with ξ standard normal: the mean of
        ẋ over a time `dt`. Without `diffusion`, σ is estimated from calls at the equilibrium.
        """
        sample = as_function(sample, "sample", "key, x, t, u")
        return cls(Sampler(sample, jnp.asarray(0.0), as_length(dt, "dt")), Q, R, **options)

    @classmethod
    def discrete(
        cls,
        step: Callable[..., Any],
        Q: Any,
        R: Any,
        *,
        inverse: Callable[..., Any] | None = None,
        **options: Any,
    ) -> "Problem":
        """The problem with x⁺ = step(x, t, u), whose cost is a sum and whose times are integers.

        `inverse(x⁺, t, u)`, if there is one, returns the x that `step` takes to x⁺.
        """
        back = None if inverse is None else as_function(inverse, "inverse", "x, t, u")
        return cls(Stepper(as_function(step, "step", "x, t, u"), back), Q, R, **options)

    @property
    def is_discrete(self) -> bool:
        return isinstance(self.dynamics, Stepper)

    @property
    def is_sampled(self) -> bool:
        """Whether the noise comes from inside the simulator."""
        return isinstance(self.dynamics, Sampler)

    @property
    def is_noisy(self) -> bool:
        return self.is_sampled or self.diffusion is not None

    @property
    def is_linear(self) -> bool:
        """Whether the dynamics are known to be linear. A black box may be so too."""
        return isinstance(self._simulator, Linear)

    @property
    def is_external(self) -> bool:
        return isinstance(self._simulator, External)

    @property
    def _simulator(self) -> Callable[..., Any]:
        if isinstance(self.dynamics, Stepper):
            return self.dynamics.step
        return self.dynamics.sample if isinstance(self.dynamics, Sampler) else self.dynamics

    @property
    def intensity(self) -> Float[Array, "d d"]:
        """Σ = σσᵀ."""
        sigma = self.diffusion
        return jnp.zeros_like(self.Q) if sigma is None else matmul(sigma, sigma.T)

    @property
    def aversion(self) -> Float[Array, "d d"]:
        """θΣ, which risk takes off B R⁻¹ Bᵀ in the Riccati equation."""
        return jnp.zeros_like(self.Q) if self.risk is None else self.risk * self.intensity

    def field(
        self, x: Float[Array, " d"], t: Any, u: Float[Array, " m"], key: PRNGKeyArray | None = None
    ) -> Float[Array, " d"]:
        """One call to the simulator, with states and inputs measured from the equilibrium.

        Calls without a key share one, which cancels a noisy simulator's noise.
        """
        if not isinstance(self.dynamics, Sampler):
            return self._call(self._simulator, x, t, u)
        if key is None:
            return self.field(x, t, u, jax.random.key(0)) - self.dynamics.offset
        return self._call(self._simulator, x, t, u, key)

    def step_back(self, x: Float[Array, " d"], t: Any, u: Float[Array, " m"]) -> Float[Array, " d"]:
        assert isinstance(self.dynamics, Stepper) and self.dynamics.inverse is not None
        return self._call(self.dynamics.inverse, x, t, u)

    def _call(self, fn: Callable[..., Any], x: Array, t: Any, u: Array, *key: Any) -> Array:
        centre, rest = self.equilibrium
        t = jnp.asarray(t).astype(jnp.int32 if self.is_discrete else x.dtype)
        name = "The problem's simulator, to match `Q`,"
        if isinstance(fn, Linear):
            # Apart, the two terms lose nothing to rounding, and many points share the second.
            return fn(x, t, u) + (fn(centre, t, rest) - (centre if self.is_discrete else 0))
        value = evaluate(fn, name, x.shape, x.dtype, *key, centre + x, t, rest + u)
        return value - centre if self.is_discrete else value

    def running_cost(self, x: Float[Array, " d"], u: Float[Array, " m"]) -> Float[Array, ""]:
        return (short_sum(x * matvec(self.Q, x)) + short_sum(u * matvec(self.R, u))) / 2

    def has_valid_cost(self) -> Bool[Array, ""]:
        semidefinite = is_semidefinite(self.Q) & is_semidefinite(self.terminal)
        return semidefinite & all_finite(cholesky(self.R))


def require_problem(problem: Any) -> None:
    if not isinstance(problem, Problem):
        raise TypeError(f"`problem` must be a jf.control.Problem; got {type(problem).__name__}.")


def _diffusion(value: Any, size: int) -> Float[Array, "d k"]:
    array = as_float(value, "diffusion")
    if array.ndim > 2:
        raise ValueError(f"`diffusion` must be a matrix or its diagonal; got {array.shape}.")
    check_matrix(array, "`diffusion`", size, None if array.ndim == 2 else size)
    return densify(array, size)


def _square(value: Any, name: str, size: int | None = None) -> Float[Array, "n n"]:
    array = as_float(value, name)
    if array.ndim > 2 or (array.ndim == 2 and array.shape[0] != array.shape[1]):
        raise ValueError(f"`{name}` must be a square matrix or its diagonal; got {array.shape}.")
    size = size or as_covariance(array, name).size or 1
    check_matrix(array, f"`{name}`", size, size)
    return densify(array, size)


def _vector(value: Any, part: str, size: int) -> Float[Array, " n"]:
    array = as_float(value, "equilibrium")
    spreads = array.ndim == 0 and (size == 1 or (isinstance(value, int | float) and value == 0))
    if array.shape != (size,) and not spreads:
        raise ValueError(
            f"`equilibrium` is the pair (x, u): its {part} must be ({size},); got {array.shape}."
        )
    return jnp.broadcast_to(array, (size,))
