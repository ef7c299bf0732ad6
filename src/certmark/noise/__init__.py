"""Noise distributions, and how they are drawn exactly on the 8-bit grid."""

import math
from collections.abc import Callable
from typing import TypeAlias

from certmark.errors import InputError
from certmark.noise.additive import Additive, require_sigma
from certmark.noise.grid import GridSampler as GridSampler
from certmark.noise.splitting import SplitSampler as SplitSampler
from certmark.noise.splitting import Splitting
from certmark.stats import densities

Noise: TypeAlias = Additive | Splitting
Sampler: TypeAlias = GridSampler | SplitSampler

_FORMS = (
    "gaussian:0.25, laplace:0.5, uniform:0.5, gennorm:0.5,beta=0.75, pareto:0.5,beta=4, "
    "cauchy:0.5 or splitting:0.5"
)
_LARGEST_SHAPE = 1000
_SMALLEST_SHAPE = 0.1


def _generalised_normal(beta: float) -> densities.Density:
    if not _SMALLEST_SHAPE <= beta <= _LARGEST_SHAPE:
        raise InputError(
            f"gennorm's beta must be from {_SMALLEST_SHAPE} to {_LARGEST_SHAPE}, not {beta:g}; "
            "beyond that it is the noise called uniform"
        )
    special = {1.0: densities.Laplace(), 2.0: densities.Gaussian()}
    return special.get(beta) or densities.GeneralisedNormal(beta)


def _pareto(beta: float) -> densities.Density:
    if not beta > 2:
        raise InputError(
            f"Pareto noise with beta={beta:g} has no variance, so it has no standard deviation; "
            "give a beta above 2, or use cauchy"
        )
    if beta > _LARGEST_SHAPE:
        raise InputError(f"pareto's beta is at most {_LARGEST_SHAPE}; beyond that it is laplace")
    return densities.Pareto(beta)


_PLAIN: dict[str, densities.Density] = {
    "gaussian": densities.Gaussian(),
    "laplace": densities.Laplace(),
    "uniform": densities.Uniform(),
    "cauchy": densities.Cauchy(),
}
_SHAPED: dict[str, Callable[[float], densities.Density]] = {
    "gennorm": _generalised_normal,
    "pareto": _pareto,
}


def parse_noise(noise: str | Noise) -> Noise:
    """The noise that a text such as `gaussian:0.25` or `gennorm:0.5,beta=0.75` names."""
    if isinstance(noise, Additive | Splitting):
        return noise
    family, _, settings = "".join(str(noise).lower().split()).partition(":")
    if family == "custom":
        raise InputError(f"{noise!r} is stored in the model that it hardened; leave --noise out")
    if family not in (*_PLAIN, *_SHAPED, "splitting"):
        raise InputError(f"unknown noise {noise!r}; write it as {_FORMS}")
    size, shaped, shape = settings.replace("β", "beta").partition(",beta=")
    try:
        sigma, beta = float(size), float(shape) if shaped else math.nan
    except ValueError:
        sigma = beta = math.nan
    if math.isnan(sigma) or math.isnan(beta) == (family in _SHAPED):
        example = f"{family}:0.5{',beta=4' * (family in _SHAPED)}"
        raise InputError(f"cannot read the noise {noise!r}; write it as {example}")
    require_sigma(sigma, repr(noise))
    if family == "splitting":
        return Splitting(sigma)
    density = _SHAPED[family](beta) if family in _SHAPED else _PLAIN[family]
    family = next((name for name, plain in _PLAIN.items() if plain == density), family)
    return Additive(family, sigma, density, beta if family in _SHAPED else None)


def sampler_for(noise: Noise) -> Sampler:
    return SplitSampler(noise) if isinstance(noise, Splitting) else GridSampler(noise)
