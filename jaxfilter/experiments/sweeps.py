"""Monte Carlo sweeps over a grid of settings, batched on one device."""

import itertools
import math
import numbers
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax.extend import core
from jaxtyping import Array, PRNGKeyArray
from tqdm import tqdm

from ..numerics.devices import on_cpu
from ..numerics.random import as_key
from ..numerics.trees import as_count

# The largest array of a chunk stays below this. A trial holds a handful of such arrays at once.
_CPU_CHUNK_BYTES = 2**24
_ACCELERATOR_CHUNK_BYTES = 2**28


class _Axis(NamedTuple):
    labels: np.ndarray
    values: list[Any]
    batched: bool


def sweep(
    trial: Callable[..., Mapping[str, Any]],
    grid: Mapping[str, Any] | None = None,
    *,
    repeats: int = 1,
    key: Any,
    static: Collection[str] = (),
    timed: bool = False,
    chunk_size: int | None = None,
    progress: bool = False,
) -> xr.Dataset:
    """Run `trial(key, **point)` for every point of a grid, `repeats` times each.

    Repeat r gets the key `jax.random.fold_in(key, r)` at every point, so all points share their
    random numbers. The trial is traced: a filter that fails in it gives NaN and the rest go on.

    Args:
        trial: A JAX function that returns a dict of arrays.
        grid: The values along each axis, as a sequence, or as a dict from labels to values.
            Sequences of floats are batched. Any other axis compiles once for each value.
        repeats: The number of trials at each point.
        key: The root key.
        static: The float axes that must not be batched, such as a step size.
        timed: Add `seconds`, the time that each point's repeats took, without compilation.
            Points that are batched together get equal shares.
        chunk_size: The most trials to run at once. By default it follows their size.
        progress: Show a progress bar.

    Returns:
        A dataset with a dimension for each axis, then `repeat`, then each output's own.

    Example:
        >>> def trial(key, n, scale):
        ...     return {"mean": scale * jax.random.normal(key, (n,)).mean()}
        >>> grid = {"n": [10, 100], "scale": [0.5, 1.0, 2.0]}
        >>> jf.sweep(trial, grid, repeats=50, key=jax.random.key(0))["mean"].shape
        (2, 3, 50)
    """
    key, repeats = as_key(key), as_count(repeats, "repeats")
    axes = _read_grid(grid or {}, [static] if isinstance(static, str) else static)
    batched = {name: axis for name, axis in axes.items() if axis.batched}
    fixed = {name: axis for name, axis in axes.items() if not axis.batched}
    ranges = [np.array(axis.values) for axis in batched.values()] + [np.arange(repeats)]
    columns = [column.ravel() for column in np.meshgrid(*ranges, indexing="ij")]
    points = list(itertools.product(*(axis.values for axis in fixed.values())))

    trials = [
        _bind(trial, dict(zip(fixed, values, strict=True)), list(batched)) for values in points
    ]
    # Tracing every point first finds a mistake before any work is spent.
    first = [column[0] for column in columns]
    traces = [jax.make_jaxpr(one, return_shape=True)(key, first) for one in trials]
    _check_outputs([shapes for _, shapes in traces], {*axes, "repeat", *["seconds"] * timed})

    runs, seconds = [], []
    with tqdm(total=len(points) * len(columns[0]), unit="trial", disable=not progress) as bar:
        for one, (traced, shapes) in zip(trials, traces, strict=True):
            size = _chunk_size(traced.jaxpr, len(columns[0]), chunk_size)
            outputs, elapsed = _run_in_chunks(one, shapes, key, columns, size, bar.update)
            runs.append(outputs)
            seconds.append(elapsed)

    sizes = {name: len(axis.values) for name, axis in (fixed | batched).items()}
    table = _tabulate(runs, sizes | {"repeat": repeats})
    if timed:
        shares = len(columns[0]) // repeats
        each = np.repeat(seconds, shares) / shares
        table["seconds"] = list(sizes), each.reshape(tuple(sizes.values()))
    labels = {name: axis.labels for name, axis in axes.items()}
    return table.assign_coords(labels | {"repeat": ranges[-1]}).transpose(*axes, "repeat", ...)


def _read_grid(grid: Mapping[str, Any], static: Collection[str]) -> dict[str, _Axis]:
    if not isinstance(grid, Mapping):
        raise TypeError(f"`grid` must be a dict of axes; got {type(grid).__name__}.")
    if unknown := set(static) - set(grid):
        raise ValueError(f"`static` names {sorted(unknown)}, but the axes are {list(grid)}.")
    if "repeat" in grid:
        raise ValueError("An axis cannot be called 'repeat': the sweep adds that one.")
    return {name: _read_axis(name, values, name in static) for name, values in grid.items()}


def _read_axis(name: str, given: Any, static: bool) -> _Axis:
    if isinstance(given, np.ndarray | jax.Array) and given.ndim <= 1:
        given = given.tolist()
    if isinstance(given, str) or not isinstance(given, Collection) or len(given) == 0:
        raise ValueError(f"Axis {name!r} must be a list or a dict with at least one value.")
    labelled = isinstance(given, Mapping)
    values = list(given.values() if isinstance(given, Mapping) else given)
    labels = _labels(list(given))
    if len(set(labels.tolist())) < len(labels):
        raise ValueError(f"Axis {name!r} holds a value twice: {labels.tolist()}.")
    if not labelled and labels.dtype.kind == "f":
        return _Axis(labels, labels.tolist(), not static)
    return _Axis(labels, values, False)


def _labels(values: list[Any]) -> np.ndarray:
    """Numbers label themselves, as does text. Anything larger is labelled by its position."""
    values = [v.item() if getattr(v, "shape", None) == () else v for v in values]
    if all(isinstance(value, numbers.Real) for value in values):
        return np.array(values)
    if all(isinstance(value, numbers.Real | str | None) for value in values):
        return np.array([str(value) for value in values])
    return np.arange(len(values))


def _bind(
    trial: Callable[..., Mapping[str, Any]], fixed: dict[str, Any], names: list[str]
) -> Callable[..., dict[str, Array]]:
    def one(key: PRNGKeyArray, columns: list[Array]) -> dict[str, Array]:
        *values, repeat = columns
        point = fixed | dict(zip(names, values, strict=True))
        outputs = trial(jax.random.fold_in(key, repeat), **point)
        if not isinstance(outputs, Mapping) or not outputs:
            raise TypeError(f"`trial` must return a dict of arrays; got {type(outputs).__name__}.")
        return {name: jnp.asarray(value) for name, value in outputs.items()}

    return one


def _check_outputs(outputs: list[dict[str, Any]], reserved: set[str]) -> None:
    first, *others = ({name: like.shape for name, like in shapes.items()} for shapes in outputs)
    for other in others:
        if other != first:
            raise ValueError(
                f"`trial` must return the same names and shapes at every point; got {first} and "
                f"{other}."
            )
    if taken := set(first) & reserved:
        raise ValueError(f"`trial` returns {sorted(taken)}, which the table needs for itself.")


def _chunk_size(jaxpr: Any, total: int, limit: int | None) -> int:
    if limit is None:
        budget = _CPU_CHUNK_BYTES if on_cpu() else _ACCELERATOR_CHUNK_BYTES
        limit = max(budget // _largest_array(jaxpr), 1)
    return math.ceil(total / math.ceil(total / as_count(limit, "chunk_size")))


def _run_in_chunks(
    one: Callable[..., dict[str, Array]],
    shapes: dict[str, Any],
    key: PRNGKeyArray,
    columns: list[np.ndarray],
    size: int,
    advance: Callable[[int], Any],
) -> tuple[dict[str, np.ndarray], float]:
    total = len(columns[0])

    def chunk(first: int) -> list[np.ndarray]:
        # The last chunk repeats its final trial, so that one program serves them all.
        return [column.take(np.arange(first, first + size), mode="clip") for column in columns]

    program = jax.jit(jax.vmap(one, (None, 0))).lower(key, chunk(0)).compile()
    outputs = {name: np.empty((total, *like.shape), like.dtype) for name, like in shapes.items()}
    start = time.perf_counter()
    for first in range(0, total, size):
        count = min(size, total - first)
        for name, values in jax.device_get(program(key, chunk(first))).items():
            outputs[name][first : first + count] = values[:count]
        advance(count)
    return outputs, time.perf_counter() - start


def _largest_array(jaxpr: Any) -> int:
    shapes = [getattr(var.aval, "shape", ()) for eqn in jaxpr.eqns for var in eqn.outvars]
    inner = map(_largest_array, core.subjaxprs(jaxpr))
    return max([8, *(8 * math.prod(shape) for shape in shapes), *inner])


def _tabulate(runs: list[dict[str, np.ndarray]], sizes: dict[str, int]) -> xr.Dataset:
    table = xr.Dataset()
    for name, values in runs[0].items():
        shape = values.shape[1:]
        dims = [*sizes, *(f"{name}_dim_{axis}" for axis in range(len(shape)))]
        table[name] = dims, np.stack([run[name] for run in runs]).reshape(*sizes.values(), *shape)
    return table
