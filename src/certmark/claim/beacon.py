"""drand's public randomness. A round has one valid signature, unknown until its time."""

import hashlib
import math
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from py_arkworks_bls12381 import GT, G1Point, G2Point
from pydantic import BaseModel, Field, ValidationError

from certmark.claim.fetching import exchange
from certmark.claim.record import Broken, Claim, Hex, Round, read_small
from certmark.claim.timestamps import Stamp
from certmark.errors import InputError, RunError, reading
from certmark.files import PathLike
from certmark.randomness import digest
from certmark.urls import is_url

DOMAIN = b"BLS_SIG_BLS12381G1_XMD:SHA-256_SSWU_RO_NUL_"


class Beacon(BaseModel, frozen=True):
    """As a relay's `/info` describes it."""

    public_key: Hex
    genesis_time: int = Field(ge=0, lt=2**32)
    period: int = Field(ge=1, le=86_400)
    scheme: Literal["bls-unchained-g1-rfc9380"] = Field(alias="schemeID")

    @property
    def id(self) -> str:
        return digest(self.public_key, self.genesis_time, self.period).hex()

    def seconds_at(self, number: int) -> int:
        return self.genesis_time + (number - 1) * self.period

    def time_of(self, number: int) -> datetime:
        return datetime.fromtimestamp(self.seconds_at(number), UTC)

    def round_from(self, moment: datetime) -> Round:
        number = 1 + math.ceil((moment.timestamp() - self.genesis_time) / self.period)
        return Round(chain=self.id, number=max(1, number))

    def randomness(self, number: int, signature: str) -> str:
        """Decoding checks the subgroup: without that, one round would have many signatures."""
        try:
            point = G1Point.from_compressed_bytes(bytes.fromhex(signature))
            key = G2Point.from_compressed_bytes(bytes.fromhex(self.public_key))
        except ValueError:
            raise Broken("the beacon's signature or key is not a point of its group") from None
        signed = G1Point.hash_to_curve(hashlib.sha256(number.to_bytes(8, "big")).digest(), DOMAIN)
        if GT.pairing(point, G2Point()) != GT.pairing(signed, key):
            raise Broken(f"that is not the beacon's signature for round {number}")
        return hashlib.sha256(bytes(point.to_compressed_bytes())).hexdigest()


class Pulse(BaseModel):
    """As a relay's `/public/ROUND` gives it."""

    round: int
    signature: Hex


QUICKNET = Beacon(
    public_key="83cf0f2896adee7eb8b5f01fcad3912212c437e0073e911fb90022d3e760183c"
    "8c4b450b6a0a6c3ac6a5776a2d1064510d1fec758c921cc22b0e17e63aaf4bcb"
    "5ed66304de9cf809bd274ca73bab4af5a6e9c76a4bc09e76eae8991ef5ece45a",
    genesis_time=1692803367,
    period=3,
    schemeID="bls-unchained-g1-rfc9380",
)
QUICKNET_PATH = "52db9ba70e0cc0f6eaf7803dd07447a1f5477735fd3f661792ba94600c84e971"


def open_beacon(beacon: PathLike) -> Beacon:
    """`quicknet`, or a file that describes another chain of its kind."""
    if str(beacon).lower() == "quicknet":
        return QUICKNET
    with reading(Path(beacon), "a drand chain's description"):
        return Beacon.model_validate_json(read_small(Path(beacon), "a chain's description"))


def signature_from(source: PathLike, claim: Claim, beacon: Beacon, stamp: Stamp) -> str:
    """Of the claim's round, from a file or a relay's URL. It is not yet checked."""
    number = _named_round(claim, beacon, stamp)
    if not is_url(str(source)):
        content = read_small(Path(source), "a beacon's round")
    elif (due := beacon.time_of(number)) > datetime.now(UTC):
        raise RunError(f"the beacon's round {number} is not due until {due.isoformat()}")
    else:
        relay = urlsplit(str(source))
        base = relay.path.rstrip("/")
        base += f"/{QUICKNET_PATH}" * (beacon == QUICKNET and not base.endswith(QUICKNET_PATH))
        content = exchange(relay._replace(path=f"{base}/public/{number}").geturl())
    try:
        return Pulse.model_validate_json(content).signature
    except ValidationError:
        raise InputError("a beacon's round is JSON with a `round` and a `signature`") from None


def _named_round(claim: Claim, beacon: Beacon, stamp: Stamp) -> int:
    """The round that the statement names, if it is of this beacon and comes after the stamp."""
    named = claim.terms.beacon
    assert named is not None
    if named.chain != beacon.id:
        raise Broken("the statement names another beacon than the one given in --beacon")
    if beacon.seconds_at(named.number) <= stamp.latest.timestamp():
        raise Broken(
            f"the timestamp is not clearly earlier than the beacon's round {named.number}, so the "
            "owner could have known the coins; a new claim with a longer --wait is needed"
        )
    return named.number


def beacon_randomness(claim: Claim, beacon: Beacon, stamp: Stamp) -> str:
    number = _named_round(claim, beacon, stamp)
    if claim.beacon_signature is None:
        raise Broken("the claim has no round from the beacon")
    return beacon.randomness(number, claim.beacon_signature)
