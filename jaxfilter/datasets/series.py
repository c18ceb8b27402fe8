"""Loading the series that ship with the package."""

from importlib import resources
from typing import NamedTuple

import numpy as np


class Series(NamedTuple):
    """Times `(T,)`, observations `(T,)`, and where they come from."""

    ts: np.ndarray
    ys: np.ndarray
    credit: str


def nile() -> Series:
    """The annual flow of the Nile at Aswan from 1871 to 1970, in 10⁸ m³."""
    with (resources.files("jaxfilter.datasets") / "nile.csv").open() as file:
        years, volumes = np.loadtxt(file, delimiter=",", skiprows=1, unpack=True)
    credit = (
        "Public domain, as distributed with statsmodels. First analysed in G. W. Cobb (1978), "
        "The problem of the Nile, Biometrika 65(2), 243-251."
    )
    return Series(years.astype(int), volumes, credit)
