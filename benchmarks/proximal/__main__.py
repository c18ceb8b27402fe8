"""Print the tables of the proximal steps and filters."""

import argparse

import jax
import numpy as np

from . import double_well, steps

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0, help="Picks the laws and the data.")
rng = np.random.default_rng(parser.parse_args().seed)
jax.config.update("jax_enable_x64", True)
steps.run(rng)
double_well.run(rng)
