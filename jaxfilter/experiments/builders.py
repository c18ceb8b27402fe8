"""Finding and calling the function that a config section names."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

import optax

from .. import control, filters, zoo
from ..filters import proximal
from ..filters.ensemble.bucy import Form
from ..models import Model
from ..numerics import resampling
from ..numerics.populations import AbstractPopulation
from .config import Named

_KINDS: dict[str, tuple[Any, Any]] = {
    "model": (zoo, Model),
    "problem": (zoo, control.Problem),
    "filter": (filters, filters.AbstractFilter),
    "controller": (control, control.AbstractController),
    "scheme": (control, control.AbstractScheme),
    "gradient": (control, control.AbstractGradient),
    "gain": (filters, filters.AbstractGain),
    "form": (filters, Form),
    "metric": (proximal, proximal.AbstractMetric),
    "transport": (proximal, proximal.Entropic),
    "resampling": (resampling, Callable | AbstractPopulation),
    "optimizer": (optax, optax.GradientTransformation),
}
_PARTS: dict[Any, list[str]] = {
    control.DualEnKF: ["scheme"],
    control.PolicyGradient: ["gradient", "optimizer"],
    filters.FeedbackParticleFilter: ["gain"],
    filters.EnsembleKalmanBucy: ["form"],
    filters.ProximalGaussian: ["metric"],
    filters.ProximalGrid: ["metric", "transport"],
    filters.ProximalCloud: ["metric", "transport"],
    filters.ProximalWonham: ["metric"],
    filters.ParticleFilter: ["resampling"],
    filters.BranchingFilter: ["resampling"],
    filters.RobustParticleFilter: ["resampling"],
}


def find(section: Named, kind: str) -> Callable[..., Any]:
    module_name, colon, name = section.name.rpartition(":")
    if colon:
        try:
            return getattr(importlib.import_module(module_name), name)
        except (ImportError, AttributeError) as error:
            raise ValueError(f"Cannot load the {kind} {section.name!r}: {error}.") from None
    choices = _built_in(kind)
    if name not in choices:
        raise ValueError(
            f"There is no {kind} called {name!r}. Choose from {', '.join(choices)}, or name your "
            "own as module:function."
        )
    return choices[name]


def build(section: Named, kind: str, changes: dict[str, Any] | None = None) -> Any:
    maker, arguments = find(section, kind), section.arguments | (changes or {})
    if kind == "resampling" and not isinstance(maker, type) and not arguments:
        return maker
    for part in _PARTS.get(maker, ()):
        if isinstance(arguments.get(part), str | dict):
            arguments[part] = build(_part_section(arguments[part], part), part)
    signature = inspect.signature(maker)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "no arguments"
        raise ValueError(f"The {kind} {section.name}: {error}. It takes: {takes}.") from None
    made, expected = maker(**arguments), _KINDS[kind][1]
    if not isinstance(made, expected):
        raise ValueError(f"{section.name} must return a {kind}; got {type(made).__name__}.")
    return made


def _part_section(value: str | dict[str, Any], part: str) -> Named:
    table = {"name": value} if isinstance(value, str) else value
    if not isinstance(table.get("name"), str):
        raise ValueError(f'`{part}` must be a name, or a table with one: {{name = "...", ...}}.')
    in_optax = part == "optimizer" and ":" not in table["name"]
    return Named(**table | {"name": "optax:" * in_optax + table["name"]})


def _built_in(kind: str) -> dict[str, Callable[..., Any]]:
    module, expected = _KINDS[kind]

    def makes_kind(maker: Any) -> bool:
        made = maker if isinstance(maker, type) else inspect.signature(maker).return_annotation
        return (
            isinstance(made, type) and issubclass(made, expected) and not inspect.isabstract(made)
        )

    makers = {name: getattr(module, name) for name in module.__all__}
    return {
        name: maker for name, maker in makers.items() if module is resampling or makes_kind(maker)
    }
