"""`certmark key`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import certmark
from certmark.cli.commands import command
from certmark.cli.passphrases import new_passphrase
from certmark.settings.watermark import KeyCommand

if TYPE_CHECKING:
    from certmark.watermark.keeping import KeyInfo


def _asking(protect: bool = False, **given: Any) -> "KeyInfo":
    typed = new_passphrase("CERTMARK_NEW_PASSPHRASE") if protect else None
    return certmark.key(new_passphrase=typed, **given)


@command(KeyCommand, call=_asking)
def key(key: "KeyInfo") -> Iterator[str]:
    yield f"Key {key.id}, {'' if key.encrypted else 'not '}encrypted, for the scheme {key.scheme}."
    yield f"Unmarked model: {key.model_sha256}"
    if key.claim:
        yield f"Claim: {key.claim}" + " (it still needs `claim complete`)" * (not key.has_coins)
    for name, slot in key.slots.items():
        yield f"Slot {slot}: {name}" + " (no copy was finished)" * (name not in key.recipients)
