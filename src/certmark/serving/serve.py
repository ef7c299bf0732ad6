"""`serve`: a smoothed classifier over HTTP, with a certificate for each answer."""

import os
import re
import threading
from dataclasses import dataclass
from pathlib import Path

from certmark.errors import InputError, needing_extra
from certmark.models.endpoints.address import is_loopback, token_in
from certmark.serving.certifier import Certifier
from certmark.settings import job
from certmark.settings.smoothing import ServeSettings
from certmark.smoothing.description import Description

TOKEN_VARIABLE = "CERTMARK_SERVE_TOKEN"


@dataclass(frozen=True)
class ServeResult:
    url: str
    model_url: str
    """Its Open Inference address, which certmark also takes as MODEL."""
    needs_token: bool
    norm: str
    alpha: float
    draws: int
    classifier: Description
    artefact: Path | None
    """The file of the ONNX graph that runs."""
    notes: tuple[str, ...]


@job(ServeSettings)
def serve(settings: ServeSettings) -> ServeResult:
    """Serve a smoothed classifier over HTTP, until SIGINT, SIGTERM or `stop`.

    Each image is certified as by `certify`, under new secret noise. If $CERTMARK_SERVE_TOKEN is
    set, callers must send it. If not, `host` must be loopback. A model at a URL needs `queries`.
    """
    with needing_extra("serve", "serve"):
        from certmark.serving.admission import Line
        from certmark.serving.app import Service, make_app
        from certmark.serving.listening import Server, listen
    host, name = settings.host, settings.name
    token = token_in(TOKEN_VARIABLE) if os.environ.get(TOKEN_VARIABLE, "").strip() else None
    if token is None and not is_loopback(host):
        raise InputError(
            f"--host {host} lets other machines call; set {TOKEN_VARIABLE} to a long random token"
        )
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise InputError(f"--name is letters, digits, dots, dashes and underscores, not {name!r}")
    certifier, stop = Certifier(settings), settings.stop or threading.Event()
    app = make_app(Service(settings, certifier, Line(settings.max_queue, stop), token))

    notes = list(certifier.notes)
    if not is_loopback(host):
        notes.append("traffic and the token are not encrypted; put a TLS proxy in front")
    listener, url = listen(host, settings.port)
    result = ServeResult(
        url=url,
        model_url=f"{url}/v2/models/{name}",
        needs_token=token is not None,
        norm=certifier.norm,
        alpha=certifier.alpha,
        draws=settings.draws,
        classifier=certifier.description,
        artefact=certifier.artefact,
        notes=tuple(notes),
    )
    with listener:
        Server(app, lambda: settings.ready and settings.ready(result), stop).run([listener])
    return result
