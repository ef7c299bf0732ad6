"""Symmetric densities for one pixel, each at standard deviation 1 (Cauchy: at scale 1)."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaincc, gammainccinv, ndtr, ndtri

Reals = NDArray[np.float64]


class Density(ABC):
    @abstractmethod
    def log_density(self, distance: Reals) -> Reals:
        """At a `distance` ≥ 0 from the centre, up to a constant."""

    @abstractmethod
    def tail(self, distance: Reals) -> Reals:
        """The chance of passing `distance` ≥ 0 on one side."""

    @abstractmethod
    def distance_for(self, tail: Reals) -> Reals:
        """The inverse of `tail`. No proof relies on its accuracy."""

    @property
    def log_concave(self) -> bool:
        return True

    @property
    def smoothness(self) -> float:
        """A small shift t changes the distribution by a divergence of about t to this power."""
        return 2.0

    @property
    def kinks(self) -> Reals:
        """Distances other than 0 at which the log density bends sharply."""
        return np.empty(0)

    def turning_points(self, shift: float) -> Reals:
        """Where f(x) / f(x + shift) turns, apart from where x or x + shift is 0 or a kink."""
        return np.empty(0)

    def steepest(self, near: Reals, far: Reals) -> Reals | None:
        """How steep the log density gets between two distances. None: there is only one peak."""
        return None

    def cdf(self, values: Reals) -> Reals:
        tail = self.tail(np.abs(values))
        return np.where(values < 0, tail, 1 - tail)

    def quantile(self, probabilities: Reals) -> Reals:
        distance = self.distance_for(np.minimum(probabilities, 1 - probabilities))
        return np.copysign(distance, probabilities - 0.5)


@dataclass(frozen=True)
class Gaussian(Density):
    def log_density(self, distance: Reals) -> Reals:
        return -(distance**2) / 2

    def tail(self, distance: Reals) -> Reals:
        return np.asarray(ndtr(-distance))

    def distance_for(self, tail: Reals) -> Reals:
        return np.asarray(-ndtri(tail))


@dataclass(frozen=True)
class Laplace(Density):
    def log_density(self, distance: Reals) -> Reals:
        return -math.sqrt(2) * distance

    def tail(self, distance: Reals) -> Reals:
        return np.exp(self.log_density(distance)) / 2

    def distance_for(self, tail: Reals) -> Reals:
        return np.asarray(-np.log(2 * tail) / math.sqrt(2))


@dataclass(frozen=True)
class Uniform(Density):
    HALF_WIDTH = math.sqrt(3)

    def log_density(self, distance: Reals) -> Reals:
        return np.where(distance <= self.HALF_WIDTH, 0.0, -np.inf)

    def tail(self, distance: Reals) -> Reals:
        return np.maximum(0.0, self.HALF_WIDTH - distance) / (2 * self.HALF_WIDTH)

    def distance_for(self, tail: Reals) -> Reals:
        return self.HALF_WIDTH * (1 - 2 * tail)

    @property
    def smoothness(self) -> float:
        return 1.0


@dataclass(frozen=True)
class GeneralisedNormal(Density):
    """Proportional to exp(−|x/a|^β)."""

    beta: float

    _FLAT = 1e-20  # below this, exp(−z) is 1, and z itself may underflow

    @property
    def _scale(self) -> float:
        return math.exp((math.lgamma(1 / self.beta) - math.lgamma(3 / self.beta)) / 2)

    @property
    def _peak(self) -> float:
        return 1 / (2 * self._scale * math.gamma(1 + 1 / self.beta))

    def log_density(self, distance: Reals) -> Reals:
        with np.errstate(over="ignore"):
            return np.asarray(-((distance / self._scale) ** self.beta))

    def tail(self, distance: Reals) -> Reals:
        power = -self.log_density(distance)
        flat = 0.5 - distance * self._peak
        return np.where(power < self._FLAT, flat, gammaincc(1 / self.beta, power) / 2)

    def distance_for(self, tail: Reals) -> Reals:
        power = gammainccinv(1 / self.beta, 2 * tail)
        flat = (0.5 - tail) / self._peak
        return np.where(power < self._FLAT, flat, self._scale * power ** (1 / self.beta))

    @property
    def log_concave(self) -> bool:
        return self.beta >= 1

    @property
    def smoothness(self) -> float:
        return min(2.0, 1 + 2 * self.beta)


@dataclass(frozen=True)
class Pareto(Density):
    """Proportional to (1 + |x|/a)^−(β+1), for β > 2."""

    beta: float

    @property
    def _scale(self) -> float:
        return math.sqrt((self.beta - 1) * (self.beta - 2) / 2)

    def log_density(self, distance: Reals) -> Reals:
        return -(self.beta + 1) * np.log1p(distance / self._scale)

    def tail(self, distance: Reals) -> Reals:
        return np.exp(-self.beta * np.log1p(distance / self._scale)) / 2

    def distance_for(self, tail: Reals) -> Reals:
        return np.asarray(self._scale * np.expm1(-np.log(2 * tail) / self.beta))

    @property
    def log_concave(self) -> bool:
        return False


@dataclass(frozen=True)
class Cauchy(Density):
    def log_density(self, distance: Reals) -> Reals:
        return -np.log1p(distance**2)

    def tail(self, distance: Reals) -> Reals:
        return np.arctan2(1, distance) / np.pi

    def distance_for(self, tail: Reals) -> Reals:
        return np.where(tail < 0.5, 1 / np.tan(np.pi * tail), 0.0)

    @property
    def log_concave(self) -> bool:
        return False

    def turning_points(self, shift: float) -> Reals:
        outer = shift / 2 + math.hypot(shift / 2, 1)
        return np.array([-outer, 1 / outer])
