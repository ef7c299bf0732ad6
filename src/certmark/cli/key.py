"""`certmark key`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import certmark
from certmark.cli import options
from certmark.cli.output import run
from certmark.cli.passphrases import new_passphrase, passphrase_for
from certmark.errors import InputError

if TYPE_CHECKING:
    from certmark.watermark.keeping import KeyInfo


def key(
    file: Annotated[Path, Argument(metavar="KEY", help="The key file.")],
    encrypt: Annotated[
        bool,
        Option("--encrypt", help="Set its passphrase: typed, or $CERTMARK_NEW_PASSPHRASE."),
    ] = False,
    decrypt: Annotated[bool, Option("--decrypt", help="Remove its passphrase.")] = False,
    as_json: options.Json = False,
) -> None:
    """Check a key and list its recipients, or change its passphrase."""
    if encrypt and decrypt:
        raise InputError("give --encrypt or --decrypt, not both")

    def job() -> "KeyInfo":
        passphrase = passphrase_for(file)
        new = new_passphrase("CERTMARK_NEW_PASSPHRASE") if encrypt else None
        return certmark.key(file, passphrase=passphrase, new_passphrase=new, decrypt=decrypt)

    run(job, _describe, as_json)


def _describe(key: "KeyInfo") -> Iterator[str]:
    yield f"Key {key.id}, {'' if key.encrypted else 'not '}encrypted, for the scheme {key.scheme}."
    yield f"Unmarked model: {key.model_sha256}"
    if key.claim:
        yield f"Claim: {key.claim}" + " (it still needs `claim complete`)" * (not key.has_coins)
    for slot, name in enumerate(key.recipients, 1):
        yield f"Slot {slot}: {name}"
