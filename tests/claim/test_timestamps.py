from contextlib import suppress
from itertools import permutations

import pytest
from asn1crypto import tsp
from rfc3161_client import decode_timestamp_response
from services import SETTINGS, Authority

from certmark.claim.record import Broken, Claim
from certmark.claim.timestamps import read_authorities, request_for, trusted_stamp

CLAIM = Claim(statement="{}", signature="00")


def stamped(reply, claim=CLAIM):
    return claim.model_copy(update={"timestamp": reply.hex()})


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    """As public ones do, it sends its chain."""
    made = Authority(tmp_path_factory.mktemp("timestamps") / "authority")
    (made.folder / "settings").write_text(SETTINGS + "certs = root.pem\n")
    return made


@pytest.fixture(scope="module")
def replies(authority):
    """One reply, with its certificates in DER's order and then in the other."""
    reply = authority.reply(request_for(CLAIM)).read_bytes()
    held = tsp.TimeStampResp.load(reply)["time_stamp_token"]["content"]["certificates"]
    orders = permutations(sorted(each.dump() for each in held))
    return [reply.replace(held.contents, b"".join(order)) for order in orders]


def test_the_order_of_certificates_does_not_matter(authority, replies):
    with pytest.raises(ValueError, match="InvalidSetOrdering"):
        decode_timestamp_response(replies[1])
    roots = read_authorities(authority.root)
    assert trusted_stamp(stamped(replies[0]), roots) == trusted_stamp(stamped(replies[1]), roots)


def test_an_unsorted_reply_is_checked_as_strictly(authority, replies, tmp_path):
    reply, roots = replies[1], read_authorities(authority.root)
    with pytest.raises(Broken, match="not from an authority"):  # though it brings its own root
        trusted_stamp(stamped(reply), read_authorities(Authority(tmp_path / "other").root))
    with pytest.raises(Broken, match="not from an authority"):
        trusted_stamp(stamped(reply[:-1] + bytes([reply[-1] ^ 1])), roots)
    with pytest.raises(Broken, match="another statement"):
        trusted_stamp(stamped(reply, Claim(statement="{}", signature="01")), roots)


def test_a_refusal_or_a_damaged_reply_is_named(authority, replies):
    refusal = authority.reply(b"no request").read_bytes()
    roots, reply = read_authorities(authority.root), replies[1]
    for content in refusal, b"<html>", reply[:-9]:
        with pytest.raises(Broken, match="no granted RFC 3161 reply"):
            trusted_stamp(stamped(content), roots)
    right = trusted_stamp(stamped(reply), roots)
    for place in range(0, len(reply), 5):
        damaged = reply[:place] + bytes([reply[place] ^ 1]) + reply[place + 1 :]
        with suppress(Broken):
            assert trusted_stamp(stamped(damaged), roots) == right
