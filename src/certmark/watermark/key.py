"""The key: what a scheme fixed, the secret, and the coins that follow from the two."""

import hashlib
import hmac
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import safe_open

from certmark.errors import InputError, reading, require_known_version
from certmark.files import KEY_ENTRY, write_atomically
from certmark.models.spec import Record
from certmark.randomness import digest


class _Header(Record):
    version: Literal[1] = 1
    scheme: str
    model_sha256: str
    secret: str
    seeded: bool
    checksum: str


@dataclass(frozen=True, eq=False)
class Key:
    scheme: str
    arrays: Mapping[str, NDArray[Any]] = field(repr=False)
    """What the scheme fixed before the coins: probes, mostly."""
    model_sha256: str
    """Of the unmarked model's tensors."""
    secret: bytes = field(repr=False)
    seeded: bool = False
    """Whether the secret came from `--seed`, and so can be guessed."""

    @cached_property
    def commitment(self) -> bytes:
        """A hash of all that was fixed before the coins."""
        parts = []
        for name, array in sorted(self.arrays.items()):
            portable = array.astype(array.dtype.newbyteorder("<"))
            parts.append(digest(name, portable.dtype.str, str(array.shape), portable.tobytes()))
        return digest(self.scheme, self.model_sha256, *parts)

    def heads(self, count: int) -> NDArray[np.bool_]:
        """The first `count` coins."""
        return toss(self.secret, self.commitment, count)

    def save(self, path: Path) -> None:
        header = _Header(
            scheme=self.scheme,
            model_sha256=self.model_sha256,
            secret=self.secret.hex(),
            seeded=self.seeded,
            checksum=self.checksum,
        )
        arrays = {name: np.asarray(each, order="C") for name, each in self.arrays.items()}
        content = safetensors.numpy.save(arrays, {KEY_ENTRY: header.model_dump_json()})
        try:
            write_atomically(path, content, private=True, replace=False)
        except FileExistsError:
            raise InputError(f"{path} already exists, and a key is never overwritten") from None

    @staticmethod
    def load(path: Path) -> "Key":
        with reading(path, "a certmark key"), safe_open(path, "np") as file:
            text = (file.metadata() or {}).get(KEY_ENTRY)
            if text is None:
                raise InputError(f"{path} is not a certmark key")
            require_known_version(path, json.loads(text)["version"], 1)
            header = _Header.model_validate_json(text)
            names = file.keys()
            arrays = {name: file.get_tensor(name).copy() for name in names}
            secret = bytes.fromhex(header.secret)
            key = Key(header.scheme, arrays, header.model_sha256, secret, header.seeded)
        if key.checksum != header.checksum:
            raise InputError(f"{path} is damaged: its contents do not match its checksum")
        return key

    @property
    def checksum(self) -> str:
        return digest("checksum", self.commitment, self.secret, self.seeded).hex()


def toss(secret: bytes, commitment: bytes, count: int, slot: int = 0) -> NDArray[np.bool_]:
    """Fair coins, the same on every machine. Each `slot` has its own."""
    seed = hmac.digest(secret, digest("coins", commitment, slot), "sha256")
    stream = np.frombuffer(hashlib.shake_256(seed).digest(-(-count // 8)), np.uint8)
    return np.unpackbits(stream)[:count].astype(bool)
