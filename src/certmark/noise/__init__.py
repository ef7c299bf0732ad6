"""Noise distributions, and how they are drawn exactly on the 8-bit grid."""

from certmark.errors import InputError
from certmark.noise.gaussian import Gaussian

Noise = Gaussian

_SIGMA_RANGE = 1e-3, 10.0


def parse_noise(noise: "str | Noise") -> Noise:
    """The noise that a text such as `gaussian:0.25` names."""
    name, _, number = str(noise).partition(":")
    if name.strip().lower() != "gaussian":
        raise InputError(f"unknown noise {noise!r}; write it as gaussian:0.25")
    try:
        sigma = float(number)
    except ValueError:
        raise InputError(f"noise {noise!r} needs a standard deviation: gaussian:0.25") from None
    least, most = _SIGMA_RANGE
    if not least <= sigma <= most:
        raise InputError(
            f"the standard deviation in {noise!r} must be from {least} to {most}, "
            "on pixels that run from 0 to 1"
        )
    return Gaussian(sigma)
