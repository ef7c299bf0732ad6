"""`radius`: what a top-class probability proves, and how much the proof gives away."""

from collections.abc import Iterator
from dataclasses import dataclass

from certmark.errors import InputError, RunError
from certmark.noise import Noise, parse_noise
from certmark.noise.splitting import Splitting
from certmark.randomness import derive_seed, new_secret
from certmark.rendering.numbers import radius_text
from certmark.settings import job
from certmark.settings.smoothing import RadiusSettings
from certmark.smoothing.proofs import ideal_radius, require_ball
from certmark.stats.radii import Radius
from certmark.stats.radii.search import search as search_directions

_MONTE_CARLO_ERROR = 0.03
_SEARCHABLE = 0.51, 1 - 1e-7


@dataclass(frozen=True)
class RadiusResult:
    certified: float
    """The radius that is proved."""
    bound: str
    searched: float | None
    """The length of the shortest harmful shift that was found: an estimate, not a certificate."""
    direction: tuple[tuple[int, float], ...] | None
    """For the shift that was found, how many pixels move, and by what share of the largest move."""
    noise: str
    norm: str
    dim: int
    p: float
    notes: tuple[str, ...]


@job(RadiusSettings)
def radius(settings: RadiusSettings) -> RadiusResult:
    """Work out the radius that is proved when the top class has probability at least `p`.

    This is for ideal noise, so `certify`, which also allows for rounding, proves slightly less.
    In L1 it may prove more, since pixels stay from 0 to 1, and a note then says how much.
    `search` runs the search of Li et al. (2024), which estimates the true radius from above.
    """
    noise, norm, dim, p = parse_noise(settings.noise), settings.norm, settings.dim, settings.p
    require_ball(norm, dim)
    if settings.compare and settings.plot is None:
        raise InputError("--compare adds a curve to a plot; give --plot FILE")
    certified, bound = ideal_radius(noise, norm, dim, p)
    searched, direction = (
        _search(noise, norm, dim, p, settings.seed) if settings.search else (None, None)
    )
    if searched is not None:
        if searched < certified * (1 - _MONTE_CARLO_ERROR):
            raise RunError(f"the search found {searched}, inside the proved {certified}: a bug")
        searched = max(searched, certified)  # anything less is the estimate's own error
    if settings.plot is not None:
        from certmark.rendering.radius_curves import plot_radii

        norms = sorted({1, 2, float("inf"), norm})
        plot_radii(settings.plot, [noise, *settings.compare], norms=norms, dim=dim)
    notes = tuple(_notes(noise, norm, dim, p, certified))
    return RadiusResult(
        certified, bound, searched, direction, str(noise), f"{norm:.15g}", dim, p, notes
    )


def _search(
    noise: Noise, norm: float, dim: int, p: float, seed: int | None
) -> tuple[float, tuple[tuple[int, float], ...] | None]:
    if isinstance(noise, Splitting):
        raise InputError("splitting noise has no density to search over; its radius is exact")
    if p <= 0.5:
        return 0.0, None
    if not _SEARCHABLE[0] <= p <= _SEARCHABLE[1]:
        raise InputError(
            f"--search needs --p from {_SEARCHABLE[0]} to {_SEARCHABLE[1]}: beyond, its "
            "Monte Carlo error would swamp the result"
        )
    found = search_directions(noise.density, norm, dim, p, derive_seed(new_secret("search", seed)))
    return noise.sigma * found.radius, found.direction


def _notes(noise: Noise, norm: float, dim: int, p: float, certified: float) -> Iterator[str]:
    if noise.table is not None:
        yield "this holds for certmark's table of your density, so draw the noise with certmark"
    if (boxed := ideal_radius(noise, norm, dim, p, in_box=True)[0]) > certified:
        yield (
            "this allows any change; among images with pixels from 0 to 1, which is what "
            f"`certify` covers, the radius is at least {radius_text(boxed)}"
        )
    if p <= 0.5:
        yield "the true radius is zero: a class with no majority need not be the top one"
    elif isinstance(noise, Splitting):
        yield "this holds among 8-bit images only"
        if certified == 0:
            yield "the radius is zero: the votes allow no move of one level in this norm"
    elif power := Radius(noise.density, noise.sigma, norm, dim).shrinkage:
        yield f"the true radius vanishes with the dimension d, about as d^-{power:.3g}"
