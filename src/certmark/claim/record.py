"""The claim file: a signed statement, its timestamp, and the randomness that came after it."""

import json
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self, TypeVar

from pydantic import Field, model_validator

from certmark.errors import InputError, reading, require_known_version
from certmark.files import write_atomically
from certmark.models.spec import Record, Spec
from certmark.randomness import digest
from certmark.watermark.key import MOST_SLOTS

Hex = Annotated[str, Field(pattern=r"^([0-9a-f]{2})+$")]
Hash = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]

_LARGEST = 10**7


class Broken(InputError):
    """A link in a claim's chain does not hold."""


class Round(Record):
    chain: Hash
    """The hash of the beacon's key and clock."""
    number: int = Field(ge=1, lt=2**40)


class Statement(Record):
    """All that the owner may choose. It is signed and timestamped before the coins can be known."""

    owner: Hash
    """An Ed25519 public key."""
    model_sha256: Hash
    graph_sha256: Hash | None
    """Of the same model as ONNX, unless its own file runs without code."""
    preprocessing: Spec
    """Of the unmarked model, so that a dispute can query it."""
    probes: Hash
    """The key's commitment: units, probes and controls."""
    secret: Hash
    test: Literal["unlearning/1"] = "unlearning/1"
    """The scheme, its statistics, and its procedure for aligning classes."""
    labels_only: bool
    slots: int = Field(ge=1, le=MOST_SLOTS)
    judge: Hash | None
    beacon: Round | None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.judge is None) == (self.beacon is None):
            raise ValueError("a statement names one judge or one beacon round")
        return self


class Nonce(Record):
    format: Literal["certmark-nonce"] = "certmark-nonce"
    version: Literal[1] = 1
    nonce: Hash
    signature: Hex


class Claim(Record):
    format: Literal["certmark-claim"] = "certmark-claim"
    version: Literal[1] = 1
    statement: str
    """A Statement as JSON. It stays text, since these very bytes are signed."""
    signature: Hex
    timestamp: Hex | None = None
    """An RFC 3161 reply."""
    nonce: Nonce | None = None
    beacon_signature: Hex | None = None

    @cached_property
    def terms(self) -> Statement:
        return Statement.model_validate_json(self.statement)

    @property
    def id(self) -> bytes:
        return statement_id(self.statement)

    @property
    def stamped_message(self) -> bytes:
        return digest("certmark timestamp", self.id, self.signature)

    @staticmethod
    def read(path: Path) -> "Claim":
        claim = read_record(path, Claim, "a claim")
        with reading(path, "a claim"):
            claim.terms  # noqa: B018
        return claim

    def write(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=1).encode())


Stored = TypeVar("Stored", Claim, Nonce)


def statement_id(statement: str) -> bytes:
    return digest("certmark statement", statement)


def secret_hash(secret: bytes) -> str:
    return digest("certmark secret", secret).hex()


def read_small(path: Path, what: str) -> bytes:
    with reading(path, what):
        if path.stat().st_size > _LARGEST:
            raise InputError(f"{path} is over 10 MB, too large to be {what}")
        return path.read_bytes()


def read_record(path: Path, kind: type[Stored], what: str) -> Stored:
    with reading(path, what):
        fields = json.loads(read_small(path, what))
        if fields.get("format") != kind.model_fields["format"].default:
            raise InputError(f"{path} is not {what}")
        require_known_version(path, fields["version"], 1)
        return kind.model_validate(fields)
