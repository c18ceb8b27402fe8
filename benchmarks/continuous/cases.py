"""Each method at two sizes: ours, the NumPy version, and the system that they filter."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jaxfilter as jf

from . import deterministic, particles, proximal
from .systems import chain, diffusion


class Case(NamedTuple):
    """`tolerance` bounds the RMS difference of the means and variances, each on its scale."""

    name: str
    size: str
    method: jf.AbstractFilter
    baseline: Callable
    system: Callable
    tolerance: float


def cases(rng):
    def stream():
        # One for each use, so that how often an earlier row was timed does not change the data.
        return rng.spawn(1)[0]

    def fixed(name, size, method, baseline, d, length=1000, kind="well", tolerance=1e-3, **options):
        system = partial(diffusion, d, length, stream(), kind)
        return Case(name, size, method, partial(baseline, **options), system, tolerance)

    def sampled(name, method, baseline, d, length, **options):
        n, baseline = method.n, partial(baseline, n=method.n, rng=stream(), **options)
        return fixed(
            name, f"N={n:,}, d={d}", method, baseline, d, length, tolerance=min(15 / n**0.5, 0.4)
        )

    for d in (2, 16):
        yield fixed(
            "KalmanBucy", f"d={d}", jf.KalmanBucy(), deterministic.split_kalman, d, kind="linear"
        )
    for d in (1, 4):
        yield fixed("Benes", f"d={d}", jf.Benes(), deterministic.split_kalman, d, kind="benes")
    for k in (4, 64):
        yield Case(
            "Wonham",
            f"{k} states",
            jf.Wonham(),
            deterministic.wonham,
            partial(chain, k, 10_000, stream()),
            1e-9,
        )
    for d in (2, 16):
        yield fixed(
            "ExtendedKalmanBucy", f"d={d}", jf.ExtendedKalmanBucy(), deterministic.extended, d
        )
    for d, n in [(1, 128), (2, 48)]:
        yield fixed(
            "FittedBenes", f"d={d}", jf.FittedBenes(), deterministic.fitted_benes, d, 300, n=n
        )
    for d, order in [(1, 20), (4, 4)]:
        method = jf.AssumedDensityFilter()
        yield fixed(
            "AssumedDensityFilter", f"d={d}", method, deterministic.assumed_density, d, order=order
        )
    for d, n in [(1, 96), (2, 41)]:
        method, baseline = jf.ProjectionFilter(), deterministic.projection
        yield fixed(
            "ProjectionFilter", f"d={d}", method, baseline, d, 300, tolerance=0.01, n=n, reach=6
        )
    for d, n in [(1, 48), (2, 20)]:
        method, size = jf.SpectralFilter(n, 0, 0.7), " × ".join([str(n)] * d)
        yield fixed("SpectralFilter", size, method, deterministic.spectral, d, count=n, scale=0.7)
    for d, n, length in [(1, 401, 1000), (2, 200, 100)]:
        method, size = jf.GridFilter(n, (-7, 7)), " × ".join([str(n)] * d)
        yield fixed("GridFilter", size, method, deterministic.grid, d, length, n=n, reach=7)

    for d in (2, 16):
        method = jf.ProximalGaussian()
        yield fixed(
            "ProximalGaussian",
            f"d={d}",
            method,
            proximal.gaussian,
            d,
            kind="linear",
            tolerance=0.01,
        )
    for k in (4, 64):
        system = partial(chain, k, 10_000, stream())
        yield Case(
            "ProximalWonham", f"{k} states", jf.ProximalWonham(), proximal.wonham, system, 1e-9
        )
    for n in (256, 1024):
        method = jf.ProximalGrid(n, (-7, 7))
        yield fixed("ProximalGrid", f"{n:,}", method, proximal.grid, 1, n=n, reach=7)
    for n, length in [(256, 300), (2048, 10)]:
        yield fixed(
            "ProximalCloud", f"N={n:,}", jf.ProximalCloud(n), proximal.cloud, 1, length, n=n
        )

    sizes, schemes = [(1000, 1, 500), (100_000, 2, 50)], jf.resampling
    for name, ours, theirs, threshold in [
        ("default", schemes.tree, particles.tree, 0.5),
        ("tree at every step", schemes.tree, particles.tree, 1),
        ("mean field at every step", schemes.mean_field, particles.mean_field, 1),
        (
            "random population at every step",
            schemes.RandomPopulation(),
            particles.random_population,
            1,
        ),
    ]:
        for n, d, length in sizes:
            method = jf.BranchingFilter(n, ours, threshold)
            yield sampled(
                f"BranchingFilter, {name}",
                method,
                particles.branching,
                d,
                length,
                select=theirs,
                threshold=threshold,
            )
    for maker, select, threshold in [
        (jf.RobustParticleFilter, particles.tree, 0.5),
        (jf.MoranFilter, particles.moran, 1),
    ]:
        for n, d, length in sizes:
            yield sampled(
                maker.__name__,
                maker(n),
                particles.robust,
                d,
                length,
                select=select,
                threshold=threshold,
            )
    for name, ours, theirs, shapes in [
        ("constant", jf.ConstantGain(), particles.constant_gain, [(1000, 1, 500), (20_000, 2, 50)]),
        ("Galerkin", jf.GalerkinGain(), particles.galerkin_gain, [(1000, 1, 500), (20_000, 2, 50)]),
        (
            "diffusion map",
            jf.DiffusionMapGain(),
            particles.diffusion_map_gain,
            [(200, 1, 100), (1000, 2, 10)],
        ),
    ]:
        for n, d, length in shapes:
            method = jf.FeedbackParticleFilter(n, ours)
            yield sampled(
                f"FeedbackParticleFilter, {name}",
                method,
                particles.feedback,
                d,
                length,
                gain=theirs,
            )
    for form, ours in [
        ("square root", jf.SquareRootForm()),
        ("perturbed", jf.PerturbedForm()),
        ("transport", jf.TransportForm()),
    ]:
        for n, d, length in [(100, 2, 500), (1000, 16, 100)]:
            method = jf.EnsembleKalmanBucy(n, ours)
            yield sampled(
                f"EnsembleKalmanBucy, {form}", method, particles.ensemble, d, length, form=form
            )
