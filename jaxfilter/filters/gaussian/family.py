"""The family of Beneš, Daum and Yau, whose filters keep the form exp(φ) N(m, P).

It needs a noise Q that is the same at every state, a linear observation, and

    f - Q∇φ  affine in x,        U = ∂φ/∂t + Lφ - ½ Γφ  quadratic in x.
"""

from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ...distributions import Gaussian, TiltedGaussian
from ...models import Model, Row
from ...models.continuous import AbstractDiffusion
from ...models.generators import diffusion_carre_du_champ, diffusion_generator
from ...models.observations import is_linear
from ...models.resolution import varies_within
from ...numerics.derivatives import depends_on
from ...numerics.linalg import diagonal, epsilon, matvec, safe_sqrt, short_sum
from ...numerics.status import Status, first_failure, flag
from ..base import Info
from ..continuous import diffusion_of, known_prior
from .linearised import gaussian, observe

Law = Gaussian | TiltedGaussian

# How many standard deviations from the mean each probe lies, in directions with no symmetry.
_PROBE_REACHES = np.array([1.1, -2.3, 3.0, -0.6])


class System(NamedTuple):
    """F, Q, and the Hessian S of U: all that the covariance needs."""

    matrix: Float[Array, "d d"]
    intensity: Float[Array, "d d"]
    curvature: Float[Array, "d d"]


class Untilted(NamedTuple):
    """The model at time `t`, once exp(φ) has been divided out of the density."""

    dynamics: AbstractDiffusion
    law: Law
    t: Array
    row: Row

    def drift(self, x: Float[Array, " d"]) -> Float[Array, " d"]:
        drift = self.dynamics.drift_at(x, self.t, self.row)
        if isinstance(self.law, Gaussian):
            return drift
        return drift - matvec(self.intensity(x), jax.grad(self.law.potential_at)(x, self.t))

    def intensity(self, x: Float[Array, " d"]) -> Float[Array, "d d"]:
        return self.dynamics.intensity_at(x, self.t, self.row)

    def loss(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        """U, the rate at which mass is lost."""
        return short_sum(self._loss_terms(x))

    def system(self, x: Float[Array, " d"]) -> System:
        return System(jax.jacfwd(self.drift)(x), self.intensity(x), jax.hessian(self.loss)(x))

    def misfit(self, system: System, centre: Array, offsets: Array, quadratic: bool) -> Array:
        """How far the drift is from affine, and U from quadratic, against the terms in them."""
        value, slope = jax.value_and_grad(self.loss)(centre)

        def probe(offset: Array) -> tuple[Array, Array, Array, Array]:
            x, terms = centre + offset, self._loss_terms(centre + offset)
            slant = self.drift(x) - self.drift(centre) - matvec(system.matrix, offset)
            bend = (
                short_sum(terms)
                - value
                - short_sum(offset * (slope + matvec(system.curvature, offset) / 2))
            )
            pace = jnp.abs(self.dynamics.drift_at(x, self.t, self.row)) + matvec(
                jnp.abs(system.matrix), jnp.abs(x)
            )
            return jnp.abs(slant), pace, jnp.abs(bend), short_sum(jnp.abs(terms))

        slant, pace, bend, size = (part.max(axis=0) for part in jax.vmap(probe)(offsets))
        pace += jnp.sqrt(diagonal(system.intensity) * size)
        errors = jnp.where(slant == 0, 0, slant / pace).max()
        return jnp.maximum(errors, jnp.where(bend == 0, 0, bend / size)) if quadratic else errors

    def _loss_terms(self, x: Float[Array, " d"]) -> Float[Array, " 3"]:
        law, t = self.law, self.t
        if isinstance(law, Gaussian):
            return jnp.zeros(3, x.dtype)

        def potential(x: Array) -> Array:
            return law.potential_at(x, t)

        ageing = jax.jvp(lambda t: law.potential_at(x, t), (t,), (jnp.ones_like(t),))[1]
        spread = diffusion_carre_du_champ(self.dynamics, potential, potential, x, t, self.row)
        change = diffusion_generator(self.dynamics, potential, x, t, self.row)
        return jnp.stack([ageing, change, -spread / 2])


def first_member(model: Model, user: object) -> Law:
    """The prior, once the parts of the model are known to be of the right kinds."""
    name = type(user).__name__
    diffusion_of(model, user)
    for part, fits, wanted in [
        ("prior", isinstance(model.prior, Law), "a Gaussian or TiltedGaussian prior"),
        ("observation", is_linear(model.observation), "a LinearObservation, or its Increments"),
    ]:
        if not fits:
            raise TypeError(
                f"{name} needs {wanted}, but `model.{part}` is not one. GridFilter and "
                "BranchingFilter serve any diffusion."
            )
    prior = known_prior(model, None, user)
    assert isinstance(prior, Law)
    if isinstance(prior, TiltedGaussian) and model.dynamics.angles:
        raise TypeError(f"{name} takes no angles with a TiltedGaussian. Use GridFilter.")
    return rebased(prior, gaussian(base_of(prior).mean, base_of(prior).cov))


def require_even_noise(model: Model, row: Row, user: object) -> None:
    dynamics, t = diffusion_of(model, user), row.t.astype(row.dt.dtype)
    state = jax.ShapeDtypeStruct((model.size,), row.dt.dtype)
    if depends_on(lambda x: dynamics.diffusion_at(x, t, row), state):
        raise TypeError(
            f"{type(user).__name__} needs a `diffusion` that does not depend on the state. Use "
            "GridFilter or ProjectionFilter."
        )


def base_of(law: Law) -> Gaussian:
    return law if isinstance(law, Gaussian) else law.base


def rebased(law: Law, base: Gaussian, t: Array | None = None) -> Law:
    if isinstance(law, Gaussian):
        return base
    t = law.t if t is None else t.astype(law.t.dtype)
    return eqx.tree_at(lambda old: (old.base, old.t), law, (base, t))


def tilted_report(before: Law, after: Law, info: Info) -> Info:
    """Turn the log mass that the Gaussian factor gained into that of the whole density."""
    if isinstance(before, Gaussian) or isinstance(after, Gaussian):
        return info
    summary = after.summary()
    term = info.log_likelihood + (summary.log_mass - before.summary().log_mass)
    return Info(term, first_failure(info.status, summary.status), info.diagnostics)


def observe_member(model: Model, law: Law, row: Row) -> tuple[Law, Info]:
    base, info = observe(model, base_of(law), row)
    after = rebased(law, base)
    return after, tilted_report(law, after, info)


def membership(untilted: Untilted, system: System, start: Law, quadratic: bool) -> Int[Array, ""]:
    """Probe the family's conditions where the belief now lies, and on the way there."""
    law, row = untilted.law, untilted.row
    widths = safe_sqrt(law.var + row.dt * diagonal(system.intensity))
    tolerance = max(1e-6, 1000 * epsilon(widths))
    directions = np.cos(np.outer(np.arange(4) + 0.3, np.arange(len(widths))) * 2.4)
    nearby = jnp.asarray(_PROBE_REACHES[:, None] * directions, widths.dtype) * widths[None, :]
    behind = (start.mean - law.mean)[None, :] * jnp.asarray([[0.4], [1.0]], widths.dtype)
    outside = untilted.misfit(system, law.mean, jnp.vstack([nearby, behind]), quadratic) > tolerance
    if isinstance(start, TiltedGaussian) and varies_within(
        partial(start.potential_at, widths), row
    ):
        lag = jnp.abs(start.t - row.t_prev.astype(widths.dtype))
        outside |= lag > tolerance * row.dt + 4 * epsilon(lag) * jnp.abs(start.t)
    return flag(outside, Status.NOT_IN_FAMILY)
