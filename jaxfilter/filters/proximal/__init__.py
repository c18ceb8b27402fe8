"""Filtering as gradient descent: proximal steps, and the filters that are made of them."""

from .cloud import ProximalCloud
from .entropic import Entropic
from .flat import L2, Euclidean
from .functionals import L1, Dirichlet, ExpectedLoss, FreeEnergy, Penalised, Projection
from .gaussian import ProximalGaussian
from .grid import ProximalGrid
from .information import KL, FisherRao
from .steps import AbstractMetric, descend, step
from .transforms import Frame, equipartition, symmetrisation
from .wasserstein import Wasserstein
from .wonham import ProximalWonham

__all__ = [
    "KL",
    "L1",
    "L2",
    "AbstractMetric",
    "Dirichlet",
    "Entropic",
    "Euclidean",
    "ExpectedLoss",
    "FisherRao",
    "Frame",
    "FreeEnergy",
    "Penalised",
    "Projection",
    "ProximalCloud",
    "ProximalGaussian",
    "ProximalGrid",
    "ProximalWonham",
    "Wasserstein",
    "descend",
    "equipartition",
    "step",
    "symmetrisation",
]
