"""A density carried along the trajectories of an ODE."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ...distributions import Gaussian, Trajectories
from ...models import SDE, Model, Row
from ...numerics.angles import wrap
from ...numerics.quadrature import gauss_hermite
from ...numerics.random import require_key
from ...numerics.status import Status, flag
from ...numerics.trees import as_count, compiled, describe
from ..base import AbstractFilter, Info, Key
from ..continuous import known_prior
from ..gaussian.averages import Nodes


class Liouville(AbstractFilter):
    """Trajectories of an ODE, each with the density there: d(log ρ)/dt = -div f.

    It is a method for `jf.propagate`, and takes no data. The belief is `Trajectories`.

    Args:
        n: The number of trajectories, which start at draws from the prior.
        order: In place of `n`, the Gauss-Hermite nodes per axis of a Gaussian prior.

    Example:
        >>> system = jf.Gaussian(1.0, 0.25), jf.SDE(lambda x, t, u: -x, dt=0.01)
        >>> out = jf.propagate(jf.Liouville(order=3), system, [1.0], save=jf.Save(beliefs=True))
        >>> print(f"{out.mean[0, 0]:.4f} {out.beliefs.log_density[0, 1]:.4f}")
        0.3679 0.7742
    """

    n: int | None = eqx.field(static=True)
    order: int | None = eqx.field(static=True)

    def __init__(self, n: int | None = None, order: int | None = None) -> None:
        if n is not None and order is not None:
            raise ValueError("Give Liouville one of `n` and `order`.")
        self.order = None if order is None else as_count(order, "order")
        self.n = as_count(1000 if n is None else n, "n") if order is None else None

    def init(self, model: Model, key: Key = None) -> Trajectories:
        angles, prior = _flow(model).angles, model.prior
        if not hasattr(prior, "log_prob") or (self.order and not isinstance(prior, Gaussian)):
            raise TypeError(
                "Liouville needs a prior with a density: a Gaussian, or without `order` a "
                f"TiltedGaussian or a GridDensity too; got {describe(prior)}."
            )
        law: Any = known_prior(model, key, self)
        if self.n is None:
            _, _, columns, weights = Nodes.of(law, gauss_hermite(law.size, self.order))
            points = columns.T
        else:
            points, score = law.represent(require_key(key, self), self.n)
            weights = jax.nn.softmax(jnp.zeros_like(points[:, 0]) if score is None else score)
        return Trajectories(wrap(points, angles), weights, jax.vmap(law.log_prob)(points), angles)

    def belief(self, carry: Trajectories) -> Trajectories:
        return carry

    @compiled
    def predict(self, model: Model, carry: Trajectories, row: Row, key: Key = None) -> Trajectories:
        flow = _flow(model)

        def with_divergence(state: Float[Array, " k"], t: Array, u: Any) -> Float[Array, " k"]:
            drift, along = jax.linearize(lambda x: flow.drift_at(x, t, row), state[:-1])
            slopes = jax.vmap(along)(jnp.eye(len(drift), dtype=drift.dtype))
            return jnp.append(drift, -jnp.trace(slopes))

        extended = SDE(with_divergence, dt=flow.dt, max_steps=flow.max_steps, angles=flow.angles)
        states = jnp.column_stack([carry.points, carry.log_density])
        states = extended.propagate(jax.random.key(0), states, row).points
        return Trajectories(states[:, :-1], carry.masses, states[:, -1], carry.angles)

    def update(
        self, model: Model, carry: Trajectories, row: Row, key: Key = None
    ) -> tuple[Trajectories, Info]:
        flat = jnp.isnan(carry.log_density).all() & jnp.isfinite(carry.points).all()
        status = jnp.where(row.observed.any(), Status.TAKES_NO_DATA, flag(flat, Status.DEGENERATE))
        return carry, Info(jnp.zeros_like(row.dt), status)


def _flow(model: Model) -> SDE:
    if not isinstance(model.dynamics, SDE) or model.dynamics.diffusion is not None:
        raise TypeError(
            "Liouville needs an ODE: an SDE without `diffusion`. With noise, use ProximalGrid, "
            "GridFilter or ParticleFilter."
        )
    return model.dynamics
