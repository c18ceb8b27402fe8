"""Filters compared, from Python and from a config, and the density as a picture."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from oracles import random_walk
from scipy.stats import norm
from typer.testing import CliRunner

import jaxfilter as jf
from jaxfilter.cli import app
from jaxfilter.experiments.config import read_config
from jaxfilter.experiments.filter_comparison_job import FilterComparisonJob

CONFIGS = Path(__file__).parent.parent.parent / "configs"


def test_errors_are_measured_against_the_reference_and_failures_are_kept(key):
    methods = {"ensemble": [jf.EnKF(50), jf.EnKF(50, inflation=-1)], "same": jf.Kalman()}
    table = jf.compare_filters(
        methods, random_walk(), [1.0], reference=jf.Kalman(), key=key, repeats=200
    )
    assert table["status"].isel(repeat=0).values.tolist() == [
        [0, jf.Status.INVALID_SETTING],
        [0, -1],
    ]
    assert table["mean_error"].isel(setting=1).isnull().all()
    assert not table["mean_error"].sel(filter="same", setting=0).any()
    # The sample mean adds 1/4n and the sample variance 1/8n, against a variance of ½.
    assert (table["mean_error"][0, 0] ** 2).mean() == pytest.approx(0.75 / 50, rel=0.3)
    assert len(jf.plot.accuracy(table).axes[0].lines) == 2


@pytest.mark.parametrize("method", [jf.Kalman(), jf.GridFilter(201), jf.ParticleFilter(100_000)])
def test_the_picture_shows_the_density(method, key):
    model = jf.Model(jf.Gaussian(0, 1), jf.LinearSDE(0, 1), jf.LinearObservation(1, 1))
    out = jf.filter(method, model, [1.0, 2.0], key=key, save=jf.Save(beliefs=True))
    (image,) = jf.plot.density(out).axes[0].collections
    edges = image.get_coordinates()[:, 0, 1]
    assert_allclose(
        image.get_array()[:, 0], norm.pdf((edges[1:] + edges[:-1]) / 2, 0.5, 0.5**0.5), atol=0.025
    )


@pytest.mark.parametrize("name", ["benes", "double_well"])
def test_the_configs_name_every_diffusion_filter(name):
    job = FilterComparisonJob(read_config(CONFIGS / f"{name}.toml"))
    kinds = {type(method) for ladder in job.methods.values() for method in ladder}
    every = {jf.GridFilter, jf.SpectralFilter, jf.ProjectionFilter, jf.FittedBenes, jf.MoranFilter}
    assert kinds >= every and len(kinds) == 11


@pytest.mark.heavy
def test_a_comparison_from_the_command(tmp_path):
    methods = (
        '{grid={name="GridFilter", bounds=[-10, 10], sizes=[101, 201]}, '
        '"$a"={name="BranchingFilter", n=500, resampling="mean_field"}}'
    )
    words = [
        "run",
        str(CONFIGS / "benes.toml"),
        "--out",
        str(tmp_path),
        "--set",
        f"methods={methods}",
    ]
    assert CliRunner().invoke(app, words, catch_exceptions=False).exit_code == 0
    results = xr.load_dataset(tmp_path / "results.nc")
    coarse, fine = results["mean_error"].sel(filter="grid").isel(repeat=0)
    assert coarse / fine == pytest.approx(4, abs=0.3)
    assert results["mean_error"].sel(filter="$a").median() < 0.2
    assert np.isfinite(results["mean"]).all()
    assert {path.name for path in tmp_path.glob("*.png")} == {"comparison.png", "density.png"}
