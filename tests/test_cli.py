import json
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import jaxfilter as jf
from jaxfilter.cli import app
from jaxfilter.experiments.config import Data
from jaxfilter.experiments.tables import read_table

CONFIGS = Path(__file__).parent.parent / "configs"
NILE = CONFIGS / "nile.toml"
CLEAN = "year,volume\n1871,1120.5\n1872,\n1873,963\n"


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def run(config, *options, settings=(), succeeds=True):
    words = [word for setting in settings for word in ("--set", setting)]
    result = CliRunner().invoke(app, ["run", str(config), *options, *words], catch_exceptions=False)
    assert result.exit_code == (0 if succeeds else 1), result.output
    return result.output


def stored(name):
    return xr.load_dataset(f"results/{name}/results.nc")


def test_nile():
    assert "-641.585578" in run(NILE)
    results = stored("nile")
    assert results["mean"].sel(time=1920).item() == pytest.approx(849.0706, abs=1e-4)
    assert json.loads(results.attrs["config"])["model"]["noise_variance"] == 15099
    assert Path("results/nile/estimate.png").read_bytes().startswith(b"\x89PNG")


def test_the_mars_entry():
    assert "altitude, m" in run(CONFIGS / "mars_entry.toml")
    results = stored("mars_entry")
    assert results["mean"].sel(time=200)[0].item() == pytest.approx(8990, abs=50)
    assert results["last_log_density"].shape == (5000,)
    assert Path("results/mars_entry/dispersion.png").exists()
    assert "no [sweep]" in run(
        CONFIGS / "mars_entry.toml", settings=["sweep.repeats=2"], succeeds=False
    )


@pytest.mark.exhaustive
def test_the_proximal_comparisons():
    run(CONFIGS / "proximal_limits.toml")
    errors = stored("proximal_limits")["mean_error"].isel(repeat=0)
    halvings = errors[:, :-1].values / errors[:, 1:].values
    np.testing.assert_allclose(halvings, np.outer([2, 2, 1], np.ones(4)), atol=0.1)
    run(CONFIGS / "proximal_double_well.toml")
    errors = stored("proximal_double_well")["mean_error"].median("repeat").min("setting")
    assert errors.sel(filter="grid") < 2e-3 < errors.sel(filter="particles")


@pytest.mark.heavy
def test_the_forgetting_config_stays_within_its_bounds():
    run(CONFIGS / "forgetting.toml")
    results = stored("forgetting")
    assert results["detectable"].values.tolist() == [1, 1, 1, 1, 0]
    chi2 = results["mean_distance"].sel(distance="chi2")
    assert (chi2 < results["chi2_bound"]).sum() == results["chi2_bound"].count() == 40
    assert_allclose(chi2.sel(case="undetectable")[-1], 2.25, rtol=0.05)
    assert Path("results/forgetting/forgetting.png").exists()


@pytest.mark.heavy
def test_the_cat_map_and_sensor_design_configs():
    run(CONFIGS / "cat_map.toml", settings=["forgetting.Lattice.paths=4"])
    rates = stored("cat_map")["typical_rate"]
    assert_allclose(rates.sel(case="Fourier modes", distance="mean"), 0.882, atol=0.05)
    assert_allclose(rates.sel(case="Lattice", distance="tv"), 0, atol=0.01)
    run(CONFIGS / "sensor_design.toml")
    results = stored("sensor_design")
    assert_allclose(results["h"][-1, :, 0], [1, 1, -1, -1], atol=0.1)
    assert abs(results["last_constant"] - 0.799398) < 4 * results["standard_error"][-1]
    assert results["first_constant"] < 0.12


@pytest.mark.parametrize(
    ("name", "setting", "words"),
    [
        ("forgetting", "forgetting.mixing.truth.prior=[0.5, 0.5]", "2 states"),
        ("forgetting", "sweep.repeats=2", "no [sweep]"),
        ("sensor_design", "method.name=Wonham", "no method"),
        ("sensor_design", "model.prior=[1, 1, -1, 0]", "prior[2] is -1"),
    ],
)
def test_a_faulty_stability_config_is_named(name, setting, words):
    assert words in run(CONFIGS / f"{name}.toml", settings=[setting], succeeds=False)


def test_a_users_file_and_settings():
    Path("mine.csv").write_text("year,volume\n1,1\n2,\n3,2\n")
    ones = [f"model.{name}_variance=1" for name in ("level", "noise", "prior")]
    assert "-3.382261" in run(NILE, "--data", "mine.csv", settings=ones)


@pytest.mark.heavy
def test_the_volatility_sweep_narrows_with_n():
    run(CONFIGS / "stochastic_volatility.toml", settings=["sweep.method.n=[30, 480]"])
    spread = stored("stochastic_volatility")["sweep_log_likelihood"].std("repeat")
    assert 3 < spread[0] / spread[1] < 5.5


@pytest.mark.heavy
def test_the_lorenz_config_scores_as_published():
    run(CONFIGS / "lorenz96.toml", settings=["sweep.method.inflation=[1.06]", "sweep.repeats=3"])
    assert stored("lorenz96")["sweep_rmse"].median() == pytest.approx(0.22, rel=0.05)


@pytest.mark.heavy
def test_the_control_sweep_improves_with_n():
    run(CONFIGS / "dual_enkf.toml", settings=["sweep.method.n=[100, 900]", "sweep.repeats=5"])
    errors = stored("dual_enkf")["sweep_gain_error"].mean("repeat")
    assert errors[1] < 0.08 < errors[0]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "sizes"), [("dual_enkf_2", [25, 400]), ("dual_enkf_10", [125, 2000])]
)
def test_the_transient_configs_show_the_root_law(name, sizes):
    run(CONFIGS / f"{name}.toml", settings=[f"sweep.method.n={sizes}"])
    errors = stored(name)["sweep_gain_error"].mean("repeat")
    assert 2.5 < errors[0] / errors[1] < 6.4
    assert Path(f"results/{name}/transient.png").exists()


@pytest.mark.heavy
def test_the_cart_pole_config_balances_and_counts_a_failure():
    run(CONFIGS / "cart_pole.toml", settings=["sweep.method.temperature=[0.01, 10.0]"])
    results = stored("cart_pole")
    assert results["final_distance"] < 0.01
    assert np.isfinite(results["sweep_rollout_cost"]).values.ravel().tolist() == [True, False]


@pytest.mark.heavy
def test_the_comparison_config():
    cheaper = ["methods.One-point.iterations=3", "methods.Dual EnKF, published.n=1000"]
    output = run(CONFIGS / "policy_comparison.toml", settings=[*cheaper, "comparison.repeats=3"])
    results = stored("policy_comparison")
    calls = results["calls_to_gain_error"].sel(target=0.01).median("repeat")
    assert (
        calls.sel(controller="Residual dual EnKF")
        < 300
        < 1e5
        < calls.sel(controller="Two-point")
        < 2e6
    )
    assert (results["status"] != 0).sum() == 3
    assert np.isinf(calls.sel(controller="One-point"))
    assert "Gauss-Newton *" in output
    assert "Two-point *" not in output
    # Near the optimum the cost's error is of second order in the gain's.
    last = results.sel(controller="Dual EnKF, split").isel(repeat=0, checkpoint=-1)
    assert 0.02 < last["cost_error"] / last["gain_error"] ** 2 < 1


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("methods.Two-point.gradient=Twopoint", "no gradient called 'Twopoint'. Choose from Auto"),
        ("methods.Two-point.gradient={samples=3}", "a table with one"),
        ("methods.Two-point.optimizer=adamm", "Cannot load the optimizer"),
        ("method.name=Riccati", "one of [method] and [methods]"),
        ("sweep.repeats=3", "its repeats go in [comparison]"),
        ("problem.horizon=1.0", "takes no `horizon`"),
    ],
)
def test_a_faulty_comparison_is_named(setting, message):
    assert message in run(CONFIGS / "policy_comparison.toml", settings=[setting], succeeds=False)


@pytest.mark.heavy
def test_a_sweep_over_a_parameter_of_a_numpy_simulator():
    Path("own_plants.py").write_text(
        "import jaxfilter as jf\n"
        "def leak(rate):\n"
        "    return jf.control.Problem(jf.external(lambda x, t, u: u - rate * x), 1, 1)\n"
    )
    Path("leak.toml").write_text(
        'problem = {name = "own_plants:leak", rate = 1.0}\n'
        'method.name = "ResidualDualEnKF"\n'
        "sweep.problem.rate = [1.0, 2.0]\n"
    )
    run("leak.toml")
    assert (stored("leak")["sweep_gain_error"] < 1e-6).all()


def test_a_users_model_in_continuous_time_with_dates():
    Path("project").mkdir()
    Path("project/own_models.py").write_text(
        "import jaxfilter as jf\n"
        "def drifting(rate):\n"
        "    walk = jf.LinearSDE(0, rate)\n"
        "    return jf.Model(jf.Gaussian(0, 1), walk, jf.LinearObservation(1, 1))\n"
    )
    Path("project/data.csv").write_text("day,$y^$\n2024-02-28,1\n2024-03-01,2\n")
    Path("project/own.toml").write_text(
        'model = {name = "own_models:drifting", rate = 1.0}\nmethod.name = "Kalman"\n'
        'data = {file = "data.csv", time = "day", columns = ["$y^$"]}\n'
    )
    assert "-3.382261" in run("project/own.toml")
    assert stored("own")["time"][1] == np.datetime64("2024-03-01")


def test_another_experiments_results_are_kept():
    run(NILE)
    run(NILE)
    run(NILE, settings=["model.noise_variance=1"])
    assert sorted(path.name for path in Path("results").iterdir()) == ["nile", "nile-2"]
    assert "--overwrite" in run(NILE, "--out", "results/nile-2", succeeds=False)
    assert stored("nile-2")["log_likelihood"] < -1000
    run(NILE, "--out", "results/nile-2", "--overwrite")
    xr.testing.assert_identical(stored("nile-2"), stored("nile"))


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("method.name=Kalmann", "Kalman, KalmanBucy, LatticeFilter"),
        ("model.level=1", "It takes: level_variance"),
        ("model.name=absent:model", "Cannot load"),
        ("model.noise_variance=-1", "INVALID_COVARIANCE"),
        ("model.noise_variance=lots", "must be a number"),
        ("data.colums=1", "data.colums"),
        ("data.file=absent.csv", "absent.csv"),
        ("seed", "key=value"),
    ],
)
def test_mistakes_are_named(setting, words):
    assert words in run(NILE, settings=[setting], succeeds=False)
    assert not Path("results").exists()


def read(content, **options):
    Path("data.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    source = Data(**{"file": "data.csv", "time": "year", "columns": ["volume"]} | options)
    return read_table(source, one_step_per_row=True)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN.encode("utf-8-sig"), {}),
        (CLEAN.replace("\n", "\r\n") + "\r\n,\r\n", {}),
        (CLEAN.replace("\n", "\r"), {}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (CLEAN.replace(",", ";").replace(".", ","), {"separator": ";", "decimal": ","}),
        ('note, Volume ,YEAR\n"a, b", "1120.5",1871\n\n,NA,1872\n,963 ,1873', {}),
    ],
)
def test_files_saved_in_other_ways(content, options):
    ys, ts, _ = read(content, **options)
    np.testing.assert_array_equal(ys[:, 0], [1120.5, np.nan, 963])
    assert ts.tolist() == [1871, 1872, 1873]


def test_without_times_a_blank_line_is_a_missing_observation():
    np.testing.assert_array_equal(read("volume\n1\n\n2\n\n", time="").ys[:, 0], [1, np.nan, 2])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "empty"),
        ("year,volume\n", "no values"),
        (CLEAN.encode("utf-16"), "data.encoding"),
        (CLEAN.replace(",", ";"), "data.separator"),
        (CLEAN.replace("1120.5", "1120,5"), "line 2"),
        (CLEAN.replace("1120.5", '"1,120"'), "line 2: volume '1,120'"),
        (CLEAN.replace("963", "inf"), "line 4"),
        (CLEAN.replace("1873", "1870"), "Sort"),
        (CLEAN.replace("1873", "1872"), "repeats"),
        (CLEAN.replace("1873", "1875"), "skipped"),
        (CLEAN.replace("1871", "01/02/1871"), "not a time"),
        ("year,volume,volume\n1,2,3\n", "2 columns"),
    ],
)
def test_faulty_files_are_named(content, words):
    with pytest.raises(ValueError, match=f"data.csv: .*{words}"):
        read(content)


def test_the_estimate_figure_draws_the_band():
    out = jf.filter(jf.Kalman(), jf.zoo.local_level(1, 1, 0, 1), [1.0, 1.0])
    band = jf.plot.estimate(out).axes[0].collections[0].get_paths()[0].vertices[:, 1]
    assert band.max() == pytest.approx(0.8 + 1.96 * np.sqrt(0.6))


def test_compact_dates_are_dates():
    ts = read("year,volume\n20240131,1\n20240201,2\n").ts
    assert np.diff(ts) == np.timedelta64(1, "D")


def test_a_chain_is_drawn_as_probabilities(key):
    model = jf.zoo.hidden_markov([[-1, 1], [1, -1]], [0, 3], [0.5, 0.5])
    out = jf.filter(jf.ParticleFilter(50), model, [0.0, 3.0, 1.0], key=key)
    drawn = jf.plot.estimate(out, truth=[0, 1, 0]).axes[0].collections[0].get_array()
    np.testing.assert_allclose(drawn, out.probs.T)
