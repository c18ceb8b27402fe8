"""Finding and calling the function that a config section names."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

from .. import control, filters, zoo
from ..models import Model
from .config import Named

_KINDS = {
    "model": (zoo, Model),
    "problem": (zoo, control.Problem),
    "filter": (filters, filters.AbstractFilter),
    "controller": (control, control.AbstractController),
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


def _built_in(kind: str) -> dict[str, Callable[..., Any]]:
    module, expected = _KINDS[kind]

    def makes_kind(maker: Any) -> bool:
        made = maker if isinstance(maker, type) else inspect.signature(maker).return_annotation
        return (
            isinstance(made, type) and issubclass(made, expected) and not inspect.isabstract(made)
        )

    makers = {name: getattr(module, name) for name in module.__all__}
    return {name: maker for name, maker in makers.items() if makes_kind(maker)}
