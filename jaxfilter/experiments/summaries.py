"""Statistics over the repeats of a sweep."""

import warnings
from collections.abc import Sequence

import numpy as np
import xarray as xr


def summarize(table: xr.Dataset, quantiles: Sequence[float] = (0.05, 0.5, 0.95)) -> xr.Dataset:
    """Replace the `repeat` dimension of a sweep by a `statistic` dimension.

    Its labels are `mean`, `standard_error`, `std`, each quantile as a percentage such as `5%`,
    and `failures`. A failure is a value that is not finite; the other statistics leave it out.

    Example:
        >>> table = jf.sweep(lambda key: {"x": 3.0}, repeats=4, key=jax.random.key(0))
        >>> float(jf.summarize(table)["x"].sel(statistic="mean"))
        3.0
    """
    if "repeat" not in getattr(table, "dims", ()):
        raise ValueError("`table` must be the dataset of a sweep, with its `repeat` dimension.")
    labels = ["mean", "standard_error", "std", *(f"{100 * q:g}%" for q in quantiles), "failures"]

    def describe(values: np.ndarray) -> np.ndarray:
        finite = np.isfinite(values)
        kept = np.where(finite, values.astype(float), np.nan)
        # NumPy warns where too few trials succeeded; the NaN and the count say as much.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            std = np.nanstd(kept, axis=-1, ddof=1)
            moments = [np.nanmean(kept, axis=-1), std / np.sqrt(finite.sum(-1)), std]
            ranks = [np.nanquantile(kept, q, axis=-1) for q in quantiles]
        return np.stack([*moments, *ranks, (~finite).sum(-1)], axis=-1)

    summary = xr.apply_ufunc(
        describe,
        table,
        input_core_dims=[["repeat"]],
        output_core_dims=[["statistic"]],
        on_missing_core_dim="copy",
    )
    return summary.assign_coords(statistic=labels)
