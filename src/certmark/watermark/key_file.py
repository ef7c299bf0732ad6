"""A key on disk. It is never replaced by another; it can only gain recipients or its coins."""

import json
import os
import secrets
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.numpy
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from numpy.typing import NDArray
from safetensors import safe_open

from certmark.errors import InputError, reading, require_known_version
from certmark.files import KEY_ENTRY, PathLike, locked, write_atomically
from certmark.models.spec import Record
from certmark.watermark.key import Key, Recipient, Registration

PASSPHRASE_VARIABLE = "CERTMARK_PASSPHRASE"
LARGEST_KEY = 10**9
_PLAIN = "scheme", "model_sha256", "seeded", "recipients", "registration"  # stored as they are


class _Header(Record):
    version: Literal[1, 2] = 2
    scheme: str
    model_sha256: str
    secret: str
    seeded: bool
    recipients: tuple[Recipient, ...] = ()
    registration: Registration | None = None
    checksum: str


class _Seal(Record):
    """The header of an encrypted key. The work is fixed, so that no file can ask for more."""

    version: Literal[1, 2] = 2
    cipher: Literal["scrypt-131072-8-1/aes-256-gcm"] = "scrypt-131072-8-1/aes-256-gcm"
    salt: str
    nonce: str

    def cipher_for(self, passphrase: str) -> AESGCM:
        text = unicodedata.normalize("NFC", passphrase).encode()
        return AESGCM(Scrypt(bytes.fromhex(self.salt), 32, 2**17, 8, 1).derive(text))


@dataclass(frozen=True)
class KeyFile:
    path: Path
    passphrase: str | None = field(default=None, repr=False)
    """Without one, an encrypted key is opened with $CERTMARK_PASSPHRASE."""

    def __post_init__(self) -> None:
        if self.passphrase == "":
            raise InputError("the passphrase is empty")

    @property
    def encrypted(self) -> bool:
        with reading(self.path, "a certmark key"):
            return "cipher" in self._header()

    def read(self) -> Key:
        with reading(self.path, "a certmark key"):
            fields, arrays = self._header(), safetensors.numpy.load_file(self.path)
            if "cipher" in fields:
                arrays = self._unseal(_Seal.model_validate(fields), arrays["sealed"])
                fields = json.loads(arrays.pop(KEY_ENTRY).tobytes())
            if fields["version"] == 1:
                names = enumerate(fields.get("recipients", ()), 1)
                fields["recipients"] = [{"name": name, "slot": slot} for slot, name in names]
            header = _Header.model_validate(fields)
            stored = {name: getattr(header, name) for name in _PLAIN}
            arrays = {name: array.copy() for name, array in arrays.items()}
            key = Key(arrays=arrays, secret=bytes.fromhex(header.secret), **stored)
        if key.checksum != header.checksum:
            raise InputError(f"{self.path} is damaged: its contents do not match its checksum")
        return key

    def create(self, key: Key) -> None:
        """It is encrypted if there is a passphrase."""
        content = _content(key, self.passphrase)
        if len(content) > LARGEST_KEY * 0.98:  # the rest is for recipients
            raise InputError("the key would pass 1 GB; use fewer --coins or smaller images")
        try:
            write_atomically(self.path, content, private=True, replace=False)
        except FileExistsError:
            raise InputError(
                f"{self.path} already exists, and a key is never overwritten"
            ) from None

    def amend(self, change: Callable[[Key], Key]) -> Key:
        """Other runs wait, so no change is lost."""
        with locked(self.path, wait=True):
            before = self.read()
            after = change(before)
            if after.checksum != before.checksum:
                self._rewrite(after, self._needed_passphrase() if self.encrypted else None)
        return after

    def protect(self, new_passphrase: str | None) -> None:
        with locked(self.path, wait=True):
            self._rewrite(self.read(), KeyFile(self.path, new_passphrase).passphrase)

    def _rewrite(self, key: Key, passphrase: str | None) -> None:
        content = _content(key, passphrase)
        write_atomically(self.path.resolve(), content, private=True, amends_key=True)

    def _header(self) -> dict[str, Any]:
        if self.path.stat().st_size > LARGEST_KEY:
            raise InputError(f"{self.path} is over 1 GB, the limit for a key")
        with safe_open(self.path, "np") as file:
            text = (file.metadata() or {}).get(KEY_ENTRY)
        if text is None:
            raise InputError(f"{self.path} is not a certmark key")
        fields: dict[str, Any] = json.loads(text)
        require_known_version(self.path, fields["version"], 2)
        return fields

    def _needed_passphrase(self) -> str:
        passphrase = self.passphrase or os.environ.get(PASSPHRASE_VARIABLE)
        if not passphrase:
            raise InputError(
                f"{self.path} is encrypted; put its passphrase in {PASSPHRASE_VARIABLE}"
            )
        return passphrase

    def _unseal(self, seal: _Seal, sealed: NDArray[Any]) -> dict[str, NDArray[Any]]:
        cipher = seal.cipher_for(self._needed_passphrase())
        try:
            content = cipher.decrypt(bytes.fromhex(seal.nonce), sealed.tobytes(), None)
        except InvalidTag:
            raise InputError(
                f"the passphrase does not open {self.path}, or the file is damaged"
            ) from None
        return safetensors.numpy.load(content)


def open_key(key: PathLike | Key, passphrase: str | None = None) -> Key:
    return key if isinstance(key, Key) else KeyFile(Path(key), passphrase).read()


def _content(key: Key, passphrase: str | None) -> bytes:
    stored = {name: getattr(key, name) for name in _PLAIN}
    header = _Header(secret=key.secret.hex(), checksum=key.checksum, **stored).model_dump_json()
    arrays = {name: np.asarray(each, order="C") for name, each in key.arrays.items()}
    if passphrase is None:
        return safetensors.numpy.save(arrays, {KEY_ENTRY: header})
    inside = safetensors.numpy.save(arrays | {KEY_ENTRY: np.frombuffer(header.encode(), np.uint8)})
    seal = _Seal(salt=secrets.token_hex(16), nonce=secrets.token_hex(12))
    sealed = seal.cipher_for(passphrase).encrypt(bytes.fromhex(seal.nonce), inside, None)
    return safetensors.numpy.save(
        {"sealed": np.frombuffer(sealed, np.uint8)}, {KEY_ENTRY: seal.model_dump_json()}
    )
