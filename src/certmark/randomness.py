"""Where secrets and seeds come from, and how one leads to many."""

import hashlib
import secrets


def new_secret(purpose: str, seed: int | None) -> bytes:
    """32 bytes from the operating system, or from `seed` when the user gave one."""
    return secrets.token_bytes(32) if seed is None else digest(purpose, seed)


def digest(*parts: bytes | str | int) -> bytes:
    """SHA-256 of several values. Each is prefixed by its length, which keeps them apart."""
    state = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else str(part).encode()
        state.update(len(data).to_bytes(8, "big"))
        state.update(data)
    return state.digest()


def derive_seed(secret: bytes, *position: str | int, bits: int = 63) -> int:
    """The seed of the random stream at `position`, unrelated to that of any other position."""
    return int.from_bytes(digest(secret, *position), "big") >> (256 - bits)
