"""The schemes that `mark` can use. Only the default has a proved error rate."""

import inspect
from collections import UserDict
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from certmark.errors import InputError
from certmark.models.user_code import build_from_code, names_code
from certmark.watermark.scheme import Scheme


class _Table(UserDict[str, Any]):
    """A scheme is imported when it is looked up, since most need PyTorch."""

    def __getitem__(self, name: str) -> type[Scheme]:
        kind: type[Scheme] = resolve_name(f"{__name__}.{self.data[name]}")
        return kind


SCHEMES: Mapping[str, type[Scheme]] = _Table(
    {
        "unlearning": "unlearning:Unlearning",
        "published": "published:Published",
        "adi": "triggers:Adi",
        "zhang-content": "triggers:ZhangContent",
        "zhang-noise": "triggers:ZhangNoise",
        "zhang-unrelated": "triggers:ZhangUnrelated",
        "uchida": "uchida:Uchida",
        "ptynet": "ptynet:PtyNet",
    }
)


def choose_scheme(scheme: str | Scheme) -> Scheme:
    """From a name with any settings, such as `published,beta=2`, or the user's `module:Class`."""
    if isinstance(scheme, Scheme):
        return scheme
    if names_code(scheme):
        built: object = build_from_code(scheme, "scheme")[0]
        if not isinstance(built, Scheme):
            raise InputError(f"{scheme} is not a certmark.Scheme")
        return built
    name, *settings = "".join(scheme.lower().split()).split(",")
    if name not in SCHEMES:
        raise InputError(f"unknown scheme {name!r}; choose from {', '.join(SCHEMES)}")
    kind, values = SCHEMES[name], {}
    known = list(inspect.signature(kind).parameters)
    for setting, _, value in (each.partition("=") for each in settings):
        if setting not in known:
            raise InputError(
                f"{name} has no setting {setting!r}; it has {', '.join(known) or 'none'}"
            )
        try:
            values[setting] = float(value)
        except ValueError:
            raise InputError(f"{setting} takes a number, not {value!r}") from None
    return kind(**values)


def scheme_of_key(name: str, given: str | Scheme | None) -> Scheme:
    """A key's own word never causes an import."""
    if given is None and name not in SCHEMES:
        raise InputError(
            f"the key is for the unknown scheme {name!r}; for your own, give --scheme module:Class"
        )
    scheme = SCHEMES[name]() if given is None else choose_scheme(given)
    if scheme.name != name:
        raise InputError(f"the key is for the scheme {name!r}, not {scheme.name!r}")
    return scheme
