"""The `jaxfilter` command."""

import sys
from pathlib import Path
from typing import Annotated

import jax
import typer

from .experiments.config import read_config

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Differentiable filtering in JAX: one model, every filter."""


@app.command()
def run(
    config: Annotated[Path, typer.Argument(help="A TOML file that describes the experiment.")],
    data: Annotated[
        Path | None, typer.Option(help="A CSV file to use in place of the config's data.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder for the results; by default under results/.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, as in method.n=500."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the results of another experiment.")
    ] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show the traceback of an error.")] = False,
) -> None:
    """Run an experiment: print its results, and write figures and a netCDF file."""
    # A title that the terminal cannot encode must not cost the results.
    sys.stdout.reconfigure(errors="replace")  # pyright: ignore[reportAttributeAccessIssue]
    try:
        experiment = read_config(config, settings or (), data)
        # Imported here so that --help and a faulty config need not wait for pandas and matplotlib.
        from .experiments.runner import run_experiment

        # A config's `module:function` lies beside it, or in the working directory.
        sys.path.extend([str(config.parent.resolve()), str(Path.cwd())])
        with jax.enable_x64(experiment.precision == "float64"):
            run_experiment(experiment, config.stem, out, overwrite)
    except (OSError, TypeError, ValueError) as error:
        if debug:
            raise
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None
