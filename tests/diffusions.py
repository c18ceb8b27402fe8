"""Diffusions with known filters, all followed to t = 1, and answers that owe nothing to ours."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp

import jaxfilter as jf

# The mean, the upper triangle of the covariance, and log ρ(1), on the smooth paths below.
B1 = [0.094277727, 1.660243005, -0.683775540]
B2 = [0.318572867, -0.047964292, 1.034367977, 0.177697960, 0.259777927, -0.652170716]
L2 = [0.077631827, -0.060147177, 0.703848394, 0.160985647, 0.258932890, -0.442687058]
WELL = [0.176752, 1.012153, -0.506679]

PLANE = SimpleNamespace(
    F=np.array([[0.25, -0.5], [0.5, -1.0]]),
    Q=np.array([[0.6, 0.2], [0.2, 0.5]]),
    H=np.array([[1.0, 0.5], [0.0, 1.0]]),
    R=np.array([[1.0, 0.3], [0.3, 0.8]]),
    mean=np.array([0.2, -0.1]),
    cov=0.3 * np.eye(2),
)
SENSOR = jf.Increments(jf.LinearObservation(1.2, 1.5, offset=-0.1))


def line(pull=0.0, dt=1.0):
    """The scalar Beneš model of `B1`, which a pull of 0.5 turns into that of `WELL`."""
    model = jf.zoo.benes(1.5, 0.3, 0.8, prior_mean=0.2, prior_variance=0.3, pull=pull, dt=dt)
    return jf.Model(model.prior, model.dynamics, SENSOR)


def _plane_drift(x, t, u):
    slope = np.array([1.0, -0.5])
    return PLANE.F @ x + PLANE.Q @ slope * jnp.tanh(slope @ x + 0.3)


def plane(observation=None):
    """The Beneš model of `B2`."""
    return jf.Model(
        jf.TiltedGaussian(PLANE.mean, PLANE.cov, jf.LogCosh([1.0, -0.5], 0.3)),
        jf.SDE(_plane_drift, np.linalg.cholesky(PLANE.Q), dt=1.0),
        jf.Increments(observation or jf.LinearObservation(PLANE.H, PLANE.R)),
    )


def linear(s=PLANE, increments=True):
    """The model of `L2`."""
    observation = jf.LinearObservation(s.H, s.R)
    return jf.Model(
        jf.Gaussian(s.mean, s.cov),
        jf.LinearSDE(s.F, jnp.linalg.cholesky(s.Q)),
        jf.Increments(observation) if increments else observation,
    )


def path(n, width=1, zigzag=False):
    """Increments of a smooth path, or of one with the same limit and Brownian roughness."""
    ts, k = np.linspace(0, 1, n + 1), np.arange(n + 1)
    wave = 0.4 * np.sin(3 * ts)
    values = (wave - 0.5 * ts)[:, None] if width == 1 else np.stack([wave, -0.3 * ts], axis=1)
    if zigzag:
        teeth = np.stack([(-1.0) ** k, 2**0.5 * (-1.0) ** (k // 2)], axis=1)[:, :width]
        teeth[[0, -1]] = 0
        values += teeth @ np.linalg.cholesky(PLANE.R if width == 2 else [[1.5]]).T / (2 * n**0.5)
    return {"ys": np.diff(values, axis=0), "ts": ts[1:]}


def last(out):
    """The figures that `B1` and its kin hold."""
    belief = out.saved
    upper = np.triu_indices(belief[0].shape[-1])
    return jnp.concatenate(
        [belief[0][-1], belief[1][-1][upper], jf.log_likelihood_ratio(out)[None]]
    )


def _moments(belief):
    return belief.mean, belief.cov


def final(method, model, n, *, zigzag=False, data=None, **options):
    data = data or path(n, model.size, zigzag)
    return last(jf.filter(method, model, **data, save=jf.Save(fn=_moments), **options))


def extrapolated(method, model, n):
    """The limit of a scheme of second order, from n and 2n steps."""
    return (4 * final(method, model, 2 * n) - final(method, model, n)) / 3


def bucy_equations(s, ys, ts):
    """The Kalman-Bucy equations along straight pieces of path, by SciPy's integrator."""
    d, mean, cov, rows = len(s.mean), s.mean, s.cov, []
    for y, gap in zip(np.asarray(ys), np.diff(ts, prepend=0), strict=True):
        seen = ~np.isnan(y)
        H, R, y = s.H[seen], s.R[np.ix_(seen, seen)], y[seen]
        precision = np.linalg.inv(R)

        def slope(_, z, H=H, precision=precision, rate=y / gap):
            m, P = z[:d], z[d:-1].reshape(d, d)
            error, gain = rate - H @ m, P @ H.T @ precision
            change = s.F @ P + P @ s.F.T + s.Q - gain @ H @ P
            loss = error @ precision @ error + np.trace(gain @ H)
            return np.r_[s.F @ m + gain @ error, change.ravel(), -loss / 2]

        start = np.r_[mean, cov.ravel(), 0]
        z = solve_ivp(slope, (0, gap), start, "DOP853", rtol=1e-12, atol=1e-14).y[:, -1]
        mean, cov = z[:d], z[d:-1].reshape(d, d)
        rows.append(
            (mean, np.diag(cov), cov, z[-1] - np.linalg.slogdet(2 * np.pi * gap * R)[1] / 2)
        )
    columns = dict(
        zip(
            ("mean", "var", "cov", "log_likelihoods"),
            map(np.array, zip(*rows, strict=True)),
            strict=True,
        )
    )
    return SimpleNamespace(**columns, log_likelihood=columns["log_likelihoods"].sum())


def cube():
    """Three independent copies of `line()`."""
    prior = jf.TiltedGaussian(np.full(3, 0.2), 0.3, jf.LogCosh(1.5 * np.eye(3), 0.3))
    return jf.Model(
        prior, jf.SDE(lambda x, t, u: 0.96 * jnp.tanh(1.5 * x + 0.3), 0.8, dt=1.0), SENSOR
    )


def cube_path(n):
    return path(n) | {"ys": np.tile(path(n)["ys"], 3)}


def repeated(method, model, n, runs, **options):
    """`final` for each of several keys."""
    keys = jax.random.split(jax.random.key(7), runs)
    return np.asarray(jax.lax.map(lambda key: final(method, model, n, key=key, **options), keys))


def rms(errors):
    return np.sqrt(np.mean(np.square(errors), axis=0))


CHANGING_SENSOR = [-0.58788, -0.21827]


def changing_sensor():
    """Its mean and log ρ(1) are `CHANGING_SENSOR`."""
    return jf.Model(
        jf.Gaussian(0.0, 0.3),
        jf.SDE(lambda x, t, u: x - x**3, lambda x, t, u: jnp.sqrt(0.5 + 0.2 * jnp.sin(x)), dt=1.0),
        jf.Increments(jf.NonlinearObservation(lambda x, t, u: (1 + t) * jnp.sin(x), 0.5)),
    )
