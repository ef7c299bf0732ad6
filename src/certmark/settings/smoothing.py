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

Norm = Annotated[float, Option("P", "The Lp norm, from 1 to inf.")]
Draws = Annotated[int, Option("N", "The most noisy copies of one image.")]
Dimension = Annotated[int, Option("D", "Pixel values in an image: 3072 for 3×32×32.")]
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
        float, Option("Z", "Also abstain if a rival has over Z times the votes.", between(0, 1))
    ] = 1
    iota: Annotated[
        float,
        Option("I", "Also abstain on a share of the votes up to I.", between(0, 1, below=True)),
    ] = 0
    precision: Annotated[
        str | None,
        Option(
            "TYPE",
            "float32, bfloat16, float16 or int8. By default the model's own. For diffusers:NAME, "
            "that of the denoiser.",
            one_of("float32", "bfloat16", "float16", "int8"),
        ),
    ] = None


class PredictSettings(Smoothing, Long):
    """Give the smoothed classifier's answers, or abstain."""

    data: Data
    _: KW_ONLY
    limit: Limit = None
    split: Split = None
    queries: Annotated[
        int | None,
        Option(
            "N",
            "The most images to send, retries included. --draws is lowered to fit.",
            at_least(1),
        ),
    ] = None
    seed: Seed = None


class CertifySettings(PredictSettings):
    """Prove a radius within which each answer holds."""

    shared = True
    _: KW_ONLY
    out: Annotated[
        PathLike | None,
        Option(
            "FILE",
            "A .jsonl row for each image. A run resumes from it.",
            writes=Output(resumes=True),
            required=True,
        ),
    ] = None
    overwrite: Afresh = False
    norm: Norm = 2
    radii: Annotated[
        Sequence[float] | None,
        Option("R,R", "Stop once these radii are settled: 0.25,0.5 or 2/255.", parse=numbers),
    ] = None
    draws: Draws = 100_000
    minutes: Annotated[
        float | None,
        Option("M", "End after so long. Running again refines the result.", between(0, above=True)),
    ] = None
    attack: Annotated[
        bool, Option("", "Also attack the smoothed classifier, for an upper bound on accuracy.")
    ] = False
    require: Annotated[
        str | tuple[float, float] | Sequence[str | tuple[float, float]] | None,
        Option(
            "RADIUS:SHARE",
            "Exit with status 1 unless the lower end of the certified accuracy's interval reaches "
            "SHARE, as in 0.25:0.8. Stops once that is settled. May be repeated.",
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
    """Check someone's certificate file against the model and the data."""

    model: Model
    certificates: Annotated[PathLike, Option("FILE", "What certify wrote.", argument=True)]
    data: Data
    _: KW_ONLY
    base: Base = None
    split: Split = None
    limit: Annotated[
        int, Option("N", "Certificates, picked at random, that get fresh draws.", at_least(1))
    ] = 20
    draws: Annotated[int, Option("N", "Fresh draws for each of them.", at_least(1))] = 1000
    queries: Cap = None
    seed: Seed = None


class ServeSettings(Smoothing):
    """Answer over HTTP, with a certified radius for each image."""

    _: KW_ONLY
    host: Annotated[
        str, Option("ADDRESS", "Any but loopback needs a token in $CERTMARK_SERVE_TOKEN.")
    ] = "127.0.0.1"
    port: Annotated[int, Option("N", "0 takes any free one.")] = 8000
    name: Annotated[str, Option("NAME", "As in /v2/models/NAME.")] = "model"
    norm: Norm = 2
    queries: Cap = None
    max_body: Annotated[
        float, Option("MIB", "The largest request, in MiB.", between(0, 4096, above=True))
    ] = 32
    max_batch: Annotated[int, Option("N", "The most images in a request.", at_least(1))] = 16
    max_queue: Annotated[int, Option("N", "The most requests that wait.", at_least(0))] = 32
    ready: Annotated[
        "Callable[[ServeResult], None] | None",
        Option("", "Called once the server is listening.", python_only=True),
    ] = None
    stop: Annotated[
        threading.Event | None, Option("", "Set it to stop the server.", python_only=True)
    ] = None


class TuneNoiseSettings(Querying):
    """Find the noise that certifies most in a norm."""

    model: Model
    data: Data
    _: KW_ONLY
    out: Annotated[
        PathLike | None,
        Option(
            "FILE",
            "Finished trials. A run in any norm resumes from it.",
            writes=Output(resumes=True),
            default="noise-tuning.json",
        ),
    ] = None
    overwrite: Afresh = False
    norm: Norm = 2
    shapes: Annotated[
        Sequence[float], Option("B,B", "1 is Laplace, 2 Gaussian and inf uniform.", parse=numbers)
    ] = (0.75, 1, 1.5, 2, 2.25, 3, 4, math.inf)
    sigmas: Annotated[Sequence[float], Option("S,S", "Standard deviations.", parse=numbers)] = (
        0.25,
        0.5,
        0.75,
        1,
    )
    via: Annotated[
        str, Option("ROUTE", "substitute or weights.", one_of("substitute", "weights"))
    ] = "substitute"
    draws: Draws = 1000
    alpha: Alpha = 0.001
    limit: Annotated[int, Option("N", "Validation images to certify.", at_least(1))] = 500


class RadiusSettings(Settings):
    """Give the radius that a probability proves."""

    noise: ChosenNoise
    _: KW_ONLY
    dim: Dimension
    p: Annotated[
        float, Option("PA", "The top class's probability.", between(0, 1, above=True, below=True))
    ]
    norm: Norm = 2
    search: Annotated[bool, Option("", "Also estimate the true radius, which proves nothing.")] = (
        False
    )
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
    noises: Annotated["Sequence[str | Noise]", Option("", "Each gets a curve.")]
    _: KW_ONLY
    norms: Annotated[Sequence[float], Option("", "Each gets a panel.")] = (1, 2, math.inf)
    dim: Dimension
    overwrite: Overwrite = False
