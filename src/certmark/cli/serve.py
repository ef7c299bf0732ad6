"""`certmark serve`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from certmark.cli.commands import command
from certmark.settings.smoothing import ServeSettings

if TYPE_CHECKING:
    from certmark.serving.serve import ServeResult


@command(ServeSettings, announces="ready")
def serve(result: "ServeResult") -> Iterator[str]:
    token = " -H 'Authorization: Bearer TOKEN'" * result.needs_token
    yield f"Serving {result.model_url}, with docs at {result.url}/docs. Ctrl-C stops it."
    yield (
        f"L{result.norm} radii under {result.classifier.noise}, "
        f"from up to {result.draws:,} draws, at α = {result.alpha:g}."
    )
    yield f"Try: curl{token} -F file=@photo.jpg {result.url}/classify"
