"""What every continuous-time method must do. A method joins with one line in `FILTERS`.

Compiling dominates, so one batched program of values and gradients serves most of the checks.
"""

import functools
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from diffusions import PLANE, bucy_equations
from numpy.testing import assert_allclose
from oracles import assert_lowers, assert_mean_near, central_difference
from scipy.linalg import expm

import jaxfilter as jf

pytestmark = pytest.mark.heavy

TS = np.array([1, 2, 3, 4, 5.5, 6.5, 7.5, 8.5, 9.5, 10.5]) / 20
YS = 0.25 * np.random.default_rng(2).normal(size=(10, 2))
YS[[0, 4, 4, 6, 8, 8, 9, 9], [1, 0, 1, 0, 0, 1, 0, 1]] = np.nan
THETA = np.ones(5)
KEYS = jax.random.split(jax.random.key(1), 40)
FIELDS = "mean", "var", "log_likelihoods"


class Linear:
    """A linear diffusion. `theta` scales its mean, drift, noises and sensor."""

    invalid = jf.Status.INVALID_COVARIANCE

    def system(self, theta, unit=1):
        s = SimpleNamespace(**{name: x.astype(theta.dtype) for name, x in vars(PLANE).items()})
        return SimpleNamespace(
            mean=unit * theta[0] * s.mean,
            F=theta[1] * s.F,
            cov=unit**2 * theta[2] * s.cov,
            Q=(unit * theta[2]) ** 2 * s.Q,
            H=theta[3] * s.H,
            R=unit**2 * theta[4] * s.R,
        )

    def prior(self, s, unit):
        return jf.Gaussian(s.mean, s.cov)

    def model(self, theta, unit=1, increments=True):
        s = self.system(theta, unit)
        sensor = jf.LinearObservation(s.H, s.R)
        dynamics = jf.LinearSDE(
            s.F, unit * theta[2] * np.linalg.cholesky(PLANE.Q).astype(theta.dtype)
        )
        return jf.Model(
            self.prior(s, unit), dynamics, jf.Increments(sensor) if increments else sensor
        )

    def exact(self, theta, ys=YS):
        return bucy_equations(self.system(theta), ys, TS[: len(ys)])

    def exact_at_times(self, ys):
        return jf.filter(jf.Kalman(), Linear().model(THETA, increments=False), ys, ts=5 * TS)


class Tilted(Linear):
    """The same law, written with a potential that is linear to rounding error."""

    def prior(self, s, unit):
        slope = np.array([0.5, -0.25], s.mean.dtype) / unit
        shift = jnp.matmul(s.cov, slope, precision="highest")
        return jf.TiltedGaussian(s.mean - shift, s.cov, jf.LogCosh(slope, 20))


class Stepped(Linear):
    """The same, in steps that are long enough for few nodes."""

    def model(self, theta, unit=1, increments=True):
        model = super().model(theta, unit, increments)
        drift = jax.tree_util.Partial(lambda F, x, t, u: F @ x, self.system(theta).F)
        dynamics = jf.SDE(drift, model.dynamics.diffusion, dt=0.07)
        return jf.Model(model.prior, dynamics, model.observation)


class Chain:
    invalid = jf.Status.INVALID_PROBABILITIES
    rates = np.array([[-1, 0.7, 0.3], [0.2, -0.6, 0.4], [1, 0.5, -1.5]])
    levels = np.array([[-1.0, 0.5], [0.0, 1.0], [1.0, -1.0]])

    def model(self, theta, unit=1, increments=True):
        rates, levels, noise = (x.astype(theta.dtype) for x in (self.rates, self.levels, PLANE.R))
        signals = jnp.asarray(unit * theta[3] * levels)
        sensor = jf.NonlinearObservation(lambda x, t, u: signals[x], unit**2 * theta[4] * noise)
        prior = jf.Categorical(jnp.array([theta[0] / 4, 0.5, 0.5 - theta[0] / 4]))
        dynamics = jf.JumpProcess(theta[1] * theta[2] * rates)
        return jf.Model(prior, dynamics, jf.Increments(sensor) if increments else sensor)

    def exact(self, theta, ys=YS, gaps=None):
        probs, rows = np.array([theta[0] / 4, 0.5, 0.5 - theta[0] / 4]), []
        for y, gap in zip(ys, np.diff(TS, prepend=0) if gaps is None else gaps, strict=False):
            seen, scale = ~np.isnan(y), gap if gaps is None else 1
            noise = scale * theta[4] * PLANE.R[np.ix_(seen, seen)]
            errors = (y - scale * theta[3] * self.levels)[:, seen]
            logs = -(errors * (errors @ np.linalg.inv(noise))).sum(1) / 2
            logs -= np.linalg.slogdet(2 * np.pi * noise)[1] / 2
            flow = gap * theta[1] * theta[2] * self.rates
            probs = (
                probs @ expm(flow + np.diag(logs))
                if gaps is None
                else probs @ expm(flow) * np.exp(logs)
            )
            total, probs = probs.sum(), probs / probs.sum()
            mean = probs @ np.arange(3)
            rows.append(([mean], [probs @ np.arange(3) ** 2 - mean**2], np.log(total)))
        return SimpleNamespace(
            **dict(zip(FIELDS, map(np.array, zip(*rows, strict=True)), strict=True))
        )

    def exact_at_times(self, ys):
        return self.exact(THETA, ys, np.diff(5 * TS, prepend=5 * TS[0]))


class Entry(NamedTuple):
    """`error` is what its steps and nodes cost; `smooth`, whether it is so at a fixed key."""

    method: object
    error: float
    case: object = Linear()
    samples: bool = False
    smooth: bool = True
    angles: bool = True


FILTERS = [
    Entry(jf.KalmanBucy(), 1e-9),
    Entry(jf.Benes(), 1e-9, Tilted(), angles=False),
    Entry(jf.Wonham(), 1e-3, Chain(), angles=False),
    Entry(jf.ExtendedKalmanBucy(), 1e-4),
    Entry(jf.FittedBenes(21), 1e-4, Tilted(), angles=False),
    Entry(jf.AssumedDensityFilter(), 1e-4),
    Entry(jf.ProjectionFilter(25), 1e-4),
    Entry(jf.SpectralFilter(20), 2e-3, angles=False),
    Entry(jf.GridFilter(81), 1e-2, angles=False),
    Entry(jf.BranchingFilter(2000, threshold=0.95), 0.01, samples=True, smooth=False),
    Entry(jf.RobustParticleFilter(2000, threshold=0.95), 0.01, samples=True, smooth=False),
    Entry(jf.MoranFilter(2000), 0.01, samples=True, smooth=False),
    Entry(jf.FeedbackParticleFilter(1000), 0.01, samples=True),
    Entry(jf.FeedbackParticleFilter(100, jf.DiffusionMapGain()), 0.05, samples=True),
    Entry(jf.EnsembleKalmanBucy(500, jf.PerturbedForm()), 0.01, samples=True),
    Entry(jf.EnsembleKalmanBucy(500, jf.TransportForm()), 0.01, samples=True),
    Entry(jf.ProximalGaussian(substeps=8), 0.01),
    Entry(jf.ProximalGaussian(jf.proximal.FisherRao(), substeps=8), 0.01),
    Entry(jf.ProximalGrid(104), 0.03, Stepped(), angles=False),
    Entry(jf.ProximalCloud(640), 0.03, Stepped(), angles=False),
    Entry(jf.ProximalWonham(substeps=8), 0.01, Chain(), angles=False),
]


@pytest.fixture(autouse=True)
def _strict_promotion():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield
    jax.clear_caches()


def assert_near(entry, out, expected, rounding=0.0):
    for name in FIELDS:
        values = np.asarray(getattr(out, name))
        if entry.samples:
            assert_mean_near(values, np.asarray(getattr(expected, name)), entry.error)
        else:
            assert_allclose(values[0], getattr(expected, name), atol=entry.error + rounding)


def run(entry, theta, ys, key, unit=1, ts=TS, **options):
    return jf.filter(
        entry.method, entry.case.model(theta, unit), unit * ys, ts=ts, key=key, **options
    )


def by_cost(entry):
    quick = jf.KalmanBucy, jf.Wonham, jf.ExtendedKalmanBucy, jf.GridFilter, jf.BranchingFilter
    marks = [] if isinstance(entry.method, quick) else [pytest.mark.exhaustive]
    return pytest.param(entry, marks=marks, id=type(entry.method).__name__)


@pytest.mark.parametrize("entry", [by_cost(entry) for entry in FILTERS])
class TestBatch:
    def test_values_gradients_units_failures_and_streaming(self, entry):
        @jax.jit
        @jax.vmap
        @functools.partial(jax.grad, has_aux=True)
        def batch(theta, ys, key, unit):
            out = run(entry, theta, ys, key, unit)
            return out.log_likelihood, out

        # The last members repeat the first, but for a parameter, the data or the unit.
        thetas, data, units = np.ones((40, 5)), np.tile(YS, (40, 1, 1)), np.ones(40)
        direction = np.array([1.0, -2.0, 0.5, 1.5, -1.0])
        thetas[35], thetas[36], thetas[37, 2] = 1 + 1e-5 * direction, 1 - 1e-5 * direction, -1
        data[38, 5, 0], units[39] = np.inf, 2.0**-30
        slopes, outs = batch(thetas, data, KEYS[np.r_[:35, [0] * 5]], units)
        slopes, totals = np.asarray(slopes), np.asarray(outs.log_likelihood)

        assert outs.status.tolist() == [0] * 37 + [
            entry.case.invalid,
            jf.Status.INFINITE_OBSERVATION,
            0,
        ]
        assert outs.failed_at.tolist()[37:39] == [0, 5]
        assert np.isnan(slopes[37:39, 2]).all()
        assert_allclose(outs.mean[38, :5], outs.mean[0, :5], rtol=1e-9)
        assert_near(entry, jax.tree.map(lambda x: x[:35], outs), entry.case.exact(THETA))
        assert not outs.log_likelihoods[0, [4, 8, 9]].any()

        score = central_difference(
            lambda theta: entry.case.exact(theta, YS[:8]).log_likelihoods.sum(), THETA
        )
        assert_mean_near(slopes[:35], score, 3 * entry.error + 1e-7)
        if entry.smooth:
            assert_allclose(slopes[0] @ direction, (totals[35] - totals[36]) / 2e-5, rtol=1e-6)

        scale = 1 if isinstance(entry.case, Chain) else units[39]
        assert_allclose(outs.mean[39] / scale, outs.mean[0], rtol=1e-9)
        assert_allclose(
            totals[39] + np.isfinite(YS).sum() * np.log(units[39]), totals[0], rtol=1e-9
        )

        model, state = entry.case.model(THETA), None
        for rows in (slice(0, 5), slice(5, 10)):
            out = jf.filter(entry.method, model, YS[rows], ts=TS[rows], key=KEYS[0], state=state)
            state = out.state
            for name in FIELDS:
                assert_allclose(getattr(out, name), getattr(outs, name)[0, rows], atol=1e-9)


@pytest.mark.parametrize("entry", FILTERS, ids=lambda entry: type(entry.method).__name__)
class TestFilter:
    def test_observations_at_irregular_times_in_float32_under_x64(self, entry):
        model, ys = entry.case.model(THETA.astype(np.float32), increments=False), 2 * YS
        out = jax.jit(
            jax.vmap(lambda m, k: jf.filter(*m, ys.astype(np.float32), ts=5 * TS, key=k), (None, 0))
        )((entry.method, model), KEYS)
        floats = [x for x in jax.tree.leaves(out) if jnp.issubdtype(x.dtype, jnp.floating)]
        assert {x.dtype for x in floats} == {np.dtype(np.float32)}
        assert_near(entry, out, entry.case.exact_at_times(ys), rounding=2e-5)

    def test_steps_by_hand_in_float32(self, entry):
        def by_hand(key):
            model, (key, *keys) = (
                entry.case.model(THETA.astype(np.float32)),
                jax.random.split(key, 3),
            )
            carry, info = entry.method.step(
                model, entry.method.init(model, key), jf.Row(YS[0], 0, TS[0]), keys[0]
            )
            belief = entry.method.belief(carry)
            return belief.mean[None], belief.var[None], info.log_likelihood[None]

        with jax.enable_x64(False):
            out = SimpleNamespace(
                **dict(zip(FIELDS, jax.jit(jax.vmap(by_hand))(KEYS), strict=True))
            )
        assert_near(entry, out, entry.case.exact(THETA, YS[:1]), rounding=2e-5)

    @pytest.mark.exhaustive
    def test_lowers_for_accelerators(self, entry):
        with jax.enable_x64(False):
            value = jax.value_and_grad(lambda *given: run(entry, *given).log_likelihood)
            assert_lowers(value, THETA.astype(np.float32), YS.astype(np.float32), KEYS[0])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "entry", [e for e in FILTERS if e.angles], ids=lambda e: type(e.method).__name__
)
def test_turning_every_angle_turns_the_output(entry):
    def turned(by):
        dynamics = jf.LinearSDE(0.0, 0.1, angles=(0,))
        model = jf.Model(
            jf.Gaussian(by, 0.04), dynamics, jf.LinearObservation(1, 0.04, angles=(0,))
        )
        ys = np.angle(np.exp(1j * (by + np.array([0.1, -0.2, 0.3, 0.2]))))
        return jf.filter(entry.method, model, ys, key=KEYS[0])

    plain, out = turned(0.0), turned(3.1)
    assert np.abs(out.mean).max() <= np.pi
    assert_allclose(np.exp(1j * np.array(out.mean)), np.exp(1j * (np.array(plain.mean) + 3.1)))
    assert_allclose(out.var, plain.var)
    assert_allclose(out.log_likelihood, plain.log_likelihood)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "method",
    [jf.KalmanBucy(), jf.ExtendedKalmanBucy(), jf.GridFilter(41)],
    ids=lambda m: type(m).__name__,
)
def test_second_derivatives(method):
    def total(scale):
        model = jf.Model(
            jf.Gaussian(0.2, scale),
            jf.LinearSDE(-scale, scale),
            jf.Increments(jf.LinearObservation(scale, 1)),
        )
        return jf.filter(method, model, YS[1:2, 0], ts=TS[:1]).log_likelihood

    both = jax.jit(lambda scale: jax.jvp(jax.grad(total), (scale,), (1.0,)))
    assert_allclose(
        both(1.0)[1], central_difference(lambda scale: both(float(scale))[0], 1.0), rtol=1e-6
    )
