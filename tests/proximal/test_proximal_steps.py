"""Each step against its published value, and against a direct minimisation of its objective."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import central_difference
from scipy import linalg, optimize, special

import jaxfilter as jf
from jaxfilter import proximal as px
from jaxfilter.numerics.transport import GridKernel

MEAN, COV = np.array([2.0, -1.0]), np.array([[1, 0.3], [0.3, 0.5]])
START, BOWL = jf.Gaussian(MEAN, COV), np.array([[2, 0.5], [0.5, 1]])
UPPER = np.triu_indices(2)


def bowl(x):
    return x @ BOWL @ x / 2


def misfit(x):
    return (0.7 - x[0]) ** 2 / 0.2


def minimiser(objective, start):
    found = optimize.minimize(objective, start, method="BFGS", jac="3-point", tol=1e-11)
    return found.x


def over_gaussians(half_squared_distance, loss, h, temperature=0.0):
    """The direct minimiser, with a quadrature of its own."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(5)
    white = np.stack(np.meshgrid(nodes, nodes)).reshape(2, -1)
    weights = np.outer(weights, weights).ravel() / weights.sum() ** 2

    def unpack(z):
        root = np.array([[np.exp(z[2]), 0], [z[3], np.exp(z[4])]])
        return z[:2], root

    def objective(z):
        mean, root = unpack(z)
        energy = weights @ [loss(x) for x in mean + (root @ white).T] - temperature * (z[2] + z[4])
        return half_squared_distance(mean, root @ root.T) + h * energy

    mean, root = unpack(minimiser(objective, np.r_[MEAN, 0, 0, 0]))
    return mean, root @ root.T


def wasserstein(mobility):
    white = np.linalg.inv(np.linalg.cholesky(mobility))

    def distance(mean, cov):
        a, b = white @ COV @ white.T, white @ cov @ white.T
        overlap = np.sqrt(np.linalg.eigvals(a @ b).real).sum()
        return (np.sum((white @ (mean - MEAN)) ** 2) + np.trace(a + b) - 2 * overlap) / 2

    return distance


def relative_entropy(mean, cov):
    ratio = np.linalg.solve(COV, cov)
    shift = (mean - MEAN) @ np.linalg.solve(COV, mean - MEAN)
    return (shift + np.trace(ratio) - np.log(np.linalg.det(ratio))) / 2


def split_fisher_rao(mean, cov):
    logs = np.log(linalg.eigvalsh(cov, COV))
    return ((mean - MEAN) @ np.linalg.solve(COV, mean - MEAN) + logs @ logs / 2) / 2


def quartic(x):
    return bowl(x) + x[0] ** 4 / 20 + x[0] * x[1] ** 2 / 10


@pytest.mark.parametrize("loss", [misfit, quartic])
@pytest.mark.parametrize(
    ("metric", "distance", "temperature"),
    [
        (px.KL(), relative_entropy, 0),
        (px.FisherRao(), split_fisher_rao, 0),
        (px.Wasserstein(), wasserstein(np.eye(2)), 0),
        (px.Wasserstein([[1, 0.4], [0.4, 0.5]]), wasserstein([[1, 0.4], [0.4, 0.5]]), 0.5),
    ],
    ids=["KL", "FisherRao", "observer", "JKO"],
)
def test_a_gaussian_step_minimises_its_objective(metric, distance, temperature, loss):
    functional = px.FreeEnergy(loss, temperature) if temperature else px.ExpectedLoss(loss)
    law = px.step(metric, functional, START, 0.1)
    mean, cov = over_gaussians(distance, loss, 0.1, temperature)
    assert_allclose(law.mean, mean, atol=1e-6)
    assert_allclose(law.cov, cov, atol=1e-6)
    moved = distance(np.asarray(law.mean), np.asarray(law.cov)) - distance(MEAN, COV)
    assert functional(law) + moved / 0.1 <= functional(START)


def test_published_gaussian_steps():
    law = px.step(px.Wasserstein(), px.FreeEnergy(lambda x: x**2 / 2), jf.Gaussian(2, 0.25), 0.1)
    assert_allclose([law.mean[0], law.var[0]], [1.818181818, 0.365839336], atol=1e-8)
    law = px.step(px.Wasserstein(), px.FreeEnergy(bowl, 0.5), START, 0.1)
    assert_allclose(law.mean, [1.707779886, -0.986717268], atol=1e-8)
    assert_allclose(law.cov[UPPER], [0.759681551, 0.177122934, 0.481769881], atol=1e-8)
    law = px.step(px.FisherRao(), px.ExpectedLoss(misfit), START, 0.1)
    assert_allclose(law.cov[UPPER], [0.56714329, 0.170142987, 0.461042896], atol=1e-8)
    law = px.step(px.Wasserstein(), px.ExpectedLoss(misfit), START, 0.1)
    assert_allclose(law.cov[UPPER], [0.25, 0.15, 0.5], atol=1e-8)
    law = px.step(px.KL(), px.ExpectedLoss(lambda x: (1 - x) ** 2 / 2e-4), jf.Gaussian(0, 1), 1)
    assert_allclose([law.mean[0], law.var[0]], [0.99990001, 9.999e-5], atol=1e-7)


def test_the_variational_step_under_a_sharp_loss_that_is_not_convex():
    law = px.step(
        px.KL(), px.ExpectedLoss(lambda x: 50 * (4 - x**2) ** 2), jf.Gaussian(1.5, 0.2), 1
    )
    assert_allclose([law.mean[0], law.var[0]], [2, 1 / 1600], rtol=0.01)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "metric", [px.KL(), px.FisherRao(), px.Wasserstein()], ids=lambda m: type(m).__name__
)
def test_derivatives_where_eigenvalues_repeat(metric):
    def total(change):
        matrix = jnp.eye(3) + change * jnp.array([[1, 2, 0], [2, -1, 1], [0, 1, 0.5]])

        def loss(x):
            return x @ matrix @ x / 2

        is_transport = isinstance(metric, px.Wasserstein)
        functional = px.FreeEnergy(loss) if is_transport else px.ExpectedLoss(loss)
        law = px.step(metric, functional, jf.Gaussian(jnp.ones(3), matrix @ matrix), 0.3)
        return jnp.sum(law.cov * jnp.arange(9.0).reshape(3, 3)) + law.mean[0]

    both = jax.jit(lambda x: jax.jvp(jax.value_and_grad(total), (x,), (1.0,)))
    (_, slope), (_, bend) = both(0.0)
    assert_allclose(slope, central_difference(lambda x: both(float(x))[0][0], 0.0), rtol=1e-7)
    assert_allclose(bend, central_difference(lambda x: both(float(x))[0][1], 0.0), rtol=1e-6)


def test_fisher_rao_on_masses():
    start, losses = np.array([0.2, 0.5, 0.3]), np.array([0.0, 1, 3])
    plain = px.step(px.FisherRao(False), px.ExpectedLoss(losses), jf.Categorical(start), 1).probs
    assert_allclose(plain, [0.52161697, 0.40895741, 0.06942562], atol=1e-7)

    def objective(logits, losses):
        probs = special.softmax(logits)
        return 2 * np.arccos(np.sqrt(probs * start).sum()) ** 2 + probs @ losses

    u = losses - start @ losses
    corrected = px.step(px.FisherRao(), px.ExpectedLoss(losses), jf.Categorical(start), 1).probs
    for found, given_losses in [(plain, losses), (corrected, u + u**2 / 4)]:
        direct = minimiser(lambda z, v=given_losses: objective(z, v), np.zeros(3))
        assert_allclose(found, special.softmax(direct), atol=1e-7)


@pytest.mark.parametrize(
    ("metric", "on_grid", "variance"),
    [
        (px.KL(), True, 1 / 2),
        (px.FisherRao(False), True, 2 / 3),
        (px.FisherRao(False), False, 2 / 3),
        (px.FisherRao(), True, 1 / 2),
    ],
)
def test_only_the_corrected_distance_has_the_right_limit_on_noisy_data(metric, on_grid, variance):
    x = np.linspace(-8, 8, 161)
    start = jf.GridDensity(x, np.exp(-(x**2) / 2)) if on_grid else jf.Gaussian(0.0, [[1.0]])

    def update(law, y):
        return px.step(metric, px.ExpectedLoss(lambda x: (y - x) ** 2 / 2), law, 1 / 400), None

    ys = 1 + 20.0 * (-1) ** np.arange(1, 401)
    law, _ = jax.lax.scan(update, update(start, ys[0])[0], ys[1:])
    assert_allclose(law.var, variance, atol=2e-4)


@given(st.integers(0, 2**32 - 1), st.floats(1e-3, 30))
def test_a_chain_stays_on_the_simplex_and_minimises_its_objective(seed, h):
    rng = np.random.default_rng(seed)
    flux, settled = rng.random((4, 4)), rng.dirichlet(5 * np.ones(4))
    rates = (flux + flux.T) / settled[:, None]
    rates -= np.diag(rates.sum(1))
    start = rng.dirichlet(np.ones(4))
    found = px.step(px.L2(), px.Dirichlet(rates), jf.Categorical(start), h).probs

    def objective(p):
        gaps = (p / settled)[:, None] - (p / settled)[None, :]
        return ((p - start) ** 2 / settled).sum() / 2 + h / 4 * (settled @ (rates * gaps**2)).sum()

    assert found.min() >= 0
    assert_allclose(jax.grad(objective)(found), 0, atol=1e-9)


def test_the_heat_equation():
    x = 2 * np.pi * np.arange(64) / 64 - np.pi
    ring = jf.GridDensity(x, 1 + np.cos(x), angles=[0])
    path = px.descend(px.L2(), px.Dirichlet(), ring, 0.1, 10)
    assert_allclose(path.density[-1], 1 + 0.3858248254 * np.cos(x), atol=1e-9)

    # Between walls, against the least-squares form of the objective with trapezoid weights.
    x, start = np.linspace(0, 1, 9), np.arange(9.0) ** 2
    cells, slopes = np.r_[0.5, np.ones(7), 0.5] / 8, 8 * np.diff(np.eye(9), axis=0)
    direct = np.linalg.solve(np.diag(cells) + 0.05 * slopes.T @ slopes / 8, cells * start)
    plane = jf.GridDensity((x, x[:3]), np.outer(start, np.ones(3)))
    assert_allclose(px.step(px.L2(), px.Dirichlet(), plane, 0.05).density[:, 1], direct)


class TestEuclidean:
    def test_the_step_is_implicit_euler(self):
        def phi(x):
            return jnp.sum(jnp.cosh(x)) + 500 * (x[0] - x[1]) ** 2

        x = px.step(px.Euclidean(), phi, MEAN, 0.7)
        assert_allclose(x + 0.7 * jax.grad(phi)(x), MEAN, atol=1e-8)

    def test_it_agrees_with_explicit_descent_to_second_order(self):
        def gap(h):
            return np.linalg.norm(px.step(px.Euclidean(), bowl, MEAN, h) - MEAN + h * BOWL @ MEAN)

        assert_allclose(gap(2e-3) / gap(1e-3), 4, rtol=0.01)

    def test_a_constraint_and_a_kink(self):
        box = px.Projection(lambda x: jnp.clip(x, -0.5, 1))
        found = px.step(px.Euclidean(), px.Penalised(bowl, box), MEAN, 0.6)
        matrix = linalg.cholesky(np.eye(2) + 0.6 * BOWL)
        direct = optimize.lsq_linear(matrix, linalg.solve(matrix.T, MEAN), (-0.5, 1), "bvls").x
        assert_allclose(found, direct, atol=1e-9)
        # Only the first component survives, and it solves x + h (2x + weight) = 2.
        found = px.step(px.Euclidean(), px.Penalised(bowl, px.L1(3.0)), MEAN, 0.5)
        assert_allclose(found, [0.25, 0], atol=1e-9)

    def test_descent_rates(self):
        steps, h = np.arange(1, 41), 0.3
        path = px.descend(px.Euclidean(), bowl, MEAN, h, 40)
        rate = np.linalg.norm(path[-1]) / np.linalg.norm(path[-2])
        assert_allclose(rate, 1 / (1 + h * np.linalg.eigvalsh(BOWL)[0]), rtol=1e-6)
        # Convex but flat: the excess is at most |x₀ - x*|² / 2kh, and falls at every step.
        path = px.descend(px.Euclidean(), lambda x: jnp.sum(x**4), MEAN, h, 40)
        values = np.sum(path**4, axis=1)
        assert np.all(values <= MEAN @ MEAN / (2 * steps * h))
        assert np.all(np.diff(values) + np.sum(np.diff(path, axis=0) ** 2, axis=1) / (2 * h) <= 0)
        # A sharp minimum is reached in finitely many.
        path = px.descend(px.Euclidean(), px.Penalised(None, px.L1()), MEAN, h, 40)
        assert_allclose(
            path, np.sign(MEAN) * np.maximum(np.abs(MEAN) - h * steps[:, None], 0), atol=1e-12
        )

    def test_gradients_pass_through_the_minimum(self):
        def first(theta):
            functional = px.Penalised(lambda x: theta[0] * quartic(x), px.L1(theta[1]))
            return px.step(px.Euclidean(), functional, theta[2] * MEAN, theta[3])[0]

        theta = np.array([1, 0.2, 1, 0.5])
        assert_allclose(
            jax.grad(first)(theta), central_difference(jax.jit(first), theta), atol=1e-6
        )

    @pytest.mark.parametrize("phi", [lambda x: 9 * jnp.abs(x).sum(), lambda x: -(x @ x)])
    def test_a_step_that_cannot_be_solved_is_refused(self, phi):
        with pytest.raises(jf.FilterError, match="NO_MINIMUM"):
            px.step(px.Euclidean(), phi, MEAN, 1.0)


def ornstein_uhlenbeck(metric, n=281):
    x = np.linspace(-7, 7, n)
    start = jf.GridDensity(x, np.exp(-2 * (x - 1) ** 2))
    return px.descend(metric, px.FreeEnergy(lambda x: x**2 / 2), start, 0.01, 100)


class TestEntropic:
    @pytest.mark.parametrize(
        ("metric", "variance"),
        [
            (px.Entropic(), 0.901780),
            (px.Entropic(0.25), 0.896204),
            (px.Entropic(2.5), 0.931681),
        ],
    )
    def test_published_values(self, metric, variance):
        path = ornstein_uhlenbeck(metric)
        assert_allclose(path.var[-1], variance, atol=1e-5)
        if metric.regularisation is None:
            assert_allclose(path.mean[-1], 0.369711, atol=1e-5)

    def test_the_published_step_overheats(self):
        # This law reaches the edges, where the published grid has whole cells.
        x, metric = jnp.linspace(-7, 7, 281), px.Entropic(2.5, corrected=False)
        kernel, start = GridKernel.of((x / 0.05**0.5,)), jax.nn.softmax(-2 * (x - 1) ** 2)
        masses = jax.lax.fori_loop(
            0, 100, lambda _, masses: metric.transport(kernel, x**2 / 2, 0, masses).end, start
        )
        assert_allclose(masses @ x**2 - (masses @ x) ** 2, 3.056185, atol=1e-5)

    def test_a_grid_that_would_freeze_is_refused(self):
        with pytest.raises(jf.FilterError, match="FROZEN.*Raise `n`"):
            ornstein_uhlenbeck(px.Entropic(), 26)

    @pytest.mark.parametrize("ratio", [None, 0.7, 2.0, 30.0])
    def test_the_step_minimises_its_objective(self, ratio):
        axes, theta, h = (np.linspace(-1, 1, 4), np.linspace(0, 1, 3)), 0.8, 0.4
        start = jf.GridDensity(axes, np.random.default_rng(0).random((4, 3)))
        found = px.step(px.Entropic(ratio), px.FreeEnergy(quartic, theta), start, h).weights
        nodes, volumes = np.asarray(start.nodes), np.ravel(start.volumes)
        costs, energies = ((nodes[:, None] - nodes) ** 2).sum(-1) / 2, quartic_at(nodes)
        eps = 2 * theta * h * (ratio or 1)

        def plan_of(logits):
            return start.weights[:, None] * jax.nn.softmax(logits.reshape(12, 12))

        @jax.jit
        @jax.value_and_grad
        def objective(logits):
            plan, masses = plan_of(logits), plan_of(logits).sum(0)
            entropy = (theta - eps / (2 * h)) * jnp.log(masses / volumes)
            moving = jnp.sum(plan * (costs + eps * jnp.log(plan / volumes)))
            return moving + h * masses @ (energies + entropy)

        direct = optimize.minimize(objective, np.zeros(144), jac=True, method="BFGS", tol=1e-10).x
        assert_allclose(found, plan_of(direct).sum(0), atol=1e-7)

    @pytest.mark.parametrize("on_grid", [True, False])
    def test_gradients_through_the_fixed_point(self, on_grid):
        x = np.linspace(-3, 3, 48)

        @jax.jit
        def variance(theta):
            logs = -theta[0] * x**2
            start = jf.GridDensity(x, jnp.exp(logs)) if on_grid else jf.Particles(x, logs)
            energy = px.FreeEnergy(lambda x: theta[1] * x**4, theta[2])
            return px.step(px.Entropic(theta[3]), energy, start, theta[4]).var[0]

        theta = np.array([2, 0.0, 0.8, 0.5, 0.1])
        assert_allclose(jax.grad(variance)(theta), central_difference(variance, theta), atol=1e-7)

    def test_a_law_far_up_its_potential(self):
        x = np.linspace(-1, 60, 600)
        start = jf.GridDensity((x, x[:40]), np.outer(np.exp(-((x - 55) ** 2)), np.ones(40)))
        law = px.step(px.Entropic(), px.FreeEnergy(lambda x: x[0] ** 2 / 2), start, 0.02)
        assert_allclose(law.mean[0], 55 / 1.02, rtol=1e-9)


def quartic_at(nodes):
    return np.array([quartic(x) for x in nodes])


def test_the_frames_that_make_a_gradient_flow():
    matrix, diffusion = np.array([[0, 1.0], [-2, -1]]), np.array([0, 1.0])
    settled = np.diag([0.25, 0.5])
    even = px.equipartition(matrix, diffusion)
    assert_allclose(even.temperature, 0.375)
    for t, frame in [(0, even), (0.7, px.symmetrisation(matrix, diffusion, 0.7))]:
        to = np.asarray(frame.transform)
        assert_allclose(to @ settled @ to.T, 0.375 * np.eye(2), atol=1e-12)
        assert_allclose(to @ np.diag(diffusion) @ to.T, 0.75 * frame.mobility, atol=1e-12)
        turning = jax.jacfwd(lambda t: px.symmetrisation(matrix, diffusion, t).transform)(0.7)
        moving = to @ matrix + (turning if t else 0)
        assert_allclose(moving, frame.matrix @ to, atol=1e-8)
    for refused in [(-matrix, diffusion), (-np.eye(2), diffusion)]:
        with pytest.raises(jf.FilterError, match="NOT_STATIONARY"):
            px.equipartition(*refused)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((px.KL, px.ExpectedLoss(misfit), START, 1), TypeError, "not called"),
        ((px.KL(), misfit, START, 1), TypeError, "KL takes ExpectedLoss"),
        ((px.Entropic(), px.FreeEnergy(bowl), START, 1), TypeError, "GridDensity or Particles"),
        ((px.KL(), px.ExpectedLoss(lambda x: x), START, 1), ValueError, "one number"),
        ((px.KL(), px.ExpectedLoss([1, 2]), jf.Categorical([1]), 1), ValueError, "1 nodes"),
        ((px.Euclidean(), bowl, MEAN, -1), ValueError, "`h` must be positive"),
        ((px.Euclidean(), bowl, MEAN, jnp.array(-1.0)), jf.FilterError, "INVALID_SETTING"),
        ((px.Wasserstein(), px.FreeEnergy(lambda x: -x @ x), START, 1), jf.FilterError, "NO_MIN"),
        ((px.L2(), px.Dirichlet(), jf.GridDensity([0, 1, 3], [1, 1, 1]), 1), ValueError, "UNEVEN"),
        (
            (px.Entropic(), px.FreeEnergy(jnp.sum), jf.Particles(np.eye(3)), 1),
            ValueError,
            "diverges",
        ),
    ],
)
def test_bad_arguments_are_named(arguments, error, words):
    with pytest.raises(error, match=words):
        px.step(*arguments)
