"""The schema of a config file, and reading one."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import pydantic
from pydantic import Field


class _Section(pydantic.BaseModel, extra="forbid"):
    pass


class Named(pydantic.BaseModel, extra="allow"):
    """A built-in name or `module:function`. The other keys are its arguments."""

    name: str

    @property
    def arguments(self) -> dict[str, Any]:
        return self.model_extra or {}


class Data(_Section):
    dataset: Literal["nile"] | None = None
    file: Path | None = None
    columns: list[str] = Field(min_length=1)
    time: str = ""
    inputs: list[str] = []
    separator: str = Field(default=",", min_length=1, max_length=1)
    decimal: Literal[".", ","] = "."
    encoding: str = "utf-8-sig"
    uneven: bool = False


class Simulate(_Section):
    length: int = Field(ge=1)
    step: float | None = Field(default=None, gt=0)
    burn_in: int = Field(default=0, ge=0)


class Propagate(_Section):
    length: int = Field(ge=1)
    step: float | None = Field(default=None, gt=0)
    labels: list[str] = []


class Sweep(_Section):
    repeats: int = Field(default=1, ge=1)
    model: dict[str, list[Any]] = {}
    method: dict[str, list[Any]] = {}
    problem: dict[str, list[Any]] = {}
    static: list[str] = []
    fresh_data: bool = False


class Rollout(_Section):
    start: list[float] = Field(min_length=1)
    duration: int | float | None = Field(default=None, gt=0)
    dt: float = Field(default=0.01, gt=0)


class Comparison(_Section):
    reference: Named | None = None
    repeats: int = Field(default=10, ge=1)
    targets: list[pydantic.PositiveFloat] = Field(default=[0.05, 0.01], min_length=1)


class ForgettingCase(_Section):
    length: int = Field(ge=2)
    step: float | None = Field(default=None, gt=0)
    paths: int = Field(default=1000, ge=2)
    window: tuple[float, float] | None = None
    truth: dict[str, Any] = Field(min_length=1)
    model: dict[str, Any] = {}
    method: Named | None = None


class SensorDesign(_Section):
    tau: float = Field(default=1.0, gt=0)
    power: float | None = Field(default=None, gt=0)
    iterations: int = Field(default=100, ge=1)
    paths: int = Field(default=1024, ge=4)


class Config(_Section):
    title: str = ""
    seed: int = Field(default=0, ge=0, lt=2**32)
    precision: Literal["float32", "float64"] = "float64"
    t0: float | None = None
    method: Named | None = None
    methods: dict[str, Named] | None = Field(default=None, min_length=1)
    model: Named | None = None
    problem: Named | None = None
    data: Data | None = None
    simulate: Simulate | None = None
    propagate: Propagate | None = None
    sweep: Sweep | None = None
    rollout: Rollout | None = None
    comparison: Comparison | None = None
    forgetting: dict[str, ForgettingCase] | None = Field(default=None, min_length=1)
    sensor_design: SensorDesign | None = None

    @pydantic.model_validator(mode="after")
    def _check_sections(self) -> "Config":
        data, simulate, sweep = self.data, self.simulate, self.sweep or Sweep()
        comparison = self.comparison or Comparison()
        alone = self.propagate, self.forgetting, self.sensor_design
        sources = sum(part is not None for part in (data, simulate, *alone))
        for broken, rule in [
            (
                self.sensor_design and (self.problem or self.method or self.methods or self.sweep),
                "[sensor_design] takes one [model], and no method or [sweep]",
            ),
            (
                not self.sensor_design and (self.method is None) == (self.methods is None),
                "give one of [method] and [methods]",
            ),
            ((self.model is None) == (self.problem is None), "give one of [model] and [problem]"),
            (
                self.model and sources != 1,
                "give [data] or [simulate], or else [propagate], [forgetting] or [sensor_design]",
            ),
            (
                any(alone) and (self.problem or self.methods or self.sweep),
                "[propagate] or [forgetting] takes one [model] and one [method], and no [sweep]",
            ),
            (
                self.problem and (data or simulate or sweep.model),
                "a [problem] has no data or model",
            ),
            (self.model and sweep.problem, "[sweep.problem] needs a [problem]"),
            (data and not (data.file or data.dataset), "[data] needs a `file` or a `dataset`"),
            (simulate and simulate.burn_in >= simulate.length, "`burn_in` must be below `length`"),
            (self.model and self.rollout, "[rollout] needs a [problem]"),
            (
                self.methods and (self.model is None) != (comparison.reference is None),
                "[methods] need `comparison.reference` with a [model], and not with a [problem]",
            ),
            (
                self.model and "targets" in comparison.model_fields_set,
                "`comparison.targets` needs a [problem]",
            ),
            (self.comparison and not self.methods, "[comparison] needs [methods]"),
            (
                self.methods and (self.sweep or self.rollout),
                "[methods] takes no [sweep] or [rollout]; its repeats go in [comparison]",
            ),
            (sweep.fresh_data and not simulate, "`fresh_data` needs [simulate]"),
        ]:
            if broken:
                raise ValueError(rule)
        return self


def read_config(path: Path, settings: Sequence[str] = (), data: Path | None = None) -> Config:
    """Read a TOML file, with `key=value` settings and a data file laid over it."""
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it with that encoding.") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    section = values.get("data")
    if isinstance(section, dict) and isinstance(section.get("file"), str):
        section["file"] = path.parent / Path(section["file"]).expanduser()
    for setting in settings:
        _apply(setting, values)
    if data is not None:
        if not isinstance(values.get("data"), dict):
            raise ValueError(
                f"--data needs to know the file's columns, and {path} has no [data] section. "
                "Add --set 'data.columns=[\"name\"]'."
            )
        values["data"]["file"] = data
        values.pop("simulate", None)
    try:
        return Config.model_validate(values)
    except pydantic.ValidationError as error:
        faults = [
            f"{'.'.join(map(str, e['loc'])) or 'sections'}: {e['msg']}" for e in error.errors()
        ]
        raise ValueError("\n  ".join([f"{path} is not a valid config.", *faults])) from None


def _apply(setting: str, values: dict[str, Any]) -> None:
    key, equals, text = setting.partition("=")
    if not equals:
        raise ValueError(f"--set takes key=value, such as method.n=500; got {setting!r}.")
    *sections, name = key.strip().split(".")
    for section in sections:
        values = values.setdefault(section, {})
        if not isinstance(values, dict):
            raise ValueError(f"--set {key}: `{section}` is a value, not a section.")
    is_text = isinstance(values.get(name), str) or name in ("title", "name", "file", "time")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text
    values[name] = text if is_text and not isinstance(value, str) else value
