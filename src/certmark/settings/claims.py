"""The settings of `claim`'s steps, and of `check-exhibit`."""

from dataclasses import KW_ONLY
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from certmark.files import PathLike
from certmark.settings import Option, Output, Settings
from certmark.settings.common import Alpha, KeyPath, Overwrite, OwnScheme, Passphrase, Speed
from certmark.settings.values import at_least, between
from certmark.settings.watermark import (
    USUAL_ALPHA,
    AnyKey,
    Encrypt,
    Exhibiting,
    LabelsOnly,
    NewKey,
    Querying,
)

if TYPE_CHECKING:
    from certmark.claim.disputes import Party
    from certmark.data.loading import DataLike
    from certmark.models.loading import ModelLike
    from certmark.watermark.key import Key

_ClaimFile = Annotated[PathLike, Option("CLAIM", "The claim file.", argument=True)]
_Identity = Annotated[PathLike, Option("FILE", "Your signing key, from `claim identity`.")]
_Authority = Annotated[
    PathLike, Option("FILE", "Root certificates of the timestamp authorities that you trust.")
]
_Side = Annotated[
    "Party",
    Option(
        "CLAIM KEY MODEL",
        "A party's claim, key and unmarked model's file.",
        kind=tuple[Path, Path, str],
    ),
]


class IdentitySettings(Settings):
    """Make a signing key, for an owner, a judge or an examiner."""

    out: Annotated[PathLike, Option("FILE", "The signing key to write.", argument=True)]


class _Randomness(Settings):
    _: KW_ONLY
    judge: Annotated[
        PathLike | None,
        Option("FILE", "The public key of the judge who supplies the random value, the nonce."),
    ] = None
    beacon: Annotated[
        PathLike | None,
        Option(
            "NAME",
            "A public source of randomness to use instead of a judge: quicknet, or the info file "
            "of another drand chain.",
        ),
    ] = None


class CommitSettings(_Randomness, NewKey):
    """Owner, before marking: make a key and sign a claim for it."""

    _: KW_ONLY
    out: Annotated[PathLike, Option("FILE", "The claim to write. It holds no secret or image.")]
    identity: _Identity
    wait: Annotated[
        float,  # a stamp must come a minute before the round; a year is the most
        Option(
            "MINUTES",
            "How long from now the beacon's round is due. You must stamp the claim before then.",
            between(2, 525_600),
        ),
    ] = 30
    recipients: Annotated[int, Option("N", "The most recipients that this key will ever have.")] = 0
    labels_only: LabelsOnly = False
    send_private: Annotated[
        bool, Option("", "Allow training images in the key, which the judge will see.")
    ] = False


class CommitCommand(CommitSettings):
    __doc__ = CommitSettings.__doc__
    encrypt: Encrypt = False


class StampSettings(Settings):
    """Owner: have the claim timestamped."""

    claim: _ClaimFile
    source: Annotated[
        PathLike,
        Option(
            "URL|FILE",
            "The URL of an RFC 3161 timestamp authority, or a file with its reply to CLAIM.tsq.",
            argument=True,
        ),
    ]
    _: KW_ONLY
    authority: _Authority


class NonceSettings(Settings):
    """Judge: sign a nonce for a claim that names you."""

    claim: _ClaimFile
    _: KW_ONLY
    identity: _Identity
    out: Annotated[PathLike, Option("FILE", "The nonce to write, for the owner.", writes=Output())]
    overwrite: Overwrite = False


class CompleteSettings(Settings):
    """Owner: finish the key with the nonce or the beacon's round."""

    claim: _ClaimFile
    source: Annotated[
        PathLike,
        Option(
            "FILE|URL",
            "The judge's nonce file, a file with the beacon's round, or the URL of a relay for "
            "that beacon.",
            argument=True,
        ),
    ]
    _: KW_ONLY
    key: KeyPath
    beacon: Annotated[
        PathLike,
        Option(
            "NAME",
            "The beacon that the claim names: quicknet, or the info file of another drand chain.",
        ),
    ] = "quicknet"
    passphrase: Passphrase = None


class Trusting(_Randomness):
    """Whom a judge trusts."""

    _: KW_ONLY
    authority: _Authority
    registrations: Annotated[
        int | None,
        Option(
            "N",
            "How many claims the owner could have registered. The p-value is multiplied by this. "
            "Default: a million with a judge, and a billion with a beacon.",
            at_least(1),
        ),
    ] = None


class JudgeSettings(Trusting, Querying, Exhibiting):
    """Judge: check a claim, and test a suspect against it. Exit status 1: not upheld."""

    claim: Annotated[PathLike, Option("FILE", "The owner's claim.")]
    _: KW_ONLY
    key: AnyKey
    owner: Annotated[
        PathLike | None, Option("FILE", "The public key that must have signed the claim.")
    ] = None


class DisputeSettings(Trusting, Speed):
    """Judge: test each party's original for the other's mark. Exit status 1: inconclusive."""

    first: _Side
    second: _Side
    _: KW_ONLY
    alpha: Alpha = USUAL_ALPHA


class CheckExhibitSettings(_Randomness):
    """Check a signed exhibit, and recompute its verdict offline. Exit status 1: not confirmed."""

    exhibit: Annotated[
        PathLike, Option("EXHIBIT", "The file from `verify --exhibit`.", argument=True)
    ]
    _: KW_ONLY
    signer: Annotated[
        PathLike, Option("FILE", "The examiner's public key, which you got from the examiner.")
    ]
    key: Annotated[
        "PathLike | Key | None",
        Option("FILE", "The watermark's key. Without it, only changes are looked for."),
    ] = None
    suspect: Annotated[
        "ModelLike | None", Option("MODEL", "The suspect's file, if the test read its weights.")
    ] = None
    weights: Annotated[
        PathLike | None, Option("FILE", "Its weights, if --suspect names a module's code.")
    ] = None
    images: Annotated["DataLike | None", Option("DATA", "The test's --images, if it had any.")] = (
        None
    )
    scheme: OwnScheme = None
    passphrase: Passphrase = None
    authority: Annotated[
        PathLike | None,
        Option("FILE", "For an exhibit of `claim judge`: the root certificates that you trust."),
    ] = None
