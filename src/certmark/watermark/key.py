"""The key: what a scheme fixed, the secret, and the coins that follow from the two."""

import hashlib
import hmac
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from certmark.errors import InputError
from certmark.models.spec import Record
from certmark.randomness import digest

MOST_SLOTS = 100_000

Arrays = Mapping[str, NDArray[Any]]


class Recipient(Record):
    """The defaults are what a bare name in a key of version 1 means."""

    name: str
    slot: int = Field(ge=1, lt=MOST_SLOTS)
    """Slot 0 is the owner's own."""
    by_name: bool = False
    """Whether the coins follow from the name, and not from the slot."""
    issued: bool = True
    """Whether a `mark` for this name has finished."""


class Registration(Record):
    """What ties a key to a claim. A judge takes none of it from the key."""

    statement: str
    """The hash of the signed statement."""
    slots: int
    needed_log10_p: float = 0
    """What one look must reach for a judge with the usual allowances."""
    randomness: str | None = None
    """From the judge or the beacon. Until it comes, the key has no coins."""


@dataclass(frozen=True, eq=False)
class Key:
    scheme: str
    arrays: Arrays = field(repr=False)
    """What the scheme fixed before the coins, as it is stored. `Parts` reads the default's."""
    model_sha256: str
    """Of the unmarked model's tensors."""
    secret: bytes = field(repr=False)
    seeded: bool = False
    """Whether the secret came from `--seed`, and so can be guessed."""
    recipients: tuple[Recipient, ...] = ()
    registration: Registration | None = None
    slot: int = 0
    """Whose coins `heads` gives. It is not stored."""

    @cached_property
    def commitment(self) -> bytes:
        """A hash of all that was fixed before the coins."""
        parts = []
        for name, array in sorted(self.arrays.items()):
            portable = array.astype(array.dtype.newbyteorder("<"))
            parts.append(digest(name, portable.dtype.str, str(array.shape), portable.tobytes()))
        return digest(self.scheme, self.model_sha256, *parts)

    @property
    def origin(self) -> bytes:
        """With the secret and a `stream`, all that the coins depend on."""
        if self.registration is None:
            return self.commitment
        if self.registration.randomness is None:
            raise InputError(
                "the key has no coins yet: give its claim the judge's nonce or the beacon's round "
                "with `certmark claim complete`"
            )
        later = self.registration.statement, self.registration.randomness
        return digest("claimed", self.commitment, *later)

    def heads(self, count: int) -> NDArray[np.bool_]:
        """The first `count` coins."""
        return toss(self.secret, self.origin, count, self.stream(self.slot))

    def stream(self, slot: int) -> int | str:
        """What sets a slot's coins apart. In a claim it is never a name, which an owner chooses."""
        holder = self.holders.get(slot)
        if holder and holder.by_name and self.registration is None:
            return f"name {holder.name.casefold()}"
        return slot

    @cached_property
    def holders(self) -> dict[int, Recipient]:
        return {each.slot: each for each in self.recipients}

    @property
    def slots(self) -> range:
        return range(1 + max(self.holders, default=0))

    def for_recipient(self, name: str | None) -> "Key":
        return replace(self, slot=next((e.slot for e in self.recipients if e.name == name), 0))

    @property
    def id(self) -> str:
        """Names the key in public, and gives nothing away."""
        return digest("id", self.commitment, self.secret)[:8].hex()

    @property
    def checksum(self) -> str:
        claimed = [self.registration.model_dump_json()] if self.registration else []
        named = (  # a recipient that version 1 could store counts as it did there
            each.name if each == Recipient(name=each.name, slot=place) else each.model_dump_json()
            for place, each in enumerate(self.recipients, 1)
        )
        return digest("checksum", self.commitment, self.secret, self.seeded, *named, *claimed).hex()


def toss(secret: bytes, origin: bytes, count: int, stream: int | str = 0) -> NDArray[np.bool_]:
    """Fair coins, the same on every machine. Each `stream` has its own."""
    seed = hmac.digest(secret, digest("coins", origin, stream), "sha256")
    bits = np.frombuffer(hashlib.shake_256(seed).digest(-(-count // 8)), np.uint8)
    return np.unpackbits(bits)[:count].astype(bool)
