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
LabelsOnly = Annotated[
    bool, Option("", "Use only the classes that the suspect answers, and ignore its scores.")
]
Encrypt = Annotated[
    bool, Option("", "Encrypt the key. Type a passphrase, or set CERTMARK_PASSPHRASE.")
]


class NewKey(Speed, Long):
    """What decides a key's probes, for `mark` and for a claim alike."""

    model: Model
    data: MaybeData = None
    _: KW_ONLY
    key: KeyPath
    val_data: Annotated[
        "DataLike | None",
        Option(
            "DATA",
            "Labelled images on which to choose the mark's strength. Default: the val split, or a "
            "part of the held-out images.",
        ),
    ] = None
    split: Split = None
    probes: Annotated[
        "DataLike | None",
        Option(
            "DATA",
            "Images of the task that anyone may see. The key stores them, to ask suspects about.",
        ),
    ] = None
    coins: Annotated[
        int | None,
        Option(
            "N",
            "How many secret bits the model is trained to follow, from 64 to 4096. More take "
            "longer and give more evidence. Default: 256 for photos, and up to 768 for small "
            "labelled pictures.",
        ),
    ] = None
    reserve: Annotated[
        int | None,
        Option(
            "N",
            "How many more secret bits to keep back for `verify --reserve`. Default: up to 64, "
            "and none with fewer than 3,840 training images.",
        ),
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
            "The marked model to write: a .safetensors, .pt or .onnx file, or a folder for "
            "hf:NAME.",
            writes=Output(folder=True),
            required=True,
        ),
    ] = None
    overwrite: Overwrite = False
    recipient: Annotated[
        str | None,
        Option("NAME", "The customer that this copy is for. `verify` can then trace it to them."),
    ] = None
    slot: Annotated[
        int | None,
        Option(
            "N",
            "The number to give a new recipient. It is needed only when a claim's key is used on "
            "another machine.",
            at_least(1),
        ),
    ] = None
    scheme: Annotated[
        "str | Scheme",
        Option(
            "NAME",
            "The watermarking scheme. For comparison there are also published, adi, "
            "zhang-content, zhang-noise, zhang-unrelated, uchida and ptynet, or your own "
            "module:Class.",
        ),
    ] = "unlearning"
    max_loss: Annotated[
        float | None,
        Option(
            "L",
            "The most accuracy that the mark may cost. More allows a stronger mark. Default: "
            "0.01, which is one point.",
            between(0, 1, below=True),
        ),
    ] = None
    tilt: Annotated[
        float,
        Option(
            "SHARE",
            "The strength, from 0 to 1, of the part of the mark that a distilled copy learns.",
            between(0, 1),
        ),
    ] = 1.0
    steps: Annotated[
        int | None,
        Option(
            "N",
            "The number of training steps. With 0, only the weights are marked. Default: in "
            "proportion to --coins.",
            at_least(0),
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
        bool,
        Option(
            "",
            "Allow your private images to be sent to a URL, whether they are in the key, in "
            "--images or in --decoys.",
        ),
    ] = False
    images: Annotated[
        "DataLike | None",
        Option(
            "DATA",
            "Images of the task to ask about, which neither model was trained on. They give the "
            "best chance of finding a distilled copy.",
        ),
    ] = None
    check: Annotated[
        int,
        Option(
            "N",
            "Give 2, 3 and so on when you test a suspect again. Each check sends other images, "
            "and its p-value is multiplied by the square of its number.",
            at_least(1),
        ),
    ] = 1
    decoys: Annotated[
        "DataLike | None",
        Option(
            "DATA",
            "Ordinary images to send among the test's own, so that those are harder to spot.",
        ),
    ] = None
    decoys_per_probe: Annotated[
        int, Option("N", "How many decoys to send with each of the test's images.", at_least(1))
    ] = 1
    queries: Cap = None
    ledger: Annotated[
        PathLike | None,
        Option(
            "FILE",
            "A file that keeps the suspect's answers, so that you never pay for them twice. "
            "Default: a URL's answers are kept until the test ends.",
        ),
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
    """Test whether a suspect carries your watermark. The exit status is 1 if not."""

    key: AnyKey
    _: KW_ONLY
    labels_only: LabelsOnly = False
    queries_only: Annotated[
        bool, Option("", "Do not read the suspect's weights. --labels-only implies it.")
    ] = False
    stop_early: Annotated[bool, Option("", "Stop sending images as soon as there is a match.")] = (
        False
    )
    reserve: Annotated[
        bool,
        Option(
            "", "Test only the part of the mark that was kept back, which no other test has shown."
        ),
    ] = False
    mapping: Annotated[
        Sequence[int | None] | None,
        Option(
            "2,0,-,1",
            "Your class for each of the suspect's classes, or - for none. Default: found from its "
            "answers.",
            parse=_classes,
        ),
    ] = None
    scheme: OwnScheme = None

    @property
    def asks_only(self) -> bool:
        return self.queries_only or self.labels_only or self.reserve


class KeySettings(Settings):
    """Check a key, list its recipients, or encrypt it."""

    key: Annotated[PathLike, Option("KEY", "The key file.", argument=True)]
    _: KW_ONLY
    passphrase: Passphrase = None
    new_passphrase: Annotated[
        str | None, Option("", "Encrypt the key with this passphrase.", python_only=True)
    ] = None
    decrypt: Annotated[bool, Option("", "Remove the key's passphrase.")] = False


class KeyCommand(KeySettings):
    __doc__ = KeySettings.__doc__
    protect: Annotated[
        bool,
        Option(
            "",
            "Encrypt the key. Type the new passphrase, or set CERTMARK_NEW_PASSPHRASE.",
            flag="--encrypt",
        ),
    ] = False
