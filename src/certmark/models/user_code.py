"""Building the model that the user names as `file.py:factory`. No other code is ever run."""

import hashlib
import importlib
import importlib.util
import sys
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from certmark.errors import InputError, one_line
from certmark.lazy import is_module
from certmark.urls import is_url


def names_code(text: str) -> bool:
    if is_url(text) or text.startswith(("timm:", "hf:")):
        return False
    place, _, factory = text.rpartition(":")
    dotted = all(part.isidentifier() for part in place.split("."))
    return all(part.isidentifier() for part in factory.split(".")) and (
        place.endswith(".py") or dotted
    )


def build_from_code(text: str, what: str = "model") -> tuple[Any, str]:
    """The model or scheme, and a hash of its name and source file."""
    place, _, name = text.rpartition(":")
    if place.endswith(".py") and not Path(place).is_file():
        raise InputError(f"{place} does not exist")
    try:
        module = _import(place)
        factory: Any = reduce(getattr, name.split("."), module)
        model = factory if is_module(factory) else factory()
    except (Exception, SystemExit) as error:  # its exit status must not become ours
        raise InputError(
            f"cannot build the {what} {text}: {type(error).__name__}: {one_line(error)}"
        ) from error
    if what == "model" and not callable(model):
        raise InputError(f"{text} returned a {type(model).__name__}, not a module or a function")
    source = Path(module.__file__).read_bytes() if module.__file__ else place.encode()
    return model, hashlib.sha256(name.encode() + b"\0" + source).hexdigest()


def _import(place: str) -> ModuleType:
    is_file = place.endswith(".py")
    folder = str(Path(place).resolve().parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)  # so that it finds its neighbours, as it would if run
    if not is_file:
        return importlib.import_module(place)
    spec = importlib.util.spec_from_file_location(f"certmark_user_{Path(place).stem}", place)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
