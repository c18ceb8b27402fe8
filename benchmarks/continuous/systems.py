"""One family of models, as arrays for NumPy and as a `jf.Model`.

dX = (F X + Q a tanh(aᵀX)) dt + G dW,    dZ = H X dt + dV,    X₀ ∝ cosh(aᵀx) N(0, I / 2)
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jaxfilter as jf

DT = 0.01


class Drift(eqx.Module):
    matrix: jax.Array
    push: jax.Array
    slope: jax.Array

    def __call__(self, x, t, u):
        return self.matrix @ x + self.push * jnp.tanh(self.slope @ x)


class System(NamedTuple):
    F: np.ndarray
    G: np.ndarray
    a: np.ndarray
    H: np.ndarray
    ys: np.ndarray

    @property
    def Q(self):
        return self.G @ self.G.T

    @property
    def ts(self):
        return DT * np.arange(1, len(self.ys) + 1)

    def drift(self, x):
        """At one state, or at a column for each."""
        if not self.a.any():
            return self.F @ x
        return self.F @ x + np.multiply.outer(self.Q @ self.a, np.tanh(self.a @ x))

    def log_weights(self, x, y):
        h = self.H @ x
        return y @ h - DT / 2 * (h * h).sum(0)

    def prior_moments(self):
        return np.zeros(len(self.a)), np.eye(len(self.a)) / 2 + np.outer(self.a, self.a) / 4

    def prior_log_density(self, x):
        return np.logaddexp(self.a @ x, -self.a @ x) - (x * x).sum(0)

    def draw_prior(self, n, rng):
        shifts = np.outer(self.a / 2, rng.choice([-1, 1], n))
        return shifts + rng.standard_normal((len(self.a), n)) / 2**0.5

    def model(self):
        mean, observation = np.zeros(len(self.a)), jf.Increments(jf.LinearObservation(self.H, 1.0))
        if not self.a.any():
            return jf.Model(jf.Gaussian(mean, 0.5), jf.LinearSDE(self.F, self.G), observation)
        drift = Drift(*map(jnp.asarray, (self.F, self.Q @ self.a, self.a)))
        prior = jf.TiltedGaussian(mean, 0.5, jf.LogCosh(self.a))
        return jf.Model(prior, jf.SDE(drift, self.G, dt=DT), observation)


def diffusion(size, length, rng, kind="well"):
    """A double well; with `kind="benes"` a member of the exact family; or one that is `linear`."""
    a = rng.normal(size=size)
    a *= 0 if kind == "linear" else 1.3 / np.linalg.norm(a)
    turn = rng.normal(size=(size, size)) / (4 * size**0.5)
    F = turn - turn.T - 0.8 * np.eye(size)
    if kind == "benes":
        F -= np.outer(a, a @ F) / (a @ a)
    G = 0.8 * np.eye(size) + rng.normal(size=(size, size)) / (8 * size**0.5)
    H = np.linalg.qr(rng.normal(size=(size, (size + 1) // 2)))[0].T
    system = System(F, G, a, H, np.zeros((length, 0)))
    key = jax.random.key(rng.integers(2**31))
    return system._replace(ys=np.asarray(jf.simulate(system.model(), ts=system.ts, key=key)[1]))


class Chain(NamedTuple):
    rates: np.ndarray
    levels: np.ndarray
    ys: np.ndarray

    ts = System.ts

    def model(self):
        return jf.zoo.hidden_markov(
            self.rates, self.levels, np.full_like(self.levels, 1 / len(self.levels))
        )


def chain(size, length, rng):
    rates = rng.random((size, size)) / size
    made = Chain(rates - np.diag(rates.sum(1)), np.linspace(-2, 2, size), np.zeros((length, 0)))
    key = jax.random.key(rng.integers(2**31))
    return made._replace(ys=np.asarray(jf.simulate(made.model(), ts=made.ts, key=key)[1]))
