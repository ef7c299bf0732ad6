"""The settings of `mark`, `verify` and `key`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Annotated

from certmark.errors import InputError
from certmark.files import PathLike
from certmark.settings import Long, Option, Output, Settings
from certmark.settings.common import (
    Alpha,
    Cap,
    KeyPath,
    MaybeData,
    Model,
    Overwrite,
    OwnScheme,
    Passphrase,
    Rate,
    Seed,
    Speed,
    Split,
)
from certmark.settings.values import at_least, between, line

if TYPE_CHECKING:
    from certmark.data.loading import DataLike
    from certmark.watermark.key import Key
    from certmark.watermark.scheme import Scheme

USUAL_ALPHA = 1e-6

AnyKey = Annotated["PathLike | Key", Option("FILE", "The key file. Keep it secret.")]
LabelsOnly = Annotated[bool, Option("", "Ignore the suspect's scores.")]
Encrypt = Annotated[
    bool, Option("", "Encrypt the key. Type a passphrase, or set CERTMARK_PASSPHRASE.")
]


class NewKey(Speed, Long):
    """What decides a key's probes, for `mark` and for a claim alike."""

    model: Model
    data: MaybeData = None
    _: KW_ONLY
    key: KeyPath
    val_data: Annotated["DataLike | None", Option("DATA", "Labelled images to tune on.")] = None
    split: Split = None
    probes: Annotated[
        "DataLike | None", Option("DATA", "Images of the task that anyone may see, to ask about.")
    ] = None
    coins: Annotated[
        int | None,
        Option("N", "More cost more. Default: 256, or up to 768 on small labelled pictures."),
    ] = None
    reserve: Annotated[
        int | None,
        Option("N", "More coins, for a final check. Default: up to 64; none on little data."),
    ] = None
    passphrase: Passphrase = None


class MarkSettings(NewKey):
    """Hide a keyed watermark in a PyTorch or ONNX model."""

    shared = True
    _: KW_ONLY
    out: Annotated[
        PathLike | None,
        Option(
            "FILE",
            "The marked model: .safetensors, .pt or .onnx.",
            writes=Output(folder=True),
            required=True,
        ),
    ] = None
    overwrite: Overwrite = False
    recipient: Annotated[
        str | None, Option("NAME", "Make a copy that can be traced to this holder.")
    ] = None
    slot: Annotated[
        int | None,
        Option("N", "A new recipient's slot, if a claim's key is on a new machine.", at_least(1)),
    ] = None
    scheme: Annotated[
        "str | Scheme",
        Option(
            "NAME",
            "unlearning; for comparison published, adi, zhang-content, zhang-noise, "
            "zhang-unrelated, uchida or ptynet; or your own module:Class.",
        ),
    ] = "unlearning"
    max_loss: Annotated[
        float | None,
        Option(
            "L",
            "Accuracy to give up; more is stronger. Default: 0.01, one point.",
            between(0, 1, below=True),
        ),
    ] = None
    tilt: Annotated[
        float,
        Option("SHARE", "Of the usual strength of the offsets that a copy learns.", between(0, 1)),
    ] = 1.0
    steps: Annotated[
        int | None,
        Option(
            "N", "Training steps; 0 marks only the weights. Default: by the coins.", at_least(0)
        ),
    ] = None
    rate: Rate = None
    seed: Seed = None


class MarkCommand(MarkSettings):
    __doc__ = MarkSettings.__doc__
    encrypt: Encrypt = False


class Querying(Speed, Long):
    """How a suspect is asked, by an owner or a judge."""

    model: Model
    _: KW_ONLY
    alpha: Alpha = USUAL_ALPHA
    send_private: Annotated[
        bool, Option("", "Let a URL see private images: the key's, decoys or --images.")
    ] = False
    images: Annotated[
        "DataLike | None",
        Option("DATA", "Fresh images of the task to ask about. They show a distilled copy best."),
    ] = None
    check: Annotated[
        int, Option("N", "The number of this check. Each has new probes, and α/N².", at_least(1))
    ] = 1
    decoys: Annotated[
        "DataLike | None", Option("DATA", "Other images of the kind, to hide the probes among.")
    ] = None
    decoys_per_probe: Annotated[int, Option("N", "While the decoys last.", at_least(1))] = 1
    queries: Cap = None
    ledger: Annotated[
        PathLike | None,
        Option("FILE", "Keep the answers here. Default for a URL: until the test ends."),
    ] = None
    passphrase: Passphrase = None


class Exhibiting(Settings):
    """What makes a test leave an exhibit."""

    _: KW_ONLY
    exhibit: Annotated[
        PathLike | None,
        Option(
            "FILE.zip",
            "Also write the verdict, the answers and the report as one signed file. It needs the "
            "next four options.",
            writes=Output((".zip",)),
        ),
    ] = None
    identity: Annotated[
        PathLike | None, Option("FILE", "The examiner's signing key, from `claim identity`.")
    ] = None
    examiner: Annotated[str | None, Option("NAME", "Who runs the test and signs.", line)] = None
    owner_name: Annotated[str | None, Option("NAME", "Who owns the marked model.", line)] = None
    case: Annotated[str | None, Option("TEXT", "The matter's name or number.", line)] = None
    overwrite: Overwrite = False

    def __post_init__(self) -> None:
        super().__post_init__()
        together = "exhibit", "identity", "examiner", "owner_name", "case"
        lacking = [f"--{e.replace('_', '-')}" for e in together if getattr(self, e) is None]
        if 0 < len(lacking) < len(together):
            raise InputError(f"an exhibit also needs {', '.join(lacking)}")


def _classes(flag: str, text: str) -> list[int | None]:
    try:
        return [None if each.strip() == "-" else int(each) for each in text.strip("[] ").split(",")]
    except ValueError:
        raise InputError(f"{flag} takes class numbers, or - for none, not {text!r}") from None


class VerifySettings(Querying, Exhibiting):
    """Test a suspect for a key's mark, and trace whose copy it is. Exit status 1: no evidence."""

    key: AnyKey
    _: KW_ONLY
    labels_only: LabelsOnly = False
    queries_only: Annotated[
        bool, Option("", "Do not read the suspect's weights. --labels-only implies it.")
    ] = False
    stop_early: Annotated[bool, Option("", "Show only as many probes as a match needs.")] = False
    reserve: Annotated[bool, Option("", "Use only the probes that were kept back.")] = False
    mapping: Annotated[
        Sequence[int | None] | None,
        Option("2,0,-,1", "Your class for each of the suspect's. Default: found.", parse=_classes),
    ] = None
    scheme: OwnScheme = None

    @property
    def asks_only(self) -> bool:
        return self.queries_only or self.labels_only or self.reserve


class KeySettings(Settings):
    """Check a key and list its recipients, or change its passphrase."""

    key: Annotated[PathLike, Option("KEY", "The key file.", argument=True)]
    _: KW_ONLY
    passphrase: Passphrase = None
    new_passphrase: Annotated[str | None, Option("", "Encrypts it.", python_only=True)] = None
    decrypt: Annotated[bool, Option("", "Remove its passphrase.")] = False


class KeyCommand(KeySettings):
    __doc__ = KeySettings.__doc__
    protect: Annotated[
        bool,
        Option("", "Set its passphrase: typed, or $CERTMARK_NEW_PASSPHRASE.", flag="--encrypt"),
    ] = False
