"""A control method's progress."""

import jax
from matplotlib.figure import Figure

from ..control import Solution
from ..metrics import relative_error


def convergence(solution: Solution, reference: Solution) -> Figure:
    """The relative error of the gain after each step, against the simulator calls so far."""
    errors = jax.vmap(relative_error, (0, None))(solution.history["gain"], reference.gain)
    figure = Figure(figsize=(7, 4), layout="constrained")
    panel = figure.subplots()
    panel.semilogy(solution.history["simulator_calls"], errors)
    panel.set(xlabel="simulator calls", ylabel="relative error of the gain")
    panel.grid(alpha=0.3, which="both")
    return figure
