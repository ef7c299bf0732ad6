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
    """Attack your own model, to see what its mark survives."""

    model: Model
    key: Annotated["PathLike | Key", Option("FILE", "The key file. Keep it secret.")]
    data: Data
    _: KW_ONLY
    attacks: Annotated[
        Sequence[str] | None,
        Option(
            "A,B",
            "The attacks to run, such as jpeg,prune,fine-tune. Default: all that suit the model.",
            parse=words,
        ),
    ] = None
    out: Annotated[
        PathLike | None,
        Option(
            "FILE",
            "The file that keeps the results. Running again skips the attacks that are in it.",
            writes=Output(resumes=True),
            default="attacks.json",
        ),
    ] = None
    overwrite: Afresh = False
    images: Annotated[
        "DataLike | None",
        Option(
            "DATA",
            "Unlabelled images for the thief, which the model was never trained on. Default: half "
            "of the test split.",
        ),
    ] = None
    outside: Annotated[
        "DataLike | None",
        Option("DATA", "Images of another task, for the knockoff and transfer attacks."),
    ] = None
    innocent: Annotated[
        "Sequence[ModelLike]",
        Option("MODEL", "An unmarked model to test too. May be repeated.", kind=list[str]),
    ] = ()
    arch: Annotated[
        str | None,
        Option("NAME", "The architecture that the extract-*-across attacks distil into."),
    ] = None
    pretrained: Annotated[
        "ModelLike | None",
        Option(
            "MODEL",
            "The model that the extract-*-pretrained attacks distil into, such as timm:NAME.",
        ),
    ] = None
    probes: Annotated[
        "DataLike | None",
        Option(
            "DATA", "Images for each test to ask about, which neither you nor the thief trained on."
        ),
    ] = None
    queries: Annotated[
        int | None,
        Option("N", "The most images that the test of one attacked model may send.", at_least(1)),
    ] = None
    epochs: Annotated[
        int, Option("N", "The number of epochs for which the thief distils a model.", at_least(1))
    ] = 20
    alpha: Alpha = 1e-6
    use_scores: Annotated[
        bool,
        Option("", "Test each attacked model by its scores too. Default: by its labels alone."),
    ] = False
    scheme: OwnScheme = None
    passphrase: Passphrase = None
    seed: Seed = None


class AuditPrivacySettings(Speed, Long):
    """Measure whether answers reveal the training images."""

    model: Model
    data: Data
    _: KW_ONLY
    substitute: Annotated[
        "ModelLike | None",
        Option("FILE", "A substitute for the model, from `distil`, to audit too."),
    ] = None
    hardened: Annotated[
        "Sequence[ModelLike]",
        Option(
            "FILE",
            "A model from `harden`, to audit as a smoothed classifier. May be repeated.",
            kind=list[str],
        ),
    ] = ()
    noise: Annotated[
        "str | Noise | None",
        Option(
            "NOISE",
            "Also audit the model and its substitute when they are smoothed with this noise.",
        ),
    ] = None
    draws: Annotated[
        int,
        Option(
            "N",
            "How many votes a smoothed classifier shows the attacker for each image.",
            at_least(1),
        ),
    ] = 100
    limit: Annotated[
        int,
        Option(
            "N",
            "How many images to take from the train split, and from the test split.",
            at_least(FEWEST_AUDITED),
        ),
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
    out: Annotated[PathLike, Option("FILE.html", "The HTML page to write.", writes=PAGE)] = (
        "report.html"
    )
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
            "A folder that holds the standard data sets by name, such as cifar10/ or cifar10.npz. "
            "Default: download them.",
        ),
    ] = None
    out: Annotated[
        PathLike,
        Option("DIR", "The folder for the results, and for the models that recipes share."),
    ] = "certmark-papers"
    overwrite: Annotated[
        bool, Option("", "Replace another run's table. Finished models are still used again.")
    ] = False
    trial: Annotated[
        bool, Option("", "Take a few steps of everything, only to see that it runs.")
    ] = False
    estimate: Annotated[bool, Option("", "Only estimate the time and memory.")] = False


class DemoSettings(Speed):
    """Watermark and certify a small model of digits, offline."""

    out: Annotated[
        PathLike,
        Option(
            "DIR", "The folder for the demo's files. A second run uses a numbered folder inside it."
        ),
    ] = "certmark-demo"
    _: KW_ONLY
    overwrite: Annotated[
        bool, Option("", "Run in DIR itself, and replace an earlier demo's files. Its key is kept.")
    ] = False
    seed: Seed = None
