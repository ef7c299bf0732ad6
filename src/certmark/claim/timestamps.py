"""RFC 3161 timestamps. One proves a time, and nothing of it goes into the coins."""

import hashlib
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from asn1crypto import cms, tsp
from cryptography import x509
from rfc3161_client import (
    HashAlgorithm,
    TimestampRequestBuilder,
    TimeStampResponse,
    VerifierBuilder,
    decode_timestamp_response,
)

from certmark.claim.record import Broken, Claim, read_small
from certmark.errors import one_line, reading
from certmark.files import PathLike

QUERY_TYPE = "application/timestamp-query"

_CLOCK_ERROR = timedelta(seconds=60)  # allowed for, beyond what the authority states


@dataclass(frozen=True)
class Stamp:
    time: datetime
    latest: datetime
    """When it was made at the very latest."""


def request_for(claim: Claim) -> bytes:
    request = TimestampRequestBuilder().data(claim.stamped_message)
    return (
        request.hash_algorithm(HashAlgorithm.SHA256)
        .cert_request(cert_request=True)
        .build()
        .as_bytes()
    )


def read_authorities(path: PathLike) -> list[x509.Certificate]:
    with reading(Path(path), "PEM certificates"):
        return x509.load_pem_x509_certificates(read_small(Path(path), "PEM certificates"))


def stamp_of(claim: Claim) -> Stamp:
    """What the timestamp says, whoever made it."""
    facts = _reply(claim).tst_info
    if facts.message_imprint.message != hashlib.sha256(claim.stamped_message).digest():
        raise Broken("the timestamp is of another statement")
    stated = facts.accuracy.seconds if facts.accuracy else 0
    return Stamp(facts.gen_time, facts.gen_time + timedelta(seconds=stated or 0) + _CLOCK_ERROR)


def trusted_stamp(claim: Claim, authorities: list[x509.Certificate]) -> Stamp:
    stamp, reply = stamp_of(claim), _reply(claim)
    try:
        VerifierBuilder(roots=authorities).build().verify_message(reply, claim.stamped_message)
        _check_signer(reply)
    except Exception as error:  # three libraries read the certificates, each with its own errors
        raise Broken(
            f"the timestamp is not from an authority that you trust ({one_line(error, 120)})"
        ) from None
    return stamp


def _check_signer(reply: TimeStampResponse) -> None:
    """What the library leaves out. A key that also signs other data could else be made to sign any
    time, and a look-alike certificate could lend its key usage to the real signer."""
    signed = cms.ContentInfo.load(reply.time_stamp_token())["content"]
    signer = signed["signer_infos"][0]
    attributes = signer["signed_attrs"].native or ()
    kinds = [each["values"] for each in attributes if each["type"] == "content_type"]
    if kinds != [["tst_info"]]:
        raise Broken("the authority's signature was not made as a timestamp")
    named = signer["sid"].chosen
    holders = [(each.chosen.issuer, each.chosen.serial_number) for each in signed["certificates"]]
    if holders.count((named["issuer"], named["serial_number"].native)) != 1:
        raise Broken("the timestamp does not have exactly one certificate for its signer")


def _reply(claim: Claim) -> TimeStampResponse:
    if claim.timestamp is None:
        raise Broken("the claim has no timestamp; get one with `certmark claim stamp`")
    try:
        reply = decode_timestamp_response(_in_der_order(bytes.fromhex(claim.timestamp)))
        reply.tst_info  # noqa: B018  # a refusal has none
    except (ValueError, TypeError, KeyError) as error:
        raise Broken(f"the timestamp is no granted RFC 3161 reply: {one_line(error)}") from None
    return reply


def _in_der_order(reply: bytes) -> bytes:
    """Many authorities list their certificates from signer to root, and the library takes only a
    sorted set. The list is not signed, and no other byte moves."""
    held = tsp.TimeStampResp.load(reply)["time_stamp_token"]["content"]["certificates"]
    listed = [each.dump() for each in held]
    return reply.replace(b"".join(listed), b"".join(sorted(listed)), 1)
