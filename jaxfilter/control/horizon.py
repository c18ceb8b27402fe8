"""Assembling an ensemble's answer over a finite horizon."""

from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float, Real

from ..numerics.status import Status, first_failure, flag
from ..numerics.trees import all_finite
from .audit import audit
from .ensemble import Heat, terminal_root
from .local import Local
from .solution import Calls, Schedule


class Course(NamedTuple):
    """Rising `times`, and the results in the order found: the last time first."""

    times: Real[Array, " time"]
    probes: tuple[Float[Array, "time d"], Float[Array, "time d m"]]
    gains: Float[Array, "time m d"]
    values: Float[Array, "time d d"]
    spent: Float[Array, " time"]


def finish_horizon(
    heat: Heat, course: Course, calls: Calls, spread: Float[Array, " d"], own_status: Any = 0
) -> Schedule:
    (problem, survey, _), (times, probes, gains, values, spent) = heat, course
    verdict = audit(problem, survey, gains, spread)
    drifting = jax.vmap(lambda rest, b: Local(rest, survey.local.a, b).drifts(problem))(*probes)
    status = first_failure(
        flag(~terminal_root(problem)[1], Status.INVALID_COST),
        flag(~all_finite(probes), Status.NOT_FINITE),
        flag(drifting.any(), Status.NOT_EQUILIBRIUM),
        verdict.status,
        own_status,
    )
    calls = Calls(survey.calls + calls.fixed, calls.each, calls.steps)
    history = {"gain": gains, "simulator_calls": survey.calls + spent}
    return Schedule(
        times, gains[::-1], values[::-1], calls, history, verdict._replace(status=status)
    )
