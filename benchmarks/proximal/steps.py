"""One entropic step, by the public call and built from ott-jax."""

import jax
import jax.numpy as jnp
import numpy as np
from ott.geometry import grid, pointcloud

import jaxfilter as jf
from jaxfilter.filters.proximal.entropic import Layout, landing

from ..tables import header, ms, row, timed

THETA = 0.5


def potential(x):
    return (x[0] ** 2 - 1) ** 2 / 4 + (x[1] - x[0] / 2) ** 2 / 2


def log_sums(geometry, eps):
    """The reduction over targets (axis 1) or sources (axis 0), in the log domain."""

    def reduce(values, axis):
        pair = (2 * eps * values, jnp.zeros_like(values))
        sums, _ = geometry.apply_lse_kernel(*pair[:: 1 - 2 * axis], 2 * eps, axis=axis)
        return sums / (2 * eps)

    return reduce


def plain_sums(geometry, eps):
    """The same by products, which is faster on a grid but underflows on a steep potential."""

    def reduce(values, axis):
        top = values.max()
        return top + jnp.log(geometry.apply_kernel(jnp.exp(values - top), 2 * eps, axis=axis))

    return reduce


def entropic(reduce, logs, energies, log_volumes, ratio):
    def arriving(g):
        return reduce(logs - reduce(log_volumes + g, 1), 0)

    def iterate(state):
        g = -(energies + (1 - ratio) * arriving(state[0])) / (1 + ratio)
        return g, jnp.max(jnp.abs(g - state[0]) / (1 + jnp.abs(g)))

    g = -energies / 2
    if ratio != 1:
        tol = np.finfo(float).eps ** 0.7
        g, _ = jax.lax.while_loop(lambda state: state[1] > tol, iterate, (g, 1.0))
    return jnp.exp(log_volumes + g + arriving(g))


def on_grid(law, h, ratio, sums):
    eps, energies = 2 * THETA * h * ratio, jax.vmap(potential)(law.nodes) / THETA
    reduce = sums(grid.Grid(x=list(law.axes), epsilon=2 * eps), eps)
    return entropic(reduce, jnp.log(law.weights), energies, jnp.log(law.volumes.ravel()), ratio)


def on_cloud(law, h, ratio, sums):
    slopes = jax.vmap(jax.grad(potential), 1, 1)
    ahead = landing(lambda columns: -h * slopes(columns), law.points.T, law.weights)
    nodes = Layout.around(ahead, law.weights, 2 * THETA * h * jnp.eye(2), len(law.points))
    eps, energies = 2 * THETA * h * ratio, jax.vmap(potential, 1)(nodes.columns) / THETA
    reduce = sums(pointcloud.PointCloud(law.points, nodes.columns.T, epsilon=2 * eps), eps)
    return entropic(reduce, jnp.log(law.weights), energies, nodes.log_volumes, ratio)


def run(rng):
    header(
        "Nodes",
        "Regularisation",
        "jaxfilter, ms",
        "ott-jax, ms",
        "Ratio",
        "By products, ms",
        "Ratio",
    )
    energy, centre = jf.proximal.FreeEnergy(potential, THETA), rng.normal(size=2) / 4

    def grid_law(n):
        x = np.linspace(-4, 4, n)
        return jf.GridDensity((x, x), np.outer(*np.exp(-((x - centre[:, None]) ** 2))))

    def cloud_law(n):
        return jf.Particles(centre + rng.normal(size=(n, 2)) / 2)

    for name, law, build, h, ratio in [
        ("32 × 32", grid_law(32), on_grid, 0.1, 1),
        ("128 × 128", grid_law(128), on_grid, 0.01, 1),
        ("128 × 128", grid_law(128), on_grid, 0.01, 0.5),
        ("512 points", cloud_law(512), on_cloud, 0.02, 1),
        ("4,096 points", cloud_law(4096), on_cloud, 0.01, 1),
        ("4,096 points", cloud_law(4096), on_cloud, 0.01, 0.5),
    ]:
        metric = jf.proximal.Entropic(None if ratio == 1 else ratio)
        peer = jax.jit(build, static_argnums=(2, 3))
        calls = [
            lambda metric=metric, law=law, h=h: jf.proximal.step(metric, energy, law, h),
            *(jax.tree_util.Partial(peer, law, h, ratio, sums) for sums in (log_sums, plain_sums)),
        ]
        for call in calls[1:]:
            if not np.abs(call() - calls[0]().weights).sum() < 1e-8:
                raise SystemExit(f"{name}: the answers differ.")
        ours, logs, plain = timed(*calls, rounds=2)
        ratios = f"{logs / ours:.1f}×", f"{plain / ours:.1f}×"
        row(name, ratio, ms(ours), ms(logs), ratios[0], ms(plain), ratios[1])
