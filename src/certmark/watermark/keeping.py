"""Looking after a key: what it holds, who has a copy of the model, and its passphrase."""

import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path

from certmark.errors import InputError
from certmark.files import PathLike
from certmark.watermark.key import MOST_SLOTS, Key
from certmark.watermark.key_file import KeyFile

_LONGEST_NAME = 100


@dataclass(frozen=True)
class KeyInfo:
    """Nothing here gives the coins or the probes away."""

    id: str
    scheme: str
    model_sha256: str
    recipients: tuple[str, ...]
    """In slots 1, 2 and so on."""
    encrypted: bool
    seeded: bool
    claim: str | None
    """The hash of the claim's statement."""
    has_coins: bool


def key(
    key: PathLike,
    *,
    passphrase: str | None = None,
    new_passphrase: str | None = None,
    decrypt: bool = False,
) -> KeyInfo:
    """Check that a key is whole, and describe it.

    It is first encrypted in place with any `new_passphrase`, or with `decrypt` loses its own.
    """
    file = KeyFile(Path(key), passphrase)
    if new_passphrase is not None or decrypt:
        file.protect(new_passphrase)
        file = KeyFile(file.path, new_passphrase)
    held = file.read()
    return KeyInfo(
        id=held.id,
        scheme=held.scheme,
        model_sha256=held.model_sha256,
        recipients=held.recipients,
        encrypted=file.encrypted,
        seeded=held.seeded,
        claim=held.registration.statement if held.registration else None,
        has_coins=held.registration is None or held.registration.randomness is not None,
    )


def recipient_name(given: str) -> str:
    name = unicodedata.normalize("NFC", " ".join(given.split()))
    if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()):
        raise InputError(f"--recipient is a name of 1 to {_LONGEST_NAME} printable characters")
    return name


def with_recipient(key: Key, name: str) -> Key:
    """A new name gets the next slot. A known one keeps its own, so coins are never redrawn."""
    if name in key.recipients:
        return key
    if alike := [each for each in key.recipients if each.casefold() == name.casefold()]:
        raise InputError(
            f"the key already has the recipient {alike[0]!r}; write that, or a name that differs "
            "in more than letter case"
        )
    most = key.registration.slots if key.registration else MOST_SLOTS
    if len(key.slots) >= most:
        raise InputError(f"the key has room for {most - 1:,} recipients, and all are taken")
    return replace(key, recipients=(*key.recipients, name))
