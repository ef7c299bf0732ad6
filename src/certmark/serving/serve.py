"""`serve`: a smoothed classifier over HTTP, with a certificate for each answer."""

import os
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass

from certmark.errors import InputError, needing_extra, require_at_least, require_error_rate
from certmark.models.endpoints.address import is_loopback, token_in
from certmark.models.loading import ModelLike, as_classifier
from certmark.noise import Noise
from certmark.serving.certifier import Certifier
from certmark.smoothing.limits import require_thresholds
from certmark.smoothing.smoothed import Description

TOKEN_VARIABLE = "CERTMARK_SERVE_TOKEN"
_LARGEST_BODY = 4096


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
    notes: tuple[str, ...]


def serve(
    model: ModelLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    name: str = "model",
    noise: str | Noise | None = None,
    norm: float = 2,
    draws: int = 1000,
    alpha: float = 0.001,
    base: ModelLike | None = None,
    queries: int | None = None,
    zeta: float = 1,
    iota: float = 0,
    max_body: float = 32,
    max_batch: int = 16,
    max_queue: int = 32,
    precision: str | None = None,
    device: str = "auto",
    ready: Callable[[ServeResult], None] | None = None,
    stop: threading.Event | None = None,
) -> ServeResult:
    """Answer requests until SIGINT, SIGTERM or `stop`. `ready` is called once it is listening.

    Each image is certified as by `certify`, under fresh secret noise. If $CERTMARK_SERVE_TOKEN is
    set, callers must send it; without it, `host` must be loopback. `max_body` is in MiB. `queries`
    limits the images sent to the model while the server runs, and a URL requires it.
    """
    with needing_extra("serve", "serve"):
        from certmark.serving.admission import Limits, Line
        from certmark.serving.app import Service, make_app
        from certmark.serving.listening import Server, listen
    token = token_in(TOKEN_VARIABLE) if os.environ.get(TOKEN_VARIABLE, "").strip() else None
    if token is None and not is_loopback(host):
        raise InputError(
            f"--host {host} lets other machines call; set {TOKEN_VARIABLE} to a long random token"
        )
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise InputError(f"--name is letters, digits, dots, dashes and underscores, not {name!r}")
    require_error_rate(alpha)
    require_thresholds(zeta, iota)
    if not 0 < max_body <= _LARGEST_BODY:
        raise InputError(f"--max-body is above 0 and at most {_LARGEST_BODY} MiB, not {max_body}")
    require_at_least("--max-batch", max_batch, 1)
    require_at_least("--max-queue", max_queue, 0)
    classifier = as_classifier(model, device, base=base, queries=queries)
    if queries is None and classifier.address:
        raise InputError(
            f"each image costs up to {draws:,} queries to {classifier.address}; "
            "give --queries N, the most that you will pay for"
        )
    certifier = Certifier(
        classifier,
        noise,
        norm=norm,
        draws=draws,
        alpha=alpha,
        zeta=zeta,
        iota=iota,
        precision=precision,
    )
    limits, stop = Limits(int(max_body * 2**20), max_batch, max_queue), stop or threading.Event()
    app = make_app(Service(name, certifier, limits, Line(limits, stop), token))

    notes = list(certifier.notes)
    if classifier.noise != certifier.description.noise:
        notes.append("the model was not hardened for this noise, so little may be certified")
    if not is_loopback(host):
        notes.append("traffic and the token are not encrypted; put a TLS proxy in front")
    listener, url = listen(host, port)
    result = ServeResult(
        url=url,
        model_url=f"{url}/v2/models/{name}",
        needs_token=token is not None,
        norm=certifier.norm,
        alpha=certifier.alpha,
        draws=draws,
        classifier=certifier.description,
        notes=tuple(notes),
    )
    with listener:
        Server(app, lambda: ready(result) if ready else None, stop).run([listener])
    return result
