"""The key: what a scheme fixed, the secret, and the coins that follow from the two."""

import hashlib
import hmac
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certmark.errors import InputError
from certmark.models.spec import Record
from certmark.randomness import digest

MOST_SLOTS = 100_000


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
    arrays: Mapping[str, NDArray[Any]] = field(repr=False)
    """What the scheme fixed before the coins: probes, mostly."""
    model_sha256: str
    """Of the unmarked model's tensors."""
    secret: bytes = field(repr=False)
    seeded: bool = False
    """Whether the secret came from `--seed`, and so can be guessed."""
    recipients: tuple[str, ...] = ()
    """Who has the copies in slots 1, 2 and so on. Slot 0 is the owner's own."""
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
        """With the secret and a slot number, all that the coins depend on."""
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
        return toss(self.secret, self.origin, count, self.slot)

    @property
    def slots(self) -> range:
        return range(1 + len(self.recipients))

    def holder(self, slot: int) -> str | None:
        return self.recipients[slot - 1] if 0 < slot <= len(self.recipients) else None

    def for_recipient(self, name: str | None) -> "Key":
        return replace(self, slot=0 if name is None else 1 + self.recipients.index(name))

    @property
    def id(self) -> str:
        """Names the key in public, and gives nothing away."""
        return digest("id", self.commitment, self.secret)[:8].hex()

    @property
    def checksum(self) -> str:
        claimed = [self.registration.model_dump_json()] if self.registration else []
        later = *self.recipients, *claimed
        return digest("checksum", self.commitment, self.secret, self.seeded, *later).hex()


def toss(secret: bytes, origin: bytes, count: int, slot: int = 0) -> NDArray[np.bool_]:
    """Fair coins, the same on every machine. Each `slot` has its own."""
    seed = hmac.digest(secret, digest("coins", origin, slot), "sha256")
    stream = np.frombuffer(hashlib.shake_256(seed).digest(-(-count // 8)), np.uint8)
    return np.unpackbits(stream)[:count].astype(bool)
