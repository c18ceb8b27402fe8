"""Results files of every released format open whole, and mean what today's do."""

from pathlib import Path

import pytest
import xarray as xr
from typer.testing import CliRunner

from jaxfilter.cli import app
from jaxfilter.experiments.store import FORMAT_VERSION

TESTS = Path(__file__).parent


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    """The experiment that wrote each stored file."""
    out, config = tmp_path_factory.mktemp("fresh"), TESTS.parent / "configs" / "nile.toml"
    setting = "sweep.model.noise_variance=[10000.0, 15099.0]"
    CliRunner().invoke(app, ["run", str(config), "--out", str(out), "--set", setting])
    return xr.load_dataset(out / "results.nc")


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_file_matches_a_fresh_run(fresh, version):
    stored = xr.load_dataset(TESTS / "stored" / f"format_{version}.nc")
    assert stored.attrs["format_version"] == version
    assert stored.attrs.keys() == fresh.attrs.keys()
    xr.testing.assert_allclose(stored, fresh, rtol=1e-9)
