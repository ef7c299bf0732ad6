"""What the server has done, for Prometheus."""

import time
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from certmark.serving.admission import Line
from certmark.serving.certifier import Answer, Certifier

_SECONDS = 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300


class Metrics:
    """Each server has a registry of its own. No label holds a caller's text."""

    def __init__(self, certifier: Certifier, line: Line) -> None:
        self.registry = own = CollectorRegistry()
        self._requests = Counter("certmark_requests", "Replies.", ["route", "status"], registry=own)
        self._seconds = Histogram(
            "certmark_request_seconds", "Time to reply.", ["route"], registry=own, buckets=_SECONDS
        )
        self._images = Counter("certmark_images", "Images, answered or not.", registry=own)
        self._abstentions = Counter("certmark_abstentions", "Images not answered.", registry=own)
        self._draws = Counter("certmark_draws", "Noisy copies classified.", registry=own)
        self._radii = Histogram(
            "certmark_radius", "Certified radii.", registry=own, buckets=certifier.telling_radii
        )
        waiting = Gauge("certmark_queue", "Requests that wait or are worked on.", registry=own)
        waiting.set_function(lambda: line.taken)
        if certifier.meter.budget is not None:
            left = Gauge("certmark_queries_left", "Of the budget.", registry=own)
            left.set_function(lambda: certifier.meter.left)

    def count(self, answers: Iterable[Answer]) -> None:
        for answer in answers:
            self._images.inc()
            self._draws.inc(answer.draws)
            if answer.abstained:
                self._abstentions.inc()
            else:
                self._radii.observe(answer.radius)

    def around(self, app: ASGIApp) -> ASGIApp:
        """Plain ASGI, since Starlette's own middleware hides that a caller has left."""

        async def timed(scope: Scope, receive: Receive, send: Send) -> None:
            began, replied = time.perf_counter(), False

            def record(status: int) -> None:
                route = getattr(scope.get("route"), "path", "other")
                self._requests.labels(route, status).inc()
                self._seconds.labels(route).observe(time.perf_counter() - began)

            async def sending(message: Message) -> None:
                nonlocal replied
                if message["type"] == "http.response.start":
                    replied = True
                    record(message["status"])
                await send(message)

            try:
                await app(scope, receive, sending)
            finally:
                if scope["type"] == "http" and not replied:
                    record(500)

        return timed
