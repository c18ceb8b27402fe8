import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from oracles import random_walk

import jaxfilter as jf

GRID = {"scale": [0.5, 1, 2.0], "n": [3, 4], "shift": np.array([0.0, 10.0])}


def trial(key, scale, n, shift):
    return {"value": scale * jax.random.normal(key) + n + shift, "pair": jnp.array([scale, n])}


def test_every_cell_is_its_own_trial(key):
    table = jf.sweep(trial, GRID, repeats=5, key=key)
    assert table["pair"].dims == ("scale", "n", "shift", "repeat", "pair_dim_0")
    draws = xr.DataArray(
        [jax.random.normal(jax.random.fold_in(key, r)) for r in range(5)], dims="repeat"
    )
    xr.testing.assert_allclose(
        table["value"],
        (table.scale * draws + table.n + table["shift"])
        .transpose(..., "repeat")
        .assign_coords(repeat=range(5)),
    )


@pytest.mark.parametrize("options", [{"chunk_size": 1}, {"chunk_size": 7}, {"static": ["scale"]}])
def test_batching_changes_nothing(key, options):
    plain = jf.sweep(trial, GRID, repeats=5, key=key)
    xr.testing.assert_allclose(jf.sweep(trial, GRID, repeats=5, key=key, **options), plain)


def test_float_axes_are_traced_and_others_are_not(key):
    seen = set()

    def watch(key, scale, n, step):
        seen.add((isinstance(scale, jax.Array), n, step))
        return {"x": scale}

    jf.sweep(watch, {"scale": [1.0, 2.0], "n": [1, 2], "step": [0.1]}, key=key, static=["step"])
    assert seen == {(True, 1, 0.1), (True, 2, 0.1)}


def test_labelled_methods_failures_and_timing(key, tmp_path):
    def compare(key, method, noise):
        return {
            "ll": jf.filter(method, random_walk(noise=noise), [1, 2, 3], key=key).log_likelihood
        }

    methods = {"exact": jf.Kalman(), "007": jf.ParticleFilter(2000)}
    table = jf.sweep(
        compare, {"method": methods, "noise": [1.0, -1.0]}, repeats=20, key=key, timed=True
    )
    assert table["seconds"].dims == ("method", "noise")
    summary = jf.summarize(table)["ll"]
    assert_allclose(summary.sel(noise=1.0, statistic="mean"), -5.231598, atol=0.03)
    assert summary.sel(statistic="failures").values.tolist() == [[0, 20], [0, 20]]
    table.to_netcdf(tmp_path / "table.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "table.nc"), table)
    assert len(jf.plot.sweep(table, "ll").axes[0].lines) == 2


def test_summary_statistics_leave_out_failures():
    table = xr.Dataset({"x": ("repeat", [1.0, 2.0, 6.0, np.nan, np.inf])})
    expected = [3, np.sqrt(7 / 3), np.sqrt(7), 2, 2]
    assert_allclose(jf.summarize(table, quantiles=[0.5])["x"], expected)


@pytest.mark.parametrize(
    ("fn", "grid", "options", "words"),
    [
        (lambda key: 1.0, {}, {}, "dict of arrays"),
        (lambda key, n: {"x": jnp.zeros(n)}, {"n": [1, 2]}, {}, "same names and shapes"),
        (lambda key, n: {"n": n}, {"n": [1]}, {}, "needs for itself"),
        (trial, {"n": []}, {}, "at least one"),
        (trial, {"n": [1, 1]}, {}, "twice"),
        (trial, GRID, {"static": ["size"]}, "`static`"),
    ],
)
def test_mistakes_are_named(key, fn, grid, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jf.sweep(fn, grid, key=key, **options)
