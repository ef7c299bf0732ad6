"""The printing of the commands of randomized smoothing."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from certmark.cli.commands import command
from certmark.rendering.numbers import counted, radius_text
from certmark.settings.smoothing import (
    CertifySettings,
    PredictSettings,
    RadiusSettings,
    RecheckSettings,
    ServeSettings,
    TuneNoiseSettings,
)

if TYPE_CHECKING:
    from certmark.serving.serve import ServeResult
    from certmark.smoothing.certify import CertifyResult
    from certmark.smoothing.noise_search import TuneNoiseResult
    from certmark.smoothing.predict import PredictResult
    from certmark.smoothing.radius import RadiusResult
    from certmark.smoothing.recheck import RecheckResult


@command(CertifySettings, report=True, succeeded=lambda result: result.passed)
def certify(result: "CertifyResult") -> Iterator[str]:
    from certmark.rendering.summary import aligned, findings, result_grid

    about = result.classifier
    yield from aligned(result_grid(result))
    yield from findings(result)
    if result.queries is not None:
        yield f"Sent {result.queries:,} queries."
    risk = f"is wrong with probability at most {result.alpha:g}" if result.alpha else "is exact"
    yield f"Each row of {result.out} {risk}."
    if result.bounds:
        yield f"The formula that turned votes into radii: {', '.join(result.bounds)}."
    which = f"SHA-256 {about.sha256}" if about.sha256 else about.name
    runtime = about.runtime + (f" ({about.instruction_set})" if about.instruction_set else "")
    yield f"Classifier: {about.noise}, {runtime}, {about.precision}, {which}."
    if about.base and about.base.diffusion:
        yield f"Its denoiser is {about.base.diffusion.summary}."
    if result.artefact:
        yield f"Its graph is {result.artefact}."


@command(RecheckSettings, succeeded=lambda result: result.passed)
def recheck(result: "RecheckResult") -> Iterator[str]:
    from certmark.rendering.summary import aligned, radius_grid

    for check in result.checks:
        yield f"{'passed' if check.passed else 'FAILED'}  {check.name}: {check.detail}."
    if result.passed:
        yield from aligned(radius_grid(result.norm, [result.certified_accuracy]))
        yield f"That is under {result.classifier.noise}, at α = {result.alpha:g} for each image."
        yield f"Preprocessing: {result.classifier.spec.summary}."
    if result.queries is not None:
        yield f"Sent {result.queries:,} queries."


@command(PredictSettings)
def predict(result: "PredictResult") -> Iterator[str]:
    names: dict[int | None, str] = dict(enumerate(result.classifier.spec.class_names or ()))
    for at, prediction in enumerate(result.predictions):
        answer = "abstained" if prediction is None else f"class {prediction}"
        named = f" ({names[prediction]})" if prediction in names else ""
        yield f"{result.files[at] if result.files else result.indices[at]}: {answer}{named}"
    right = "" if result.accuracy is None else f", {result.accuracy:.1%} right"
    images = counted(len(result.predictions), "image")
    yield f"{images}, {counted(result.abstained, 'abstention')}{right}."


@command(RadiusSettings)
def radius(result: "RadiusResult") -> Iterator[str]:
    yield f"Certified L{result.norm} radius {radius_text(result.certified)}."
    yield f"The formula that proves it: {result.bound}."
    if result.searched is not None and result.direction is not None:
        moves = ", ".join(f"{count:,} by {share:.2g}" for count, share in result.direction)
        yield f"Searched, and not a certificate: about {result.searched:.3g}."
        yield f"The worst direction found moves these numbers of pixels: {moves}."


@command(TuneNoiseSettings, ending=lambda result: f"Next: {result.command}")
def tune_noise(result: "TuneNoiseResult") -> Iterator[str]:
    yield f"{'Shape':<8}{f'L{result.norm} robust score':<20}mean radius at each σ"
    for row in result.shapes:
        means = "  ".join(f"{each:.3g}" for each in row.mean_radii.values())
        yield f"{row.shape:<8}{row.robust_score:<20.4g}{means}"
    yield f"The best is {result.noise}, on {result.images:,} images: {result.measured_on}."


@command(ServeSettings, announces="ready")
def serve(result: "ServeResult") -> Iterator[str]:
    token = " -H 'Authorization: Bearer TOKEN'" * result.needs_token
    yield f"Serving {result.model_url}, with docs at {result.url}/docs. Ctrl-C stops it."
    yield (
        f"L{result.norm} radii under {result.classifier.noise}, "
        f"from up to {result.draws:,} draws, at α = {result.alpha:g}."
    )
    yield f"Try: curl{token} -F file=@photo.jpg {result.url}/classify"
