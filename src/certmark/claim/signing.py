"""Owners', judges' and examiners' Ed25519 keys, in the PEM files that OpenSSL also writes."""

import hmac
from dataclasses import dataclass
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from certmark.claim.record import Broken, Claim, Nonce, Statement, read_small, statement_id
from certmark.errors import InputError, reading
from certmark.files import PathLike, check_output, write_atomically
from certmark.randomness import digest
from certmark.settings import job
from certmark.settings.claims import IdentitySettings, NonceSettings


@dataclass(frozen=True)
class Identity:
    private: Path
    public: Path
    public_key: str


@dataclass(frozen=True)
class Issued:
    out: Path
    claim_id: str
    owner: str


@job(IdentitySettings)
def identity(settings: IdentitySettings) -> Identity:
    """Make a signing key at `out`, and at OUT.pub the half that others may have."""
    private, public = check_output(settings.out), check_output(f"{settings.out}.pub")
    if private.exists() or public.exists():
        raise InputError(f"{private} or {public} exists, and an identity is never overwritten")
    made = Ed25519PrivateKey.generate()
    secret = made.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    shown = made.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
    write_atomically(private, secret, private=True, replace=False)
    write_atomically(public, shown, replace=False)
    return Identity(private, public, public_hex(made))


def read_private(path: PathLike) -> Ed25519PrivateKey:
    what = "an unencrypted Ed25519 private key"
    with reading(Path(path), what):
        key = pem.load_pem_private_key(read_small(Path(path), what), None)
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError(f"{path} is not {what}; make one with `certmark claim identity`")
    return key


def read_public(path: PathLike) -> str:
    what = "an Ed25519 public key"
    with reading(Path(path), what):
        key = pem.load_pem_public_key(read_small(Path(path), what))
    if not isinstance(key, Ed25519PublicKey):
        raise InputError(f"{path} is not {what}")
    return key.public_bytes_raw().hex()


def public_hex(key: Ed25519PrivateKey) -> str:
    return key.public_key().public_bytes_raw().hex()


def signed(owner: Ed25519PrivateKey, statement: Statement) -> Claim:
    text = statement.model_dump_json()
    return Claim(statement=text, signature=owner.sign(statement_id(text)).hex())


def check_signature(claim: Claim) -> None:
    if not holds(claim.terms.owner, claim.signature, claim.id):
        raise Broken("the statement was changed after the owner signed it")


@job(NonceSettings)
def nonce(settings: NonceSettings) -> Issued:
    """For a judge: sign a nonce for a claim that names you. Each counts as one registration."""
    claim, judge = Claim.read(Path(settings.claim)), read_private(settings.identity)
    check_signature(claim)
    if claim.terms.judge != public_hex(judge):
        raise InputError(f"{settings.claim} does not name {settings.identity} as its judge")
    # Only the judge can foresee it, and asking again gives the same one.
    value = hmac.digest(judge.private_bytes_raw(), digest("nonce", claim.id), "sha256").hex()
    made = Nonce(nonce=value, signature=judge.sign(_nonce_message(claim, value)).hex())
    write_atomically(Path(settings.out), made.model_dump_json(indent=1).encode())
    return Issued(Path(settings.out), claim.id.hex(), claim.terms.owner)


def nonce_randomness(claim: Claim, judge: str) -> str:
    if claim.nonce is None:
        raise Broken("the claim has no nonce from the judge")
    if not holds(judge, claim.nonce.signature, _nonce_message(claim, claim.nonce.nonce)):
        raise Broken("the judge did not sign this nonce for this statement")
    return claim.nonce.nonce


def _nonce_message(claim: Claim, value: str) -> bytes:
    return digest("certmark nonce", claim.id, value)


def holds(public: str, signature: str, message: bytes) -> bool:
    key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(public))
    try:
        key.verify(bytes.fromhex(signature), message)
    except InvalidSignature:
        return False
    return True
