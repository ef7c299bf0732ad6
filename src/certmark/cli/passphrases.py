"""Asking for a key's passphrase."""

import os
import sys
from pathlib import Path

import typer

from certmark.errors import InputError


def passphrase_for(key: Path, *, encrypt: bool = False) -> str | None:
    """A passphrase is never an argument, which other users of the machine could read."""
    from certmark.watermark.key_file import PASSPHRASE_VARIABLE, KeyFile

    if key.exists() and KeyFile(key).encrypted:
        return _passphrase(f"Passphrase for {key}", PASSPHRASE_VARIABLE, twice=False)
    return new_passphrase(PASSPHRASE_VARIABLE) if encrypt else None


def new_passphrase(variable: str) -> str:
    return _passphrase("New passphrase", variable, twice=True)


def _passphrase(prompt: str, variable: str, *, twice: bool) -> str:
    if given := os.environ.get(variable):
        return given
    if not sys.stdin.isatty():
        raise InputError(f"the key needs a passphrase: set {variable}, or run this in a terminal")
    return str(typer.prompt(prompt, hide_input=True, confirmation_prompt=twice, err=True))
