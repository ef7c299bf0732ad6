"""How votes become a certificate: by sampling under additive noise, by counting under splitting."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

from scipy.special import ndtr

from certmark.data.images import Batch
from certmark.errors import InputError, require_at_least
from certmark.noise import Noise, Sampler
from certmark.noise.grid import PIXEL_ERROR, GridSampler
from certmark.noise.splitting import Splitting
from certmark.smoothing.limits import TooFewDraws, require_enough_draws
from certmark.stats.counting import CountRule, lattice_radius
from certmark.stats.radii import MOST_PIXELS, Radius
from certmark.stats.radii.box import Rooms
from certmark.stats.stopping import CertifyRule, Sampling, Verdict


class Proof(Protocol):
    alpha: float
    fingerprint: str
    uses_box: bool
    """Whether its radii gain from the pixels' lying from 0 to 1, and so depend on the image."""

    def sample(self, label: int | None) -> Sampling[Verdict]: ...

    def radius(self, verdict: Verdict, rooms: Rooms | None) -> tuple[float, str]:
        """And the name of the bound that gives it. `rooms` are from `rooms_for`."""


def rooms_for(proof: Proof, image: Callable[[], Batch]) -> Rooms | None:
    """The image, as the noise is added to it, is read only if the radius depends on it."""
    if not proof.uses_box:
        return None
    pixels = image()
    low, high = pixels.min(), pixels.max()
    if not 0 <= low <= high <= 1:  # an `Images` may have been given other pixels since it was read
        raise InputError(f"an image has pixels from {low:g} to {high:g}; expected from 0 to 1")
    return Rooms.of(pixels, PIXEL_ERROR)


def require_ball(norm: float, dimension: int) -> None:
    if not norm >= 1:
        raise InputError(f"--norm must be at least 1, not {norm:g}: below 1 it is not a norm")
    require_at_least("--dim", dimension, 1)
    if dimension > MOST_PIXELS:
        raise InputError(f"an image has at most {MOST_PIXELS:,} pixel values, not {dimension:,}")


def ideal_radius(
    noise: Noise, norm: float, dimension: int, probability: float, *, in_box: bool = False
) -> tuple[float, str]:
    """For the noise itself, with no allowance for its sampler or for float32 pixels."""
    if isinstance(noise, Splitting):
        levels = CountRule(noise.passes).safe_levels(probability)
        return lattice_radius(levels, norm, dimension), "splitting"
    return Radius(noise.density, noise.sigma, norm, dimension, in_box=in_box).proved(probability)


def telling_radii(noise: Noise, norm: float, dimension: int) -> list[float]:
    """Radii to report when none are asked for: in L2 under Gaussian noise, 0, σ, 2σ and 3σ."""
    radii = (ideal_radius(noise, norm, dimension, float(ndtr(score)))[0] for score in range(4))
    return sorted({float(f"{radius:.3g}") for radius in radii})


def proof_for(
    sampler: Sampler,
    norm: float,
    dimension: int,
    radii: Sequence[float],
    draws: int,
    alpha: float,
    in_box: bool = True,
) -> Proof:
    """Refuses radii that no votes could show."""
    require_ball(norm, dimension)
    if isinstance(sampler, GridSampler):
        return _Sampled(sampler, norm, dimension, radii, draws, alpha, in_box)
    return _Counted(sampler.noise, norm, dimension, radii, draws)


def proof_of_reachable(
    sampler: Sampler,
    norm: float,
    dimension: int,
    radii: Sequence[float],
    draws: int,
    alpha: float,
    in_box: bool,
) -> Proof:
    """The same, without those of the sorted `radii` that no votes could show."""
    for count in range(len(radii), 0, -1):
        with suppress(InputError):
            if radii[count - 1] < math.inf:
                return proof_for(sampler, norm, dimension, radii[:count], draws, alpha, in_box)
    return proof_for(sampler, norm, dimension, (0.0,) if radii else (), draws, alpha, in_box)


def counting_rule(noise: Splitting, draws: int) -> CountRule:
    if draws < noise.passes:
        message = f"{noise} takes {noise.passes} passes; give --draws {noise.passes}"
        raise TooFewDraws(message, noise.passes)
    return CountRule(noise.passes)


class _Sampled:
    def __init__(
        self,
        sampler: GridSampler,
        norm: float,
        dimension: int,
        radii: Sequence[float],
        draws: int,
        alpha: float,
        in_box: bool,
    ) -> None:
        noise, error = sampler.noise, sampler.error(dimension)
        bound = self._bound = Radius(
            noise.density, noise.sigma, norm, dimension, error, PIXEL_ERROR, in_box
        )
        majority, targets = bound.probability_for(0), [*map(bound.probability_for, radii)]

        def rule(draws: int) -> CertifyRule:
            return CertifyRule(draws, alpha, majority, targets, radius=bound.at)

        goal = f"radius {max(radii):g}" if radii else "a certificate"
        require_enough_draws(
            draws,
            lambda n: max([majority, *targets]) < 1 and rule(n).can_succeed(),
            f"{goal} at α = {alpha:g}",
        )
        self._rule = rule(draws)
        self.alpha, self.fingerprint = alpha, self._rule.plan.fingerprint
        self.uses_box = bound.uses_box

    def sample(self, label: int | None) -> Sampling[Verdict]:
        return self._rule.sample(label)

    def radius(self, verdict: Verdict, rooms: Rooms | None) -> tuple[float, str]:
        return self._bound.proved(verdict.probability, rooms)


class _Counted:
    alpha = 0.0
    fingerprint = "every pass"
    uses_box = False

    def __init__(
        self, noise: Splitting, norm: float, dimension: int, radii: Sequence[float], draws: int
    ) -> None:
        self._rule, self._ball = counting_rule(noise, draws), (norm, dimension)
        largest = lattice_radius(noise.passes // 2, *self._ball)
        if max(radii, default=0) > largest:
            raise InputError(
                f"radius {max(radii):g} is out of reach: {noise} proves at most {largest:.4g}"
            )

    def sample(self, label: int | None) -> Sampling[Verdict]:
        return self._rule.sample()

    def radius(self, verdict: Verdict, rooms: Rooms | None) -> tuple[float, str]:
        return lattice_radius(verdict.safe_levels, *self._ball), "splitting"
