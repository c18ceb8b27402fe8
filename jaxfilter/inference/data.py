"""Turning a call's arguments into rows, and finding the rows that are invalid."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..models import Increments, LinearDynamics, LinearObservation, Model, Row
from ..models.observations import AbstractGaussianObservation
from ..numerics.linalg import epsilon, matmul
from ..numerics.status import Status, first_failure, flag
from ..numerics.trees import cast, float_type, is_float, is_traced, take
from .times import Instant, Timeline, read_times


class Data(NamedTuple):
    """`coarse` says that the cast to the working precision lost what varies in `ys`."""

    ys: Any
    inputs: Any
    timeline: Timeline
    coarse: Any


def read_data(
    model: Model, ys: Any, ts: Any, t0: Any, inputs: Any, resumed: Instant | None = None
) -> tuple[Model, Data]:
    """Check the arguments on the host. The model comes back ready for their gaps."""
    if not isinstance(model, Model):
        raise TypeError(f"`model` must be a jf.Model; got {type(model).__name__}.")
    simulated = isinstance(ys, Unobserved)
    ys = np.empty((ys.length, 0), np.float32) if simulated else _read_observations(ys)
    inputs = _read_inputs(inputs, len(ys))
    # Methods take their precision from the model, so one without parameters gets the default.
    has_parameters = any(map(is_float, jax.tree.leaves(model)))
    dtype = float_type(model, inputs, () if simulated else ys) if has_parameters else float_type()
    timeline, longest = read_times(len(ys), ts, t0, resumed, model.observation.accrues, dtype)
    rounded = ys if ys.dtype == dtype else ys.astype(dtype)
    knows_noise = isinstance(model.observation, AbstractGaussianObservation)
    coarse = not knows_noise and rounded is not ys and _loses_variation(ys, rounded)
    return model.for_gaps(longest), Data(rounded, inputs, timeline, np.asarray(coarse))


class Unobserved(NamedTuple):
    """Stands for `ys` when they are yet to be simulated."""

    length: int


def build_rows(model: Model, data: Data) -> tuple[Model, Row, Int[Array, " time"], Instant]:
    """The model in the working precision, the rows, their status, and the time they end at."""
    length, dtype = len(data.ys), data.ys.dtype
    model = cast(model, dtype).factorised()
    previous, ts, gaps, end = data.timeline.expand(length, dtype)
    valid = (gaps >= 0) & jnp.isfinite(gaps) & jnp.isfinite(ts)
    transition = data.timeline.start is not None or jnp.arange(length) > 0
    inputs = cast(data.inputs, dtype)
    regular = data.timeline.regular(gaps) if model.uses_gaps else None
    rows = Row(data.ys, previous, ts, jnp.where(valid, gaps, 0), inputs, transition, regular)
    status = first_failure(
        flag(~valid, Status.INVALID_TIME),
        flag(isinstance(model.observation, Increments) and gaps == 0, Status.EMPTY_INTERVAL),
        flag(jnp.isinf(rows.y).any(axis=1), Status.INFINITE_OBSERVATION),
        model.status(),
        flag(model.uses_gaps and data.timeline.blurred, Status.LOW_PRECISION),
        flag(data.coarse | _drowns_noise(model, rows), Status.LOW_PRECISION),
    )
    return model, rows, status, end


def first_cause(
    model: Model, rows: Row, codes: Int[Array, " time"], symptoms: Int[Array, " time"]
) -> tuple[Int[Array, ""], Int[Array, ""]]:
    """The status and row of the first failure, given the rows' own `codes` and what a run saw."""
    found = first_failure(codes, symptoms)
    index = jnp.argmax(found != 0).astype(jnp.int32)
    # Checking coefficients that vary costs as much as a step, so only the failed row is checked.
    cause = first_failure(codes[index], model.status(take(rows, index)), found[index])
    return jnp.where(found[index] != 0, cause, 0), index


def _as_array(values: Any, name: str) -> Any:
    if isinstance(values, jax.Array):
        return values
    if is_traced(values):
        return jnp.asarray(values)
    if np.ma.isMaskedArray(values):
        values = np.ma.filled(values.astype(np.result_type(values, np.float32)), np.nan)
    try:
        array = np.asarray(values)
        if array.dtype == object:
            array = array.astype(float)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"`{name}` must be an array of numbers, with NaN for gaps: {error}"
        ) from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"`{name}` must hold real numbers; got {array.dtype}.")
    return array


def _read_observations(ys: Any) -> Any:
    ys = _as_array(ys, "ys")
    if ys.ndim not in (1, 2) or ys.size == 0 or jnp.iscomplexobj(ys):
        raise ValueError(
            f"`ys` must be real, of shape (T, m) or (T,), and not empty; got shape {ys.shape}. "
            "For one number, pass [y]. For several series, use jax.vmap."
        )
    return ys[:, None] if ys.ndim == 1 else ys


def _read_inputs(inputs: Any, length: int) -> Any:
    def read(values: Any) -> Any:
        array = _as_array(values, "inputs")
        if array.shape[:1] != (length,):
            raise ValueError(f"The data have {length} rows, but `inputs` has shape {array.shape}.")
        return array

    return jax.tree.map(read, inputs, is_leaf=lambda node: isinstance(node, list))


def _loses_variation(ys: Any, rounded: Any) -> bool:
    if is_traced(ys):
        return False
    for exact, near in zip(np.asarray(ys, float).T, np.asarray(rounded).T, strict=True):
        finite = np.isfinite(exact)
        steps = np.abs(np.diff(exact[finite]))
        if steps.any() and np.abs(exact[finite] - near[finite]).max() > 0.05 * steps.mean():
            return True
    return False


def _drowns_noise(model: Model, rows: Row) -> Bool[Array, "..."]:
    """Where float32 rounds an observation by over a tenth of its noise."""
    observation, size = model.observation, rows.y.shape[1]
    if rows.y.dtype != jnp.float32 or not size:
        return jnp.array(False)
    if not isinstance(observation, AbstractGaussianObservation):
        return jnp.array(False)

    def variances_at(row: Row) -> Array:
        return observation.noise_at(row, size).variances

    variances = eqx.filter_vmap(variances_at)(rows)
    variances = variances + _injected_variances(model, take(rows, 0))[None, :]
    return jnp.any((variances > 0) & ((10 * epsilon(rows.y) * rows.y) ** 2 > variances), axis=1)


def _injected_variances(model: Model, row: Row) -> Float[Array, " m"]:
    """diag(H Q Hᵀ) where these are constant: noise that even an exact observation shows."""
    dynamics, observation = model.dynamics, model.observation
    if not isinstance(dynamics, LinearDynamics) or not isinstance(observation, LinearObservation):
        return jnp.zeros_like(row.y)
    matrix, noise = observation.matrix, dynamics.noise
    if callable(matrix) or callable(noise):
        return jnp.zeros_like(row.y)
    size = matrix.shape[1] if matrix.ndim == 2 else len(row.y)
    observation.affine(row, size)
    noise = noise.sized(size, "dynamics.cov")
    if matrix.ndim < 2:
        return matrix**2 * noise.variances
    root = noise.root()
    scaled = matrix * root[None, :] if root.ndim == 1 else matmul(matrix, root)
    return jnp.sum(scaled**2, axis=1)
