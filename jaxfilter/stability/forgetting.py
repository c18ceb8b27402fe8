"""How fast a filter forgets a wrong prior, by Monte Carlo."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .. import metrics
from ..distributions import Categorical, Cubature, Gaussian, GridDensity
from ..filters import AbstractFilter
from ..inference.data import Data, build_rows
from ..models import Model, Row
from ..models.faults import faulty_entry
from ..numerics.angles import embed
from ..numerics.linalg import epsilon, safe_sqrt, short_sum
from ..numerics.loops import checkpointed_scan
from ..numerics.random import row_keys, split
from ..numerics.status import first_failure, poison, raise_if_failed
from ..numerics.trees import as_count, as_float, as_function, compiled, known_integer
from .arguments import as_prior
from .curves import Decay, summarise
from .twins import Running, draws_numbers, on_each_series, read_design, sized

# A difference is mostly rounding below this many units in the last place.
_ROUNDING = 100


class Forgetting(eqx.Module):
    """The outcome of `forgetting`. `found["tv"]` is short for `found.curves["tv"]`.

    Attributes:
        ts: The time of each row.
        curves: A `Decay` for each distance that the filter's beliefs allow.
        status: A `Status` code: the earliest failure on any path.
        failed_at: Its row, from which the curves are NaN; -1 on success.
    """

    ts: Float[Array, "*batch time"]
    curves: dict[str, Decay]
    status: Int[Array, "*batch"]
    failed_at: Int[Array, "*batch"]

    def __getitem__(self, name: str) -> Decay:
        if name not in self.curves:
            raise KeyError(f"This run has no {name!r}; it measured {', '.join(self.curves)}.")
        return self.curves[name]


def forgetting(
    method: AbstractFilter,
    model: Model,
    true_prior: Any,
    length: Any = None,
    *,
    key: Any,
    ts: Any = None,
    t0: Any = None,
    inputs: Any = None,
    paths: int = 256,
    f: Callable[..., Any] | None = None,
    window: Any = None,
    throw: bool = True,
) -> Forgetting:
    """Simulate from `true_prior`, filter from it and from the model's own, and compare the two.

    Every filter gets `"mean"`, the Euclidean distance between the means: of the probabilities for
    a chain, and of the cosine and sine for an angle. Gaussian beliefs add `"chi2"` and `"kl"`.
    Probabilities and densities on the same nodes add those, `"tv"` and `"hilbert"`.

    Args:
        method: Any filter. One that samples uses the same random numbers for both priors.
        model: Any model that can be simulated. Its prior is the wrong one.
        true_prior: Any prior; for a chain, also plain probabilities.
        length: The number of rows, or the times themselves.
        key: A random key.
        ts: The time of each row. Rates are per unit of this time.
        t0: The time at which the priors hold.
        inputs: One input for each row.
        paths: The number of simulated series.
        f: A function of one state. It adds `"l2"`, the squared distance between its two means.
        window: The first and last time to fit rates on. By default, the later half of the rows
            before a curve gets too noisy or sinks into rounding. Rounding is left out in any case.
        throw: Whether a failure raises `FilterError`, where it is not traced.

    Example:
        >>> model = jf.zoo.local_level(1.0, 2.0, prior_mean=10.0, prior_variance=2.0)
        >>> truth, key = jf.Gaussian(0.0, 2.0), jax.random.key(0)
        >>> found = jf.stability.forgetting(jf.Kalman(), model, truth, 8, key=key)
        >>> print(f"{found['mean'].rate.value:.3f}")
        0.693
    """
    true_prior = as_prior(true_prior, model)
    model, data = read_design(model, "forgetting", length, ts, t0, inputs)
    truth = Model(true_prior, model.dynamics, model.observation)
    if window is not None and (window := as_float(window, "window")).shape != (2,):
        raise ValueError(f"`window` must be a first and a last time; got shape {window.shape}.")
    methods = tuple(sized(method, each, truth, data, key) for each in (truth, model))
    f = None if f is None else as_function(f, "f", "x")
    count = as_count(paths, "paths", minimum=2)
    found = _forgetting(methods, (truth, model), data, key, count, f, window)
    if throw:
        raise_if_failed(found.status, found.failed_at, lambda s: faulty_entry(model, s, true_prior))
    if window is not None and known_integer(
        (window[0] >= found.ts[-1]) | (window[1] <= found.ts[0])
    ):
        raise ValueError(f"`window` lies outside the times, {found.ts[0]:g} to {found.ts[-1]:g}.")
    return found


@compiled
def _forgetting(
    methods: tuple[AbstractFilter, AbstractFilter],
    models: tuple[Model, Model],
    data: Data,
    key: Any,
    count: int,
    f: Any,
    window: Array | None,
) -> Forgetting:
    (truth, model), length = models, len(data.ys)

    def start(series: Data, key: PRNGKeyArray) -> tuple[list[Running], list[Any]]:
        pair = [Running.on(*each, series) for each in zip(methods, models, strict=True)]
        return pair, [each.method.init(each.model, key) for each in pair]

    def run(series: Data, key: PRNGKeyArray) -> tuple[Any, Array]:
        init_key, step_key, other_key = split(key, 3)
        filters, carries = start(series, init_key)
        keys = [row_keys(step_key, 0, length)] * 2
        if draws_numbers(filters[0]):
            # The true filter runs again on other numbers, to show the level of its own noise.
            filters.append(filters[0])
            carries.append(filters[0].method.init(filters[0].model, split(other_key)[0]))
            keys.append(row_keys(split(other_key)[1], 0, length))

        def step(carries: Any, inputs: tuple[Row, Any]) -> tuple[Any, Any]:
            row, keys = inputs
            stepped = (
                each.step(c, row, k) for each, c, k in zip(filters, carries, keys, strict=True)
            )
            carries, statuses = map(list, zip(*stepped, strict=True))
            p, *others = (each.method.belief(c) for each, c in zip(filters, carries, strict=True))
            return carries, ([_distances(p, q, model, f) for q in others], first_failure(*statuses))

        return checkpointed_scan(step, carries, (build_rows(model, series)[1], keys))[1]

    def state(series: Data) -> Any:
        return start(series, jax.random.key(0))[1]

    (found, *noises), status, failed_at = on_each_series(run, model, truth, data, key, count, state)
    rows = build_rows(model, data)[1]
    failed = (status != 0) & (jnp.arange(length, dtype=jnp.int32) >= failed_at)
    # Gaps keep their digits where the times themselves, such as dates, do not.
    ts, elapsed = rows.t.astype(rows.dt.dtype), jnp.cumsum(rows.dt) - rows.dt[0]
    window = None if window is None else window.astype(ts.dtype) - ts[0]
    curves = {}
    for name, (values, floors) in found.items():
        noise = noises[0][name][0].mean(0) if noises else None
        curve = summarise(poison(values.T, failed).T, floors, noise, elapsed, window)
        curves[name] = eqx.tree_at(lambda c: c.window, curve, curve.window + ts[0])
    return Forgetting(ts, curves, status, failed_at)


def _distances(p: Any, q: Any, model: Model, f: Any) -> dict[str, tuple[Array, Array]]:
    """Each distance, with the level of its rounding."""
    means = _means(p, model), _means(q, model)
    rounding = jnp.full((), _ROUNDING * epsilon(means[0]), means[0].dtype)

    def squared_gap(a: Array, b: Array, size: Any = 0.0) -> tuple[Array, Array]:
        a, b = (x.ravel().astype(rounding.dtype) for x in (a, b))
        return short_sum((a - b) ** 2), rounding**2 * (short_sum(a**2) + size)

    size = 1.0 if model.dynamics.angles else 0.0
    gap, floor = squared_gap(*means, size)
    found = {"mean": (safe_sqrt(gap), jnp.sqrt(floor))}
    if f is not None:
        if not hasattr(p, "expect"):
            raise TypeError("`f` needs a filter whose beliefs have `expect`.")
        found["l2"] = squared_gap(p.expect(f), q.expect(f), jnp.sum(p.expect(lambda x: f(x) ** 2)))
    if isinstance(p, Gaussian):
        floor = rounding**2 * (1 + short_sum(p.mean**2 / p.var))
        found["chi2"] = metrics.chi_squared(p, q), floor
        found["kl"] = metrics.kl_divergence(p, q), floor
    elif _has_density(p) and p.weights.shape == q.weights.shape:
        # Laws on different nodes cannot be compared weight by weight.
        weights = _representable(poison(p.weights, _nodes_differ(p, q)), q.weights)
        found["chi2"] = metrics.chi_squared(*weights), rounding**2
        found["kl"] = metrics.kl_divergence(*weights), rounding**2
        found["tv"] = metrics.total_variation(*weights), rounding
        found["hilbert"] = metrics.hilbert_distance(*weights), rounding
    return found


def _representable(p: Array, q: Array) -> tuple[Array, Array]:
    """Without the points where one law has underflowed and the other is about to."""
    limits = jnp.finfo(p.dtype)
    lost = (jnp.minimum(p, q) == 0) & (jnp.maximum(p, q) < limits.tiny / limits.eps**2)
    return jnp.where(lost, 0, p), jnp.where(lost, 0, q)


def _means(belief: Any, model: Model) -> Float[Array, " e"]:
    angles = model.dynamics.angles
    if isinstance(belief, Categorical):
        return belief.probs
    if not angles:
        return jnp.atleast_1d(belief.mean)
    if isinstance(belief, Gaussian) or not hasattr(belief, "expect"):
        return embed(jnp.atleast_1d(belief.mean), angles)
    return belief.expect(lambda x: embed(x, angles))


def _has_density(belief: Any) -> bool:
    on_nodes = isinstance(belief, GridDensity | Cubature) and not belief.signed
    return on_nodes or isinstance(belief, Categorical)


def _nodes_differ(p: Any, q: Any) -> Array:
    if isinstance(p, GridDensity):
        return jnp.stack([jnp.any(a != b) for a, b in zip(p.axes, q.axes, strict=True)]).any()
    return jnp.any(p.nodes != q.nodes)
