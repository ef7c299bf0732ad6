"""The settings of the jobs of randomized smoothing."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Annotated

from certmark.errors import require_at_least
from certmark.files import PathLike
from certmark.settings import Long, Option, Output, Settings
from certmark.settings.common import (
    Afresh,
    Alpha,
    Cap,
    ChosenNoise,
    Data,
    Limit,
    MaybeNoise,
    Model,
    Overwrite,
    Seed,
    Speed,
    Split,
)
from certmark.settings.training import Querying
from certmark.settings.values import at_least, between, numbers, one_of, requirements

if TYPE_CHECKING:
    from certmark.models.loading import ModelLike
    from certmark.noise import Noise
    from certmark.serving.serve import ServeResult

PICTURE = Output((".png", ".svg", ".pdf"))

Norm = Annotated[
    float, Option("P", "The Lp norm in which radii are measured: any number from 1 to inf.")
]
Draws = Annotated[int, Option("N", "The most noisy copies of one image to classify.")]
Dimension = Annotated[
    int, Option("D", "The number of values in an image, such as 3072 for 3×32×32.")
]
Base = Annotated["ModelLike | None", Option("", "The model behind a denoiser.", python_only=True)]


class Smoothing(Speed):
    """What defines a smoothed classifier, and the guarantee of its answers."""

    model: Model
    _: KW_ONLY
    base: Base = None
    noise: MaybeNoise = None
    draws: Draws = 1000
    alpha: Alpha = 0.001
    zeta: Annotated[
        float,
        Option(
            "Z",
            "Also abstain if the runner-up has more than this many times the top class's votes, "
            "as in Li et al. (2024).",
            between(0, 1),
        ),
    ] = 1
    iota: Annotated[
        float,
        Option(
            "I",
            "Also abstain unless the top class has more than this share of the votes, as in Li et "
            "al. (2024).",
            between(0, 1, below=True),
        ),
    ] = 0
    precision: Annotated[
        str | None,
        Option(
            "TYPE",
            "Run the model in float32, bfloat16, float16 or int8. Default: int8 if `harden` "
            "stored an int8 graph, and otherwise the model's own precision. For diffusers:NAME, "
            "this is the precision of the denoiser.",
            one_of("float32", "bfloat16", "float16", "int8"),
        ),
    ] = None


class PredictSettings(Smoothing, Long):
    """Classify images by randomized smoothing, with no radius."""

    data: Data
    _: KW_ONLY
    limit: Limit = None
    split: Split = None
    queries: Annotated[
        int | None,
        Option(
            "N",
            "The most images to send to the model, including retries. --draws is lowered to fit.",
            at_least(1),
        ),
    ] = None
    seed: Seed = None


class CertifySettings(PredictSettings):
    """Prove a radius for each image, by randomized smoothing."""

    shared = True
    _: KW_ONLY
    out: Annotated[
        PathLike | None,
        Option(
            "FILE",
            "The certificate file to write, in JSON Lines. Running again resumes from it.",
            writes=Output(resumes=True),
            required=True,
        ),
    ] = None
    overwrite: Afresh = False
    norm: Norm = 2
    radii: Annotated[
        Sequence[float] | None,
        Option(
            "R,R",
            "Stop drawing noise for an image once each of these radii is proved or out of reach, "
            "such as 0.25,0.5 or 2/255.",
            parse=numbers,
        ),
    ] = None
    draws: Draws = 100_000
    minutes: Annotated[
        float | None,
        Option(
            "M",
            "Stop after this many minutes, with a valid result. Running again improves it.",
            between(0, above=True),
        ),
    ] = None
    attack: Annotated[
        bool, Option("", "Also attack the smoothed classifier, for an upper bound on accuracy.")
    ] = False
    require: Annotated[
        str | tuple[float, float] | Sequence[str | tuple[float, float]] | None,
        Option(
            "RADIUS:SHARE",
            "Exit with status 1 unless the certified accuracy at RADIUS is shown to be at least "
            "SHARE, as in 0.25:0.8. May be repeated.",
            kind=list[str],
        ),
    ] = None

    @property
    def required(self) -> list[tuple[float, float]]:
        return [] if self.require is None else requirements("--require", self.require)

    @property
    def share_for_certifying(self) -> float:
        """Of `minutes` and of `queries`. The attack gets all that is left."""
        return 0.5 if self.attack else 1

    def asked_radii(self, also: Sequence[float] = ()) -> tuple[float, ...] | None:
        radii = {*map(float, () if self.radii is None else self.radii), *also}
        for radius in radii:
            require_at_least("a radius", radius, 0)
        return tuple(sorted(radii)) or None


class RecheckSettings(Speed):
    """Check someone else's certificate file."""

    model: Model
    certificates: Annotated[
        PathLike, Option("FILE", "The certificate file that `certify` wrote.", argument=True)
    ]
    data: Data
    _: KW_ONLY
    base: Base = None
    split: Split = None
    limit: Annotated[
        int,
        Option(
            "N", "How many certificates to pick at random and test with new noise.", at_least(1)
        ),
    ] = 20
    draws: Annotated[
        int,
        Option("N", "How many noisy copies to classify for each picked certificate.", at_least(1)),
    ] = 1000
    queries: Cap = None
    seed: Seed = None


class ServeSettings(Smoothing):
    """Answer over HTTP, with a certified radius for each image."""

    _: KW_ONLY
    host: Annotated[
        str,
        Option(
            "ADDRESS",
            "The address to listen on. Any but loopback needs a token in $CERTMARK_SERVE_TOKEN.",
        ),
    ] = "127.0.0.1"
    port: Annotated[int, Option("N", "The port to listen on, or 0 for any free one.")] = 8000
    name: Annotated[str, Option("NAME", "The model's name in the path /v2/models/NAME.")] = "model"
    norm: Norm = 2
    queries: Cap = None
    max_body: Annotated[
        float, Option("MIB", "The largest request, in MiB.", between(0, 4096, above=True))
    ] = 32
    max_batch: Annotated[int, Option("N", "The most images in a request.", at_least(1))] = 16
    max_queue: Annotated[
        int, Option("N", "The most requests that may wait for their turn.", at_least(0))
    ] = 32
    ready: Annotated[
        "Callable[[ServeResult], None] | None",
        Option("", "Called once the server is listening.", python_only=True),
    ] = None
    stop: Annotated[
        threading.Event | None, Option("", "Set it to stop the server.", python_only=True)
    ] = None


class TuneNoiseSettings(Querying):
    """Find the noise that gives the best certified accuracy."""

    model: Model
    data: Data
    _: KW_ONLY
    out: Annotated[
        PathLike | None,
        Option(
            "FILE",
            "The file that keeps finished trials. A later run reuses them, even for another norm.",
            writes=Output(resumes=True),
            default="noise-tuning.json",
        ),
    ] = None
    overwrite: Afresh = False
    norm: Norm = 2
    shapes: Annotated[
        Sequence[float],
        Option(
            "B,B",
            "The shapes of generalised normal noise to try: 1 is Laplace, 2 is Gaussian and inf "
            "is uniform.",
            parse=numbers,
        ),
    ] = (0.75, 1, 1.5, 2, 2.25, 3, 4, math.inf)
    sigmas: Annotated[
        Sequence[float], Option("S,S", "The standard deviations of noise to try.", parse=numbers)
    ] = (
        0.25,
        0.5,
        0.75,
        1,
    )
    via: Annotated[
        str,
        Option(
            "ROUTE",
            "How to harden the model for each trial: substitute or weights, as in `harden`.",
            one_of("substitute", "weights"),
        ),
    ] = "substitute"
    draws: Draws = 1000
    alpha: Alpha = 0.001
    limit: Annotated[
        int, Option("N", "How many validation images to certify in each trial.", at_least(1))
    ] = 500


class RadiusSettings(Settings):
    """Work out the radius that a class's probability proves."""

    noise: ChosenNoise
    _: KW_ONLY
    dim: Dimension
    p: Annotated[
        float,
        Option(
            "PA",
            "The probability with which a noisy copy gets the top class.",
            between(0, 1, above=True, below=True),
        ),
    ]
    norm: Norm = 2
    search: Annotated[
        bool,
        Option(
            "", "Also search for the true radius. That gives an estimate, and not a certificate."
        ),
    ] = False
    plot: Annotated[
        PathLike | None,
        Option("FILE", "Draw radius against probability: .png, .svg or .pdf.", writes=PICTURE),
    ] = None
    compare: Annotated[
        "Sequence[str | Noise]",
        Option("NOISE", "Another noise to draw. May be repeated.", kind=list[str]),
    ] = ()
    overwrite: Overwrite = False
    seed: Seed = None


class PlotRadiiSettings(Settings):
    out: Annotated[PathLike, Option("", "The .png, .svg or .pdf file to write.", writes=PICTURE)]
    noises: Annotated[
        "Sequence[str | Noise]", Option("", "The noises to compare. Each gets a curve.")
    ]
    _: KW_ONLY
    norms: Annotated[Sequence[float], Option("", "The Lp norms to show. Each gets a panel.")] = (
        1,
        2,
        math.inf,
    )
    dim: Dimension
    overwrite: Overwrite = False
