"""Checking a claim link by link, against only what the judge trusts."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from cryptography import x509

from certmark.claim.beacon import Beacon, beacon_randomness, open_beacon
from certmark.claim.record import Broken, Claim, secret_hash
from certmark.claim.signing import check_signature, nonce_randomness, read_public
from certmark.claim.thresholds import usual_registrations
from certmark.claim.timestamps import read_authorities, trusted_stamp
from certmark.errors import InputError
from certmark.settings.claims import Trusting
from certmark.watermark.key import Key, Registration
from certmark.watermark.schemes.unlearning import Unlearning


@dataclass(frozen=True)
class Trust:
    authorities: list[x509.Certificate]
    judge: str | None
    beacon: Beacon | None
    registrations: int | None

    @staticmethod
    def of(settings: Trusting) -> "Trust":
        judge, beacon = settings.judge, settings.beacon
        if judge is None and beacon is None:
            raise InputError("name whose randomness you trust: --judge or --beacon")
        chain = None if beacon is None else open_beacon(beacon)
        judge_key = None if judge is None else read_public(judge)
        return Trust(read_authorities(settings.authority), judge_key, chain, settings.registrations)

    def allowance(self, *, by_beacon: bool) -> int:
        usual = usual_registrations(by_beacon=by_beacon)
        tries = self.registrations or usual
        # A count of a judge's nonces must not pass to a beacon, where tries are almost free.
        return max(usual, tries) if by_beacon and self.judge is not None else tries


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Chain:
    checks: tuple[Check, ...]
    """They end at the first that fails."""
    key: Key | None
    """With coins that follow from the claim, if every check passed."""
    stamped: str | None
    registrations: int


def follow(claim: Claim, key: Key, trust: Trust, owner: str | None = None) -> Chain:
    terms, checks, stamped = claim.terms, list[Check](), None
    tries = trust.allowance(by_beacon=terms.judge is None)

    @contextmanager
    def link(name: str, shows: str) -> Iterator[None]:
        try:
            yield
        except Broken as reason:
            checks.append(Check(name, False, str(reason)))
            raise
        checks.append(Check(name, True, shows))

    try:
        with link("signature", f"the statement is signed by the key {terms.owner}"):
            check_signature(claim)
            _require(owner in (None, terms.owner), "the statement is not signed by --owner")
        with link("timestamp", "an authority that you trust saw the signed statement"):
            stamp = trusted_stamp(claim, trust.authorities)
            stamped = stamp.time.isoformat()
        source = "beacon's round" if terms.judge is None else "judge's nonce"
        with link(
            "randomness", f"the coins depend on the {source}, which came after the statement"
        ):
            if terms.judge is None:
                if trust.beacon is None:
                    raise Broken("the claim rests on a beacon, and you named no --beacon")
                randomness = beacon_randomness(claim, trust.beacon, stamp)
            else:
                _require(terms.judge == trust.judge, "the nonce is not from the --judge you named")
                randomness = nonce_randomness(claim, terms.judge)
        with link("probes", "the key holds the probes and units committed to"):
            held = key.scheme, key.model_sha256, key.commitment.hex()
            promised = Unlearning.name, terms.model_sha256, terms.probes
            _require(held == promised, "the key's probes or units are not those committed to")
        with link("secret", "the key holds the secret committed to"):
            same = secret_hash(key.secret) == terms.secret
            _require(same, "the key's secret is not the one committed to")
        with link("slots", f"α is shared among the sets of coins committed to: {terms.slots:,}"):
            within = max(len(key.slots), 1 + len(key.recipients)) <= terms.slots
            _require(within, f"the key has more recipients than the {terms.slots - 1} committed to")
    except Broken:
        return Chain(tuple(checks), None, stamped, tries)
    again = Registration(statement=claim.id.hex(), slots=terms.slots, randomness=randomness)
    return Chain(tuple(checks), replace(key, registration=again), stamped, tries)


def _require(holds: bool, reason: str) -> None:
    if not holds:
        raise Broken(reason)
