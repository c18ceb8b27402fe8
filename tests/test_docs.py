"""The examples in the manual and the docstrings run, with JAX's default precision."""

import doctest
import importlib
import pkgutil
import re
import tomllib
from pathlib import Path

import jax
import pytest

import jaxfilter as jf
from jaxfilter.experiments.config import Config

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_page_runs_without_a_failed_filter(float32, page):
    names = {"__name__": "example"}
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), names)
    outcomes = [names[name] for name in ("out", "found") if name in names]
    assert outcomes or names["table"]["rmse"].notnull().all()
    assert all(outcome.status == 0 for outcome in outcomes)


def test_the_example_config_is_valid():
    (text,) = blocks(ROOT / "docs" / "command.md", "toml")
    assert Config.model_validate(tomllib.loads(text)).sweep.repeats == 20


def test_docstring_examples(float32):
    modules = [info.name for info in pkgutil.walk_packages(jf.__path__, "jaxfilter.")]
    names = {"jax": jax, "jf": jf}
    results = [doctest.testmod(importlib.import_module(m), extraglobs=names) for m in modules]
    assert sum(result.attempted for result in results) > 10
    assert sum(result.failed for result in results) == 0
