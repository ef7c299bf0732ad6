"""What the commands that open a key share."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from certmark.errors import InputError

_VARIABLE = "CERTMARK_PASSPHRASE"

Encrypt = Annotated[
    bool, Option("--encrypt", help=f"Encrypt the key with a passphrase: typed, or ${_VARIABLE}.")
]
Coins = Annotated[
    int | None, Option(metavar="N", help="Single coins. More cost more. Default: up to 384.")
]
Reserve = Annotated[
    int | None, Option(metavar="N", help="More coins, kept for a final check. Default: up to 64.")
]
ValData = Annotated[Path | None, Option(metavar="DATA", help="Labelled images to tune on.")]
LabelsOnly = Annotated[bool, Option("--labels-only", help="Ignore the suspect's scores.")]
Decoys = Annotated[
    Path | None, Option(metavar="DATA", help="Other images of the kind, to hide the probes among.")
]
DecoysPerProbe = Annotated[int, Option(metavar="N", help="While the decoys last.")]
Queries = Annotated[
    int | None, Option(metavar="N", help="The most images to send. Default: all the probes.")
]
Ledger = Annotated[
    Path | None,
    Option(metavar="FILE", help="Keep the answers here. Default for a URL: until the test ends."),
]


def passphrase_for(key: Path, *, encrypt: bool = False) -> str | None:
    """A passphrase is never an argument, which other users of the machine could read."""
    from certmark.watermark.key_file import KeyFile

    if key.exists() and KeyFile(key).encrypted:
        return _passphrase(f"Passphrase for {key}", _VARIABLE, twice=False)
    return new_passphrase(_VARIABLE) if encrypt else None


def new_passphrase(variable: str) -> str:
    return _passphrase("New passphrase", variable, twice=True)


def _passphrase(prompt: str, variable: str, *, twice: bool) -> str:
    if given := os.environ.get(variable):
        return given
    if not sys.stdin.isatty():
        raise InputError(f"the key needs a passphrase: set {variable}, or run this in a terminal")
    return str(typer.prompt(prompt, hide_input=True, confirmation_prompt=twice, err=True))
