"""The settings of the jobs that put a model or a paper to the test, and of their reports."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Annotated

from certmark.files import PathLike
from certmark.settings import Long, Option, Output, Settings
from certmark.settings.common import (
    Afresh,
    Alpha,
    Cap,
    Data,
    Model,
    Overwrite,
    OwnScheme,
    Passphrase,
    Seed,
    Speed,
)
from certmark.settings.values import at_least, one_of, words

if TYPE_CHECKING:
    from certmark.data.loading import DataLike
    from certmark.models.loading import ModelLike
    from certmark.noise import Noise
    from certmark.watermark.key import Key

PAGE = Output((".html", ".htm"))
FEWEST_AUDITED = 200  # of each kind: half of them must be enough to show 1%


class AttackSettings(Speed, Long):
    """Attack your own marked model, to see what the mark survives."""

    model: Model
    key: Annotated["PathLike | Key", Option("FILE", "The key file. Keep it secret.")]
    data: Data
    _: KW_ONLY
    attacks: Annotated[
        Sequence[str] | None, Option("A,B", "Default: all. A wrong name lists them.", parse=words)
    ] = None
    out: Annotated[
        PathLike | None,
        Option(
            "FILE",
            "Finished attacks. A run resumes from it.",
            writes=Output(resumes=True),
            default="attacks.json",
        ),
    ] = None
    overwrite: Afresh = False
    images: Annotated[
        "DataLike | None",
        Option("DATA", "The thief's images, which the model was never trained on."),
    ] = None
    outside: Annotated[
        "DataLike | None", Option("DATA", "Images of another kind, for knockoff and transfer.")
    ] = None
    innocent: Annotated[
        "Sequence[ModelLike]",
        Option("MODEL", "An unmarked model to test too. May be repeated.", kind=list[str]),
    ] = ()
    arch: Annotated[str | None, Option("NAME", "The other architecture to extract into.")] = None
    pretrained: Annotated[
        "ModelLike | None", Option("MODEL", "A pretrained model to extract into, as timm:NAME.")
    ] = None
    probes: Annotated[
        "DataLike | None", Option("DATA", "Images that neither side trained on, to verify with.")
    ] = None
    queries: Annotated[
        int | None, Option("N", "The most that one verification may send.", at_least(1))
    ] = None
    epochs: Annotated[int, Option("N", "Passes in an extraction.", at_least(1))] = 20
    alpha: Alpha = 1e-6
    use_scores: Annotated[bool, Option("", "Verify from scores too, not from labels alone.")] = (
        False
    )
    scheme: OwnScheme = None
    passphrase: Passphrase = None
    seed: Seed = None


class AuditPrivacySettings(Speed, Long):
    """Measure how well answers reveal which images were trained on."""

    model: Model
    data: Data
    _: KW_ONLY
    substitute: Annotated[
        "ModelLike | None", Option("FILE", "The model's substitute, from `distil`.")
    ] = None
    hardened: Annotated[
        "Sequence[ModelLike]",
        Option("FILE", "A model from `harden`. May be repeated.", kind=list[str]),
    ] = ()
    noise: Annotated[
        "str | Noise | None", Option("NOISE", "Also smooth the model and substitute as they are.")
    ] = None
    draws: Annotated[int, Option("N", "Votes that a smoothed model shows.", at_least(1))] = 100
    limit: Annotated[
        int, Option("N", "Images to take from each split.", at_least(FEWEST_AUDITED))
    ] = 4000
    queries: Cap = None
    seed: Seed = None


class ReportSettings(Settings):
    """Turn saved results into one page that others can read."""

    results: Annotated[
        Sequence[object],
        Option(
            "RESULT...",
            "The saved --json output of a command that takes --report; a certificate file; or "
            "attack's --out file.",
            argument=True,
            kind=list[str],
        ),
    ]
    _: KW_ONLY
    out: Annotated[PathLike, Option("FILE.html", "The page.", writes=PAGE)] = "report.html"
    data: Annotated[
        "DataLike | None", Option("DATA", "The certified images, to show a few of them.")
    ] = None
    csv: Annotated[
        PathLike | None,
        Option("FILE.csv", "Also write the figures as a table.", writes=Output((".csv",))),
    ] = None
    title: Annotated[str, Option("TEXT", "The page's heading.")] = "Model evidence report"
    overwrite: Overwrite = False


class ReproduceSettings(Speed):
    """Reproduce a table or figure of the two papers."""

    name: Annotated[str, Option("NAME", "A recipe from `certmark reproduce --list`.")]
    _: KW_ONLY
    scale: Annotated[
        str,
        Option(
            "cpu|paper", "`paper` has the papers' sizes, and needs a GPU.", one_of("cpu", "paper")
        ),
    ] = "cpu"
    data: Annotated[
        PathLike | None,
        Option(
            "DIR",
            "Holds the standard sets under their names, as cifar10/ or cifar10.npz. Default: "
            "download them.",
        ),
    ] = None
    out: Annotated[
        PathLike, Option("DIR", "For the results, and the models that recipes share.")
    ] = "certmark-papers"
    overwrite: Annotated[
        bool, Option("", "Replace another run's table. Finished models are still used again.")
    ] = False
    trial: Annotated[
        bool, Option("", "Take a few steps of everything, only to see that it runs.")
    ] = False
    estimate: Annotated[bool, Option("", "Only estimate the time and memory.")] = False


class DemoSettings(Speed):
    """Run both jobs on real MNIST digits, offline."""

    out: Annotated[
        PathLike, Option("DIR", "Where the files go. A second run uses a numbered folder in it.")
    ] = "certmark-demo"
    _: KW_ONLY
    overwrite: Annotated[
        bool, Option("", "Run in DIR itself, and replace an earlier demo's files. Its key is kept.")
    ] = False
    seed: Seed = None
