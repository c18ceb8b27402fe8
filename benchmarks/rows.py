"""The benchmark rows and their data, in plain NumPy so that every environment can build them."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

VOLATILITY = SimpleNamespace(mean=-1.0, persistence=0.95, scale=0.25)
LORENZ = SimpleNamespace(forcing=8.0, step=0.05, inflation=1.06)


@dataclass(frozen=True)
class Row:
    """`agreement` is the largest relative difference allowed between two libraries' answers."""

    title: str
    kind: str
    peers: tuple[str, ...]
    agreement: float
    length: int
    size: int = 1
    width: int = 1
    members: int = 0
    batch: int = 0
    threshold: float = 0.5
    gradient: bool = False
    missing: float = 0.0
    varying: bool = False
    float64: bool = True


def _kalman(title, size, width, length, peers=("statsmodels", "dynamax", "cuthbert"), **options):
    agreement = 1e-6 if options.get("float64", True) else 1e-3
    return Row(title, "kalman", peers, agreement, length, size, width, **options)


def _particle(title, members, peers=("cuthbert", "particles"), **options):
    # The answer is a log-likelihood near -200, whose standard deviation is about 7 / √N.
    agreement = 0.25 / np.sqrt(members * options.get("batch", 1)) + 1e-4
    return Row(title, "particle", peers, agreement, 200, members=members, float64=False, **options)


def _ensemble(title, size, members, length, peers):
    return Row(title, "ensemble", peers, 0.15, length, size, size, members)


_JAX = ("dynamax", "cuthbert")
ROWS = {
    "kalman-4": _kalman("Kalman, d=4, m=2, T=10⁴", 4, 2, 10_000),
    "kalman-4-grad": _kalman("Same, value and gradient", 4, 2, 10_000, _JAX, gradient=True),
    "kalman-4-batch": _kalman("Same, 1,000 models × T=200", 4, 2, 200, _JAX, batch=1000),
    "kalman-4-gaps": _kalman(
        "Kalman, d=4, T=10⁴, 10% missing", 4, 2, 10_000, ("statsmodels", "cuthbert"), missing=0.1
    ),
    "kalman-4-varying": _kalman("Kalman, d=4, T=10⁴, time-varying H", 4, 2, 10_000, varying=True),
    "kalman-16": _kalman("Kalman, d=16, m=4, T=2,000", 16, 4, 2000),
    "kalman-64": _kalman("Kalman, d=64, m=16, T=500", 64, 16, 500),
    "particle-1e3": _particle("Particle filter, T=200, N=10³", 1000),
    "particle-1e5": _particle("Same, N=10⁵", 100_000),
    "particle-always": _particle("Same, resampling at every step", 100_000, threshold=1.0),
    "particle-batch": _particle("Same, 100 runs × N=10³", 1000, batch=100),
    "enkf-40": _ensemble(
        "EnKF, Lorenz-96, d=40, N=40, T=1,000", 40, 40, 1000, ("cuthbert", "dapper")
    ),
    "enkf-400": _ensemble("Same, d=400, N=100, T=100", 400, 100, 100, ("cuthbert", "dapper")),
}
# Sizes that fill an accelerator.
LARGE_ROWS = {
    "kalman-sweep": _kalman(
        "Kalman, d=4, 10⁵ models × T=200, float32", 4, 2, 200, _JAX, batch=10**5, float64=False
    ),
    "kalman-long": _kalman("Kalman, d=4, T=10⁶, float32", 4, 2, 10**6, _JAX, float64=False),
    "particle-1e7": _particle("Particle filter, T=200, N=10⁷", 10**7),
    "particle-1e7-always": _particle("Same, resampling at every step", 10**7, threshold=1.0),
}


def make_data(row, seed=0):
    makers = {"kalman": _linear_data, "particle": _volatility_data, "ensemble": _lorenz_data}
    return makers[row.kind](row, np.random.default_rng(seed))


def difference(answer, reference):
    """The largest difference in any part of an answer, relative to that part's largest entry."""
    parts = zip(answer, reference, strict=True)
    return np.max([np.abs(np.subtract(a, b)).max() / np.abs(b).max() for a, b in parts])


def _linear_data(row, rng):
    """A random stable system with a standard normal prior, or a stack of 1,000 in rotation."""
    if not row.batch:
        return _linear_system(row, rng)
    systems = [vars(_linear_system(row, rng)) for _ in range(1000)]
    chosen = np.arange(row.batch) % len(systems)
    return SimpleNamespace(**{k: np.stack([s[k] for s in systems])[chosen] for k in systems[0]})


def _linear_system(row, rng):
    d, m = row.size, row.width
    F = rng.normal(size=(d, d))
    F *= 0.95 / np.abs(np.linalg.eigvals(F)).max()
    H = rng.normal(size=(row.length, m, d) if row.varying else (m, d)) / np.sqrt(d)
    Q, R = (scale * _covariance(n, rng) for scale, n in [(0.1, d), (1.0, m)])
    shocks = rng.normal(size=(row.length, d)) @ np.linalg.cholesky(Q).T
    xs = np.empty((row.length, d))
    xs[0] = rng.normal(size=d)
    for k in range(1, row.length):
        xs[k] = F @ xs[k - 1] + shocks[k]
    ys = (H @ xs[..., None])[..., 0] + rng.normal(size=(row.length, m)) @ np.linalg.cholesky(R).T
    ys[rng.random(ys.shape) < row.missing] = np.nan
    return SimpleNamespace(F=F, Q=Q, H=H, R=R, ys=ys)


def _covariance(size, rng):
    root = rng.normal(size=(size, 2 * size))
    return root @ root.T / (2 * size)


def _volatility_data(row, rng):
    v = VOLATILITY
    x, ys = v.mean + v.scale / np.sqrt(1 - v.persistence**2) * rng.normal(), []
    for _ in range(row.length):
        ys.append(np.exp(x / 2) * rng.normal())
        x = v.mean + v.persistence * (x - v.mean) + v.scale * rng.normal()
    return SimpleNamespace(ys=np.array(ys))


def lorenz_step(x, xp=np):
    def drift(x):
        ahead, behind, far_behind = (xp.roll(x, shift, -1) for shift in (-1, 1, 2))
        return (ahead - far_behind) * behind - x + LORENZ.forcing

    h = LORENZ.step
    k1 = drift(x)
    k2 = drift(x + h / 2 * k1)
    k3 = drift(x + h / 2 * k2)
    return x + h / 6 * (k1 + 2 * k2 + 2 * k3 + drift(x + h * k3))


def _lorenz_data(row, rng):
    """The prior is N(e₁, 0.001·I), one step before the first row. The answer is the mean RMSE."""
    start = np.eye(row.size)[0]
    xs = [start + np.sqrt(0.001) * rng.normal(size=row.size)]
    for _ in range(row.length):
        xs.append(lorenz_step(xs[-1]))
    xs = np.array(xs[1:])
    return SimpleNamespace(start=start, xs=xs, ys=xs + rng.normal(size=xs.shape))


def mean_rmse(means, data):
    return np.sqrt(np.mean((np.asarray(means) - data.xs) ** 2, axis=1)).mean()
