"""The proximal filters on grids, clouds and chains, against exact filters of the same samples."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, special

import jaxfilter as jf
from jaxfilter import proximal as px


def times(h, end=2.0):
    return h * np.arange(1, round(end / h) + 1)


def ornstein_uhlenbeck(dt=0.01):
    sensor = jf.Increments(jf.LinearObservation(1, 0.25))
    return jf.Model(jf.Gaussian(1, 0.25), jf.SDE(_pull, 2**0.5, dt=dt), sensor)


def _pull(x, t, u):
    return -x


well = functools.partial(jf.zoo.double_well, 1, 0.5**0.5, prior_variance=0.25)
# The model, its bounds and nodes, its noise variance, and the published errors of a grid and cloud.
CASES = {
    "OU": (ornstein_uhlenbeck, 7, 100, 0.25, [1.3e-3, 1.5e-3], [1.1e-3, 1.5e-3]),
    "Benes": (jf.zoo.benes, 12, 242, 1, [1.1e-7, 9e-8], [1e-3 / 3, 1e-3 / 3]),
    "well": (
        functools.partial(well, noise_variance=0.25),
        3,
        86,
        0.25,
        [1.3e-3, 3.3e-3],
        [1.3e-3, 2.6e-3],
    ),
    "squared": (
        functools.partial(well, noise_variance=0.1, prior_mean=0.2, squared=True),
        *(3, 86, 0.1, [4.1e-4, 2.4e-3], [1.9e-4, 2.4e-3]),
    ),
}


def reference(name, ys, h):
    """Means and variances after an exact move and then Bayes' rule, on 801 nodes."""
    make, reach, _, noise, *_ = CASES[name]
    model, x = make(), np.linspace(-reach, reach, 801)
    energy = {"OU": x**2 / 2, "Benes": -np.log(np.cosh(x))}.get(name, x**4 / 4 - x**2 / 2)
    theta = {"OU": 1, "Benes": 0.5}.get(name, 0.25)
    if name == "Benes":
        move = special.softmax(-((x[:, None] - x) ** 2) / (2 * h) - energy, axis=1)
    else:
        rates = theta / (x[1] - x[0]) ** 2 * np.exp((energy[:, None] - energy) / (2 * theta))
        rates *= np.eye(801, k=1) + np.eye(801, k=-1)
        move = linalg.expm(h * (rates - np.diag(rates.sum(1))))
    masses, signal = np.exp(jax.vmap(model.prior.log_prob)(x)), x**2 if name == "squared" else x
    masses, rows = np.tile(masses, (len(ys), 1)), []
    for y in np.asarray(ys).reshape(len(ys), -1).T:
        masses = masses @ move * np.exp((y[:, None] - h * signal / 2) * signal / noise)
        masses /= masses.sum(1, keepdims=True)
        rows.append([masses @ x, masses @ x**2 - (masses @ x) ** 2])
    return np.transpose(rows, (1, 2, 0))


def errors(method, name, h=0.01, paths=16):
    keys, ts = jax.random.split(jax.random.key(5), paths), times(0.005)
    ys = jax.vmap(lambda key: jf.simulate(CASES[name][0](dt=0.005), ts=ts, key=key)[1])(keys)
    ys = ys.reshape(paths, round(2 / h), -1).sum(axis=2)
    outs = [jf.filter(method, CASES[name][0](dt=h), y, ts=times(h)) for y in ys]
    mean, var = reference(name, ys, h)
    misses = [[o.mean[:, 0] for o in outs] - mean, [o.var[:, 0] for o in outs] / var - 1]
    return np.sqrt(np.mean(np.square(misses), axis=(1, 2)))


@pytest.mark.parametrize("name", CASES)
def test_the_published_accuracy(name):
    _, reach, n, _, on_grid, on_cloud = CASES[name]
    assert np.all(errors(jf.ProximalGrid(n, (-reach, reach)), name) < 3 * np.array(on_grid))
    assert np.all(errors(jf.ProximalCloud(256), name, paths=6) < 3 * np.array(on_cloud))


def test_the_published_accuracy_of_the_other_updates():
    method = jf.ProximalGrid(86, (-3, 3), px.FisherRao())
    assert np.all(errors(method, "well") < 3 * np.array([7.6e-3, 1.1e-2]))
    assert np.all(errors(jf.ProximalGaussian(), "OU") < 3 * np.array([3.3e-4, 9.9e-4]))
    assert np.all(errors(jf.ProximalGaussian(), "squared") < 3 * np.array([0.2, 0.49]))


@pytest.mark.parametrize(
    ("name", "truth"),
    [("OU", [0.720808, 0.495010]), ("Benes", [1.553644, 1.476698]), ("well", [0.895471, 0.148133])],
)
def test_an_alternating_path(name, truth):
    make, reach, n, noise, *_ = CASES[name]
    ys = 0.01 * (1 + (-1) ** np.arange(1, 201) * np.sqrt(noise / 0.01))
    for method in jf.ProximalGrid(n, (-reach, reach)), jf.ProximalGrid(), jf.ProximalCloud():
        exact = name == "Benes" and isinstance(method, jf.ProximalGrid) and method.n
        out = jf.filter(method, make(), ys, ts=times(0.01))
        assert_allclose([out.mean[-1, 0], out.var[-1, 0]], truth, atol=1e-6 if exact else 3e-3)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["OU", "well", "squared"])
def test_the_error_halves_with_the_step_on_grids_sized_for_it(name):
    method = jf.ProximalGrid(bounds=(-CASES[name][1], CASES[name][1]))
    found = np.array([errors(method, name, h) for h in (0.04, 0.02, 0.01, 0.005)])
    assert_allclose(found[:-1] / found[1:], 2, atol=0.2)


def swirl(h):
    matrix = np.array([[-1, 2.0], [-2, -2]])
    system = jf.Gaussian([1.0, 0], 0.25), jf.SDE(lambda x, t, u: matrix @ x, 1.0, dt=h)
    exact = jf.propagate(jf.Kalman(), (system[0], jf.LinearSDE(matrix, 1.0)), [1.0], save=COV)
    return system, exact.cov[0]


COV = jf.Save(cov=True)


def test_a_drift_that_is_no_gradient():
    def error(method, h):
        system, exact = swirl(h)
        return np.linalg.norm(jf.propagate(method, system, [1.0], save=COV).cov[0] - exact)

    found = [error(jf.ProximalGrid(n, (-3.5, 3.5)), h) for n, h in [(37, 0.04), (51, 0.02)]]
    # The cloud takes the published step. The grid moves one axis at a time, and errs less here.
    assert_allclose(error(jf.ProximalCloud(512), 0.04), 1.41e-2, rtol=0.1)
    assert np.all(np.less(found, [1.41e-2, 7.2e-3]))
    assert_allclose(found[0] / found[1], 2, atol=0.2)
    assert error(jf.ProximalCloud(512), 0.02) < 0.08 * np.linalg.norm(swirl(0.02)[1])


@pytest.mark.parametrize("method", [jf.ProximalGrid(), jf.ProximalCloud()], ids=["grid", "cloud"])
def test_correlated_noise_is_whitened(method):
    diffusion = np.array([[1, 0], [1.8, 0.9]])
    matrix = -diffusion @ diffusion.T @ np.array([[0.5, -0.1], [-0.1, 0.1]])
    prior = jf.Gaussian([1.0, -1], [[0.5, 0.4], [0.4, 1]])
    sensor = jf.LinearObservation([[1.0, -0.3]], 1)
    data = {"ys": [0.5, 1.5], "ts": [0.2, 0.4], "t0": 0, "save": COV}
    exact = jf.filter(jf.Kalman(), jf.Model(prior, jf.LinearSDE(matrix, diffusion), sensor), **data)
    dynamics = jf.SDE(lambda x, t, u: matrix @ x, diffusion, dt=0.05)
    out = jf.filter(method, jf.Model(prior, dynamics, sensor), **data)
    assert_allclose(out.mean, exact.mean, atol=0.01)
    assert_allclose(out.cov, exact.cov, atol=0.02)


def test_three_dimensions():
    system = jf.Gaussian([0.5, 0, -0.5], 0.3), jf.SDE(_pull, [1.0, 0.8, 1.2], dt=0.1)
    out = jf.propagate(jf.ProximalGrid(bounds=(-5, 5)), system, [0.5])
    # For this drift a step is implicit Euler, with its noise shrunk once.
    var = np.full(3, 0.3)
    for _ in range(5):
        var = var / 1.1**2 + 0.1 * np.array([1, 0.64, 1.44]) / 1.1
    assert_allclose(out.mean[0], np.array([0.5, 0, -0.5]) / 1.1**5, atol=1e-6)
    assert_allclose(out.var[0], var, rtol=1e-6)


@pytest.mark.parametrize(
    "method",
    [
        jf.ProximalGrid(bounds=(-3, 3)),
        jf.ProximalCloud(),
        jf.ProximalGrid(200, (-3, 3), transport=px.Entropic(0.5)),
    ],
    ids=["grid", "cloud", "iterated"],
)
def test_the_free_energy_falls_to_that_of_the_stationary_law(method):
    out = jf.propagate(method, well(), times(0.5, 8))
    energies, x = np.asarray(out.diagnostics["free_energy"]), np.linspace(-4, 4, 2001)
    assert np.all(np.diff(energies[:8]) < 0)
    lowest = -np.log(np.trapezoid(np.exp(2 * x**2 - x**4), x)) / 4
    assert_allclose(energies[-1], lowest, atol=1e-4)
    assert_allclose(out.var[-1], 0.833, atol=5e-3)


@pytest.mark.parametrize("size", [1, 2])
def test_a_drift_with_a_jump(size):
    system = (
        jf.Gaussian(np.full(size, 0.3), 0.3),
        jf.SDE(lambda x, t, u: -jnp.sign(x), 1.0, dt=0.02),
    )
    out = jf.propagate(jf.ProximalGrid(bounds=(-5, 5)), system, [1.0])
    exact = jf.propagate(jf.GridFilter(801 // size**2, (-5, 5)), system, [1.0])
    assert_allclose(out.mean, exact.mean, atol=0.01)
    assert_allclose(out.var, exact.var, rtol=0.04)


@pytest.mark.parametrize("method", [jf.ProximalGrid(), jf.ProximalCloud()], ids=["grid", "cloud"])
def test_irregular_gaps_repeated_times_and_a_known_start(method):
    rng, sensor = np.random.default_rng(0), jf.LinearObservation(1, 0.5)
    gaps = np.r_[0.3, rng.exponential(0.1, 30), 0, 1e-9, 0.2]
    data = {"ys": rng.normal(size=34), "ts": np.cumsum(gaps), "t0": 0}
    out = jf.filter(
        method, jf.Model(jf.Gaussian(1, 0), jf.SDE(_pull, 1.0, dt=0.02), sensor), **data
    )
    exact = jf.filter(jf.Kalman(), jf.Model(jf.Gaussian(1, 0), jf.LinearSDE(-1, 1), sensor), **data)
    assert_allclose(out.mean, exact.mean, atol=0.01)
    assert_allclose(out.var, exact.var, rtol=0.03)


def test_sizes_follow_the_step_and_survive_resuming():
    def nodes(method, dt, **options):
        out = jf.filter(method, well(dt=dt), [0.0], ts=options.pop("ts", [0.04]), **options)
        return out, jax.tree.leaves(out.state.carry)[0].size

    grid = jf.ProximalGrid(bounds=(-3, 3))
    # 6 √(1 / 2θh + h / R), and 12 σ / √(2θh) with σ² = 0.25 + 0.02, rounded up.
    assert [nodes(grid, dt)[1] for dt in (0.01, 0.0025)] == [88, 176]
    assert [nodes(jf.ProximalCloud(), dt)[1] for dt in (0.01, 0.0004)] == [256, 512]
    for method in grid, jf.ProximalCloud():
        first, size = nodes(method, 0.0004)
        assert nodes(method, 0.01, ts=[0.08], state=first.state)[1] == size


@pytest.mark.parametrize(
    ("method", "model", "words"),
    [
        (jf.ProximalGrid(26, (-7, 7)), ornstein_uhlenbeck(), "FROZEN.*Raise `n`"),
        (jf.ProximalCloud(16), ornstein_uhlenbeck(), "FROZEN"),
        (jf.ProximalGrid(bounds=(-1, 1)), ornstein_uhlenbeck(), "AT_BOUNDARY"),
        (jf.ProximalGrid(), ornstein_uhlenbeck(1e-6), "Narrow `bounds`"),
        (jf.ProximalCloud(), ornstein_uhlenbeck(1e-8), "Lengthen `dt`"),
        (jf.ProximalGrid(transport=px.Entropic(9)), ornstein_uhlenbeck(), "INVALID_SETTING"),
        (jf.ProximalGrid(), jf.zoo.oscillator(), "SINGULAR_NOISE"),
        (jf.ProximalCloud(), jf.zoo.oscillator(), "SINGULAR_NOISE"),
        (jf.ProximalCloud(), jf.zoo.mars_entry(), "needs noise"),
        (jf.ProximalCloud(), (jf.Gaussian(np.zeros(3), 1), jf.LinearSDE(-1, 1)), "BranchingFilter"),
        (jf.ProximalGrid(), (jf.Gaussian(0, 1), jf.SDE(_pull, _pull, dt=0.1)), "on the state"),
    ],
)
def test_settings_that_fail_are_refused_with_a_remedy(method, model, words):
    with pytest.raises((ValueError, TypeError), match=words):
        jf.propagate(method, model, [0.1])


@pytest.mark.parametrize("method", [jf.ProximalGrid(64), jf.ProximalCloud()], ids=["grid", "cloud"])
def test_data_that_the_nodes_cannot_hold_have_a_status(method):
    for noise, y in [(1e-5, 0.3), (0.5, 30.0)]:
        model = jf.Model(jf.Gaussian(0, 1), jf.LinearSDE(0, 1), jf.LinearObservation(1, noise))
        with pytest.raises(jf.FilterError, match="UNRESOLVED|AT_BOUNDARY"):
            jf.filter(method, model, [np.nan, y])


class TestWonham:
    rates, levels = (
        np.array([[-1, 0.7, 0.3], [0.2, -0.6, 0.4], [1, 0.5, -1.5]]),
        np.array([-1, 0, 1.0]),
    )
    model = jf.zoo.hidden_markov(rates, 2 * levels, np.full(3, 1 / 3))

    def test_the_published_step(self):
        law = px.step(px.L2(), px.Dirichlet(self.rates), self.model.prior, 0.1)
        law = px.step(px.KL(), px.ExpectedLoss(2 * (0.5 - self.levels) ** 2), law, 0.1)
        assert_allclose(law.probs, [0.25471164, 0.39545454, 0.34983382], atol=1e-7)

    def test_the_filter_is_that_step_and_converges_at_first_order(self):
        keys, ts = jax.random.split(jax.random.key(1), 64), times(1 / 3200, 1)
        fine = jax.vmap(lambda key: jf.simulate(self.model, ts=ts, key=key)[1])(keys)

        def last(method, h):
            ys = fine.reshape(64, round(1 / h), -1).sum(axis=2)
            return jax.vmap(lambda y: jf.filter(method, self.model, y, ts=times(h, 1)).probs[-1])(
                ys
            )

        exact = last(jf.Wonham(), 1 / 3200)
        misses = np.array([last(jf.ProximalWonham(), h) - exact for h in (0.02, 0.01)])
        assert_allclose(np.sqrt((misses**2).sum(2).mean(1)), [1e-2, 5e-3], rtol=0.3)
        law = px.step(px.L2(), px.Dirichlet(self.rates), self.model.prior, 0.01)
        law = px.step(px.KL(), px.ExpectedLoss(2 * (0.5 - self.levels) ** 2), law, 0.01)
        out = jf.filter(jf.ProximalWonham(), self.model, [0.01], ts=[0.01])
        assert_allclose(out.probs[0], law.probs, rtol=1e-12)
