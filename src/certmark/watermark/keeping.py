"""Looking after a key: what it holds, who has a copy of the model, and its passphrase."""

from dataclasses import dataclass
from pathlib import Path

from certmark.errors import InputError
from certmark.settings import job
from certmark.settings.watermark import KeySettings
from certmark.watermark.key_file import KeyFile


@dataclass(frozen=True)
class KeyInfo:
    """Nothing here gives the coins or the probes away."""

    id: str
    scheme: str
    model_sha256: str
    recipients: tuple[str, ...]
    """The customers for whom a copy was made."""
    slots: dict[str, int]
    """The slot of every name in the key, even if its `mark` failed."""
    encrypted: bool
    seeded: bool
    claim: str | None
    """The hash of the claim's statement, if the key has a claim."""
    has_coins: bool


@job(KeySettings)
def key(settings: KeySettings) -> KeyInfo:
    """Check that a key is undamaged, and list its recipients.

    With `new_passphrase` or `decrypt`, the key file is first encrypted or decrypted in place.
    """
    file, new_passphrase = KeyFile(Path(settings.key), settings.passphrase), settings.new_passphrase
    if new_passphrase is not None and settings.decrypt:
        raise InputError("give --encrypt or --decrypt, not both")
    if new_passphrase is not None or settings.decrypt:
        file.protect(new_passphrase)
        file = KeyFile(file.path, new_passphrase)
    held = file.read()
    return KeyInfo(
        id=held.id,
        scheme=held.scheme,
        model_sha256=held.model_sha256,
        recipients=tuple(each.name for each in held.recipients if each.issued),
        slots={each.name: each.slot for each in held.recipients},
        encrypted=file.encrypted,
        seeded=held.seeded,
        claim=held.registration.statement if held.registration else None,
        has_coins=held.registration is None or held.registration.randomness is not None,
    )
