"""Failures carried as data, so that they survive `jit` and stay within one batch member."""

import enum
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from .trees import known_integer


class Status(enum.IntEnum):
    """What went wrong first. Results hold the integer: `Status(int(code)).message` explains it."""

    OK = 0
    NOT_FINITE = 1
    INVALID_COVARIANCE = 2
    INVALID_PROBABILITIES = 3
    SINGULAR_OBSERVATION = 4
    ZERO_WEIGHTS = 5
    INFINITE_OBSERVATION = 6
    INVALID_TIME = 7
    EMPTY_INTERVAL = 8
    TOO_MANY_STEPS = 9
    LOW_PRECISION = 10
    INVALID_SETTING = 11
    INVALID_COST = 12
    NOT_STABILISED = 13
    NOT_CONVERGED = 14
    NOT_EQUILIBRIUM = 15
    UNSTABLE_START = 16
    NOT_OPTIMAL = 17
    RISK_TOO_HIGH = 18
    NOT_ADDITIVE = 19
    COARSE_STATE = 20
    NOT_SMOOTH = 21
    STEP_TOO_LONG = 22
    NOT_IN_FAMILY = 23
    AT_BOUNDARY = 24
    UNRESOLVED = 25
    SKEWED_GRID = 26
    NOT_NORMALISABLE = 27
    POPULATION_OVERFLOW = 28
    EXTINCT = 29
    TOO_STIFF = 30
    DEGENERATE = 31
    BLURRED = 32
    NO_MINIMUM = 33
    FROZEN = 34
    SINGULAR_NOISE = 35
    NOT_STATIONARY = 36
    UNEVEN_GRID = 37
    TAKES_NO_DATA = 38
    GAP_TOO_LONG = 39
    TOO_FEW_STEPS = 40
    INVALID_HORIZON = 41
    POINT_MASS = 42
    NOT_DOMINATED = 43
    UNDERFLOW = 44
    PAST_HORIZON = 45
    NO_INVARIANT_LAW = 46
    TREE_TOO_SHALLOW = 47
    INVALID_SOLENOID = 48
    PRIOR_OFF_NODES = 49
    RARE_PATHS = 50

    @property
    def message(self) -> str:
        return _MESSAGES[self]


_MESSAGES = {
    Status.OK: "success",
    Status.NOT_FINITE: (
        "the computation produced NaN or infinity. Look for a NaN in the parameters or inputs, "
        "a Likelihood that does not handle a partly missing row, a function used outside its "
        "domain, unstable dynamics or too long a step"
    ),
    Status.INVALID_COVARIANCE: "a covariance is not finite, symmetric and positive semidefinite",
    Status.INVALID_PROBABILITIES: (
        "probabilities must be non-negative and sum to 1 (each row of a transition matrix), and "
        "each row of a rate matrix must be non-negative off the diagonal and sum to 0"
    ),
    Status.SINGULAR_OBSERVATION: (
        "the observation has no density, since some combination of its components has zero "
        "variance at this precision. Add observation noise, drop redundant components, or "
        "replace a huge prior variance with Gaussian.diffuse"
    ),
    Status.ZERO_WEIGHTS: (
        "every particle has zero likelihood. Check the observation, or use more particles"
    ),
    Status.INFINITE_OBSERVATION: "an observation is infinite. Mark missing values with NaN",
    Status.INVALID_TIME: "times must be finite and must not decrease, from t0 or the state onward",
    Status.EMPTY_INTERVAL: (
        "an increment covers an empty interval. With Increments, ts holds the end of each "
        "interval and must rise strictly from t0"
    ),
    Status.TOO_MANY_STEPS: "a gap between times needs more than max_steps steps. Raise max_steps",
    Status.LOW_PRECISION: (
        "float32 rounds the data by an amount comparable to its noise, or the times by one "
        "comparable to their gaps. Subtract an offset first, or use float64 after "
        'jax.config.update("jax_enable_x64", True)'
    ),
    Status.INVALID_SETTING: (
        "a setting of the method is out of range: threshold must lie within [0, 1], and "
        "inflation, temperature, pace, tol, radius, spread, scale, bandwidth, window, a step "
        "h and a learning rate must be positive, a filter's regularisation must lie within (0, 4], "
        "and each of `bounds` must rise from low to high"
    ),
    Status.INVALID_COST: (
        "Q and terminal must be symmetric positive semidefinite, and R positive definite. "
        "Over a finite horizon a dual EnKF also needs a definite terminal: add a small multiple "
        "of the identity"
    ),
    Status.NOT_STABILISED: (
        "no stabilising gain was found. The system may not be stabilisable, Q may miss a mode (add "
        "a small multiple of the identity), or its time scales may lie too far apart for float32. "
        "With a dual EnKF, also try more members, a shorter dt or a lower temperature"
    ),
    Status.NOT_CONVERGED: (
        "the gain had not settled. With fixed steps, raise `duration` and `average_after` to "
        "several time constants of the closed loop. Adaptive ones need more `max_steps` the "
        "stiffer the system is, and may need float64; IdentifyThenSolve() does not mind stiffness"
    ),
    Status.NOT_EQUILIBRIUM: (
        "the dynamics do not vanish at the equilibrium. Give `equilibrium=(x, u)`, a state and "
        "an input that holds it"
    ),
    Status.UNSTABLE_START: (
        "the starting policy's cost is infinite. If it does not stabilise the system, pass the "
        "solution of ResidualDualEnKF() as `start`. If it does, its rollouts overflow: shorten the "
        "gradient's `dt`, or lower `spread`"
    ),
    Status.NOT_OPTIMAL: (
        "the policy gradient ended far from the optimum, or above its start. Change the learning "
        "rate, take more iterations or samples, lengthen the rollouts, or accept it with tol=None"
    ),
    Status.RISK_TOO_HIGH: (
        "no gain was found that keeps the risk-sensitive cost finite. Lower `risk`"
    ),
    Status.NOT_ADDITIVE: (
        "the simulator's noise changes with the state, the input or the time, or does not come "
        "from its key alone. The methods need ẋ = f(x, t, u) + noise"
    ),
    Status.NOT_SMOOTH: (
        "the simulator has no steady slope at the equilibrium: differences of every size disagree. "
        "Look for a jump there, such as dry friction, or for rounding or a loose solver tolerance"
    ),
    Status.STEP_TOO_LONG: (
        "the steps are too long for the fastest closed-loop mode, or for the changes in the "
        "dynamics. Shorten `dt`, raise `steps`, or use ResidualDualEnKF(), which adapts"
    ),
    Status.COARSE_STATE: (
        "the members lie too close to the equilibrium for this precision to tell them apart. "
        'Raise `temperature`, or use float64 after jax.config.update("jax_enable_x64", True)'
    ),
    Status.NOT_IN_FAMILY: (
        "the model has no exact filter with the prior's potential φ. The drift less Q∇φ must be "
        "affine, the prior's `t` must be the starting time, and for Benes ∂φ/∂t + Lφ - ½Γφ must be "
        "quadratic. FittedBenes drops the last condition; GridFilter and ProjectionFilter drop all"
    ),
    Status.AT_BOUNDARY: "probability has reached the edge of the grid. Widen `bounds`",
    Status.UNRESOLVED: (
        "the density has finer detail or longer tails than the nodes or basis functions can hold. "
        "Look for an outlier. Raise `n`, or fit them to the posterior: `bounds` for a grid, "
        "`centre` and `scale` for SpectralFilter. In place of a cloud, try ProximalGrid. If the "
        "prior is a TiltedGaussian, check that it is integrable"
    ),
    Status.BLURRED: (
        "drift outruns noise across a cell, and the grid's own diffusion has widened the density. "
        "Raise `n` or narrow `bounds`. With little noise, use ProjectionFilter or BranchingFilter"
    ),
    Status.SKEWED_GRID: (
        "the noise is too strongly correlated for this grid. Make each spacing proportional to "
        "that component's noise through `n` and `bounds`; if that fails in three dimensions, write "
        "the model in coordinates whose noises are independent"
    ),
    Status.NOT_NORMALISABLE: (
        "the projected density no longer decays: its leading coefficient is not negative. Use "
        "another degree, or GridFilter"
    ),
    Status.POPULATION_OVERFLOW: "branching made more particles than slots. Raise `capacity`",
    Status.EXTINCT: "branching left no particle alive. Use more particles",
    Status.TOO_STIFF: (
        "the belief changes too much within one row for this method to follow. Look for an "
        "outlier, a very long gap or a very sharp sensor. A robust or Moran filter needs a "
        "shorter `dt` or `window`, and pathwise=False shorter gaps"
    ),
    Status.NO_MINIMUM: (
        "a proximal step found no minimum. Shorten the step, or update under KL(). A loss or a "
        "potential must be smooth: give a kink to `Penalised`, or use KL() on a grid or a cloud, "
        "which takes any loss"
    ),
    Status.FROZEN: (
        "the nodes lie further apart than the noise of one step reaches, so the density would stop "
        "moving. Raise `n`, narrow `bounds` or lengthen the step: a grid needs a spacing of up to "
        "√(Qh), and a cloud 12 σ / √(Qh) nodes in one dimension and 24 σ² / Qh in two"
    ),
    Status.SINGULAR_NOISE: (
        "an entropic step needs noise in every direction. Use ProximalGaussian or BranchingFilter"
    ),
    Status.NOT_STATIONARY: (
        "the dynamics have no stationary density: the matrix must be stable, and the noise must "
        "reach every direction. ProximalGaussian needs neither without `stationary`"
    ),
    Status.UNEVEN_GRID: (
        "this step needs evenly spaced nodes, which on an angle fill the whole turn"
    ),
    Status.TAKES_NO_DATA: "Liouville takes no observations. Use jf.propagate, or ParticleFilter",
    Status.GAP_TOO_LONG: (
        "one gap needs more steps than this method takes. Divide it with rows of NaN. GridFilter "
        "takes fewer on a coarser grid, and Kalman crosses any gap of a linear model at once"
    ),
    Status.TOO_FEW_STEPS: (
        "the steps are too long for the fastest jump rate or for the sensor. Raise `steps`, or "
        "leave it out; if that needs over 2¹⁶ of them, shorten the horizon"
    ),
    Status.INVALID_HORIZON: "the horizon must be positive and finite",
    Status.POINT_MASS: (
        "the prior sits on one state, so there is no variance to decay and no Poincaré constant"
    ),
    Status.NOT_DOMINATED: (
        "the true prior has mass where the model's prior has none, so their χ² is infinite"
    ),
    Status.UNDERFLOW: (
        "the filter forgets so much that what is left is below this precision. Shorten the "
        'horizon, or use float64 after jax.config.update("jax_enable_x64", True)'
    ),
    Status.PAST_HORIZON: (
        "the posterior has finer detail than the nodes hold: two resolutions differ by more than "
        "`tol`. Raise `n`. A lattice lasts for a number of rows that grows only as log n, while "
        "FourierFilter and ChebyshevFilter have no such horizon"
    ),
    Status.NO_INVARIANT_LAW: (
        "no invariant law was found. A LinearSDE must be stable, and an SDE must return from far "
        "out and have noise everywhere. A narrow law far from zero also needs float64. For a "
        "law that you know, pass `law`"
    ),
    Status.TREE_TOO_SHALLOW: (
        "each step of the tree must be shorter than 1 / max h², and than 0.25 / (fastest rate). "
        "Raise `depth`, shorten `tau`, or subtract a constant from h"
    ),
    Status.INVALID_SOLENOID: (
        "a solenoid needs 0 < contraction < radius, and radius + contraction < 1"
    ),
    Status.PRIOR_OFF_NODES: (
        "the prior's density does not add up to 1 on the nodes. Raise `n` if it is narrow. Its "
        "`log_prob` must be normalised over angles in [-π, π], and for a solenoid over "
        "|Re z|, |Im z| ≤ 1"
    ),
    Status.RARE_PATHS: (
        "over this horizon the averages belong to paths too rare for nested sampling to find. "
        "Shorten it, or use `backward_map` and `poincare_constant`, which seek such paths out"
    ),
    Status.DEGENERATE: (
        "this method needs a belief whose covariance is positive definite. Give every component "
        "of the prior some variance, and a transport ensemble more members than components"
    ),
}


class FilterError(ValueError):
    """A numerical failure or an invalid value, with its `status` and, if it has one, its `row`."""

    def __init__(self, status: Status, row: int | None = None, detail: str = "") -> None:
        super().__init__(status, row, detail)
        self.status = status
        self.row = row
        self.detail = detail

    def __str__(self) -> str:
        place = "" if self.row is None else f" at row {self.row}"
        return f"{self.status.name}{place}: {self.status.message}. {self.detail}".rstrip()


def flag(failed: Any, status: Status) -> Int[Array, "..."]:
    """The code of `status` where `failed`, and of success elsewhere."""
    return jnp.where(failed, jnp.int32(status), jnp.int32(Status.OK))


def first_failure(*codes: Any) -> Int[Array, "..."]:
    """The first of `codes` that is a failure."""
    result = jnp.int32(Status.OK)
    for code in reversed(codes):
        code = jnp.asarray(code, jnp.int32)
        result = jnp.where(code != 0, code, result)
    return result


def poison(tree: Any, failed: Any) -> Any:
    """Turn float leaves, and their gradients, to NaN where `failed` marks their leading axes."""

    def poison_leaf(leaf: Any) -> Any:
        if not eqx.is_inexact_array(leaf):
            return leaf
        # A product, unlike a selection, passes the NaN back to the gradient.
        factor = jnp.where(failed, jnp.nan, jnp.ones((), leaf.dtype))
        return leaf * factor.reshape(factor.shape + (1,) * (leaf.ndim - factor.ndim))

    return jax.tree.map(poison_leaf, tree)


def raise_if_failed(
    status: Array, row: Array | None = None, detail: Callable[[Status], str] = lambda _: ""
) -> None:
    """Raise `FilterError` for a failure, unless the status is still being traced."""
    if code := known_integer(status):
        raise FilterError(Status(code), None if row is None else int(row), detail(Status(code)))


def outcome[Outcome](
    kind: Callable[..., Outcome], figures: Any, status: Array, **rest: Any
) -> Outcome:
    """`kind(*figures, status=status)`, where a failure turns the figures to NaN."""
    return kind(*poison(tuple(figures), status != 0), status=status, **rest)
