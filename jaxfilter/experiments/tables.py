"""Reading observations from a CSV file."""

from importlib import resources
from typing import NamedTuple

import numpy as np
import pandas as pd

from .config import Data

_MISSING = {"", "na", "nan", "n/a", "#n/a", "null", "none"}


class Observations(NamedTuple):
    ys: np.ndarray
    ts: np.ndarray | None = None
    inputs: np.ndarray | None = None


def read_table(source: Data, one_step_per_row: bool) -> Observations:
    """The columns that `source` names. Every refusal names the file and the cause."""
    path = source.file or resources.files("jaxfilter.datasets") / f"{source.dataset}.csv"
    try:
        cells = _read_cells(str(path), source)
        ys = _numbers(cells, source.columns, source.decimal)
        if np.isnan(ys).all():
            raise ValueError(f"there are no values under {', '.join(source.columns)}.")
        return Observations(
            ys,
            _times(cells, source, one_step_per_row) if source.time else None,
            _numbers(cells, source.inputs, source.decimal) if source.inputs else None,
        )
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read_cells(path: str, source: Data) -> pd.DataFrame:
    """The cells as text, indexed by line number, under the header's names."""
    try:
        with open(path, encoding=source.encoding, newline="") as file:
            cells = pd.read_csv(
                file,
                sep=source.separator,
                header=None,
                dtype=str,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=source.separator == ",",
            )
    except UnicodeError:
        raise ValueError(
            f"this is not text in the encoding {source.encoding}. Save it as UTF-8 CSV, or set "
            "data.encoding, for example to utf-16 or cp1252."
        ) from None
    except LookupError:
        raise ValueError(f"data.encoding is {source.encoding!r}, which is unknown.") from None
    except pd.errors.EmptyDataError:
        raise ValueError("the first line must hold the column names, but it is empty.") from None
    except pd.errors.ParserError as error:
        raise ValueError(
            f"{str(error).split('error: ')[-1].strip()}. The first line must hold the column "
            "names, and every line the same fields, split by data.separator "
            f"({source.separator!r})."
        ) from None
    cells = cells.fillna("").map(str.strip).set_axis(cells.index + 1)
    cells = cells.iloc[1:].set_axis(cells.iloc[0].tolist(), axis=1)
    # Without times, a blank line inside the series is a missing observation.
    filled = np.flatnonzero((cells != "").any(axis=1))
    return cells.iloc[filled] if source.time else cells.iloc[: filled.max(initial=-1) + 1]


def _column(cells: pd.DataFrame, name: str) -> pd.Series:
    names = [str(label) for label in cells.columns]
    matches = [i for i, label in enumerate(names) if label == name]
    matches = matches or [i for i, label in enumerate(names) if label.casefold() == name.casefold()]
    if len(matches) > 1:
        raise ValueError(f"there are {len(matches)} columns called {name!r}.")
    if not matches:
        raise ValueError(
            f"there is no column {name!r}; the first line has {names[:20]}. Check data.columns, "
            "data.time and data.separator."
        )
    return cells.iloc[:, matches[0]]


def _parse(text: pd.Series, decimal: str) -> pd.Series:
    # Swapping the marks makes a stray one of the other kind an error, not a different number.
    if decimal == ",":
        text = text.str.translate(str.maketrans(",.", ".,"))
    return text.where(pd.to_numeric(text, errors="coerce").notna(), "nan").astype(float)


def _numbers(cells: pd.DataFrame, names: list[str], decimal: str) -> np.ndarray:
    columns = []
    for name in names:
        text = _column(cells, name)
        values = _parse(text, decimal)
        _refuse(
            ~np.isfinite(values) & ~text.str.lower().isin(_MISSING),
            text,
            f"is not a finite number with the decimal mark {decimal!r} (data.decimal). Leave a "
            "missing value empty",
        )
        columns.append(values.to_numpy())
    return np.stack(columns, axis=1)


def _times(cells: pd.DataFrame, source: Data, one_step_per_row: bool) -> np.ndarray:
    text = _column(cells, source.time)
    times = _parse(text, source.decimal)
    compact_dates = text.str.fullmatch(
        r"(1[7-9]|2[01])\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
    ).all()
    if compact_dates or np.isnan(times.iloc[0]):
        times = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
        times = times.dt.tz_localize(None)
    _refuse(times.isna(), text, "is not a time. Use all numbers, or all dates like 2020-12-31")
    ts = np.asarray(times)
    gaps = np.diff(ts).astype(float)
    _refuse(np.r_[False, gaps < 0], text, "is earlier than the time before it. Sort the rows")
    if one_step_per_row and not source.uneven and len(gaps):
        remedy = "or set data.uneven=true to take one step per row anyway"
        _refuse(np.r_[False, gaps == 0], text, f"repeats the time before it. Remove it, {remedy}")
        # Months differ in length, but a skipped period doubles the gap.
        _refuse(
            np.r_[False, gaps > 1.5 * gaps.min()],
            text,
            f"follows a longer gap than others do. Add a row of empty values for each skipped "
            f"time, {remedy}",
        )
    whole = ts.dtype.kind == "f" and np.all((ts == np.round(ts)) & (np.abs(ts) < 2**53))
    return ts.astype(np.int64) if whole else ts


def _refuse(faulty: "pd.Series | np.ndarray", text: pd.Series, reason: str) -> None:
    if np.any(faulty):
        row = int(np.argmax(faulty))
        raise ValueError(f"line {text.index[row]}: {text.name} {text.iloc[row]!r} {reason}.")
