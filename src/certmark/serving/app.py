"""The routes."""

from collections.abc import AsyncGenerator
from dataclasses import asdict, dataclass
from importlib.metadata import version

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser

from certmark.data.images import Images
from certmark.errors import CertmarkError, InputError
from certmark.models.endpoints.wire import Malformed, Message
from certmark.progress import log
from certmark.serving import inference, openapi
from certmark.serving.admission import Line, check_caller, read_body, try_later
from certmark.serving.certifier import Answer, Certifier
from certmark.serving.metrics import Metrics
from certmark.settings.smoothing import ServeSettings
from certmark.smoothing.description import Description
from certmark.smoothing.smoothed import now


@dataclass(frozen=True)
class Certified(Answer):
    """With probability 1 − alpha, the smoothed classifier's answer holds within the radius."""

    norm: str
    classifier: Description
    time: str
    notes: tuple[str, ...]


@dataclass
class Service:
    """Its methods are the routes, and their docstrings go in the OpenAPI document."""

    settings: ServeSettings
    certifier: Certifier
    line: Line
    token: str | None

    def __post_init__(self) -> None:
        self.counts = Metrics(self.certifier, self.line)

    async def metrics(self) -> Response:
        """Requests, abstentions, radii and the queue, in Prometheus's text format."""
        return Response(generate_latest(self.counts.registry), media_type=CONTENT_TYPE_LATEST)

    async def live(self) -> dict[str, bool]:
        return {"live": True}

    async def ready(self) -> dict[str, str | bool]:
        self.line.check_open()
        self._check_budget(1)
        return {"name": self.settings.name, "ready": True}

    async def server_metadata(self) -> dict[str, object]:
        return {
            "name": "certmark",
            "version": version("certmark"),
            "extensions": ["binary_tensor_data"],
        }

    async def model_metadata(self) -> dict[str, object]:
        """The tensors, and the classifier that the certificates are about."""
        about = {"classifier": self.certifier.description, "norm": self.certifier.norm}
        return inference.metadata(self.settings.name, self.certifier) | about

    async def infer(self, request: Request) -> Response:
        """Certify a batch: floats from 0 to 1, UINT8 pixels, or picture files as BYTES.

        Where `abstained` is true, `prediction` is −1 and `radius` is 0.
        """
        with self.line.place():
            message = await self._body(request)
            reply = await self.line.run(request, lambda: self._infer(message))
        return Response(reply.body, headers=reply.headers)

    async def classify(self, request: Request) -> Certified:
        """Certify one picture file, sent as the body or in a form."""
        about = self.certifier
        with self.line.place():
            images = about.from_files([await _file_in(request, (await self._body(request)).body)])
            (answer,) = await self.line.run(request, lambda: self._answers(images))
        return Certified(
            **asdict(answer),
            norm=about.norm,
            classifier=about.description,
            time=now(),
            notes=tuple(about.notes),
        )

    async def check_caller(self, request: Request) -> None:
        check_caller(request, self.token)

    async def _body(self, request: Request) -> Message:
        return await read_body(request, int(self.settings.max_body * 2**20))

    def _infer(self, message: Message) -> Message:
        asked, tensor = inference.read_request(message)
        if tensor.dtype == object:
            images = self.certifier.from_files([*tensor.flat])
        else:
            images = self.certifier.from_tensor(tensor)
        if len(images) > (most := self.settings.max_batch):
            raise HTTPException(413, f"{len(images)} images are over the limit of {most} a request")
        return inference.reply(asked, self._answers(images), self.settings.name, self.certifier)

    def _answers(self, images: Images) -> list[Answer]:
        self._check_budget(len(images))
        work = self.certifier.prepare(images)
        try:
            answers = work()
        except CertmarkError as error:  # the model's fault, and its owner's business
            log.error("A request failed: %s", error)
            raise try_later(503, "the model failed; the server's log says why") from None
        self.counts.count(answers)
        return answers

    def _check_budget(self, images: int) -> None:
        if not self.certifier.can_afford(images):
            raise HTTPException(503, "the server's budget of queries is spent")


def make_app(service: Service) -> FastAPI:
    app = FastAPI(title="certmark", version=version("certmark"), redoc_url=None)
    for kind in HTTPException, InputError, Malformed, MultiPartException:
        app.add_exception_handler(kind, _refuse)
    checks = [Depends(service.check_caller)]
    if service.token is not None:
        checks.append(Depends(HTTPBearer(auto_error=False)))  # for the document's Authorize button
    guarded = APIRouter(dependencies=checks, responses=openapi.REFUSALS)
    app.get("/v2/health/live")(service.live)
    app.get("/v2/health/ready")(service.ready)
    guarded.get("/metrics")(service.metrics)
    guarded.get("/v2")(service.server_metadata)
    model = f"/v2/models/{service.settings.name}"
    for path in model, f"{model}/versions/{inference.VERSION}":
        app.get(f"{path}/ready")(service.ready)
        guarded.get(path)(service.model_metadata)
        guarded.post(f"{path}/infer", openapi_extra=openapi.INFER)(service.infer)
    guarded.post("/classify", openapi_extra=openapi.UPLOAD)(service.classify)
    app.include_router(guarded)
    app.add_middleware(service.counts.around)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        reason = "no such model or route; see /docs" if error.status_code == 404 else error.detail
        return JSONResponse({"error": reason}, error.status_code, error.headers)
    context = "the request cannot be read: " * (not isinstance(error, InputError))
    return JSONResponse({"error": f"{context}{error}"[:1000]}, 400)


async def _file_in(request: Request, body: bytes) -> bytes:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return body

    async def stream() -> AsyncGenerator[bytes]:
        yield body

    form = await MultiPartParser(request.headers, stream(), max_files=1, max_fields=16).parse()
    try:
        for _, part in form.multi_items():
            if isinstance(part, UploadFile):
                return await part.read()
    finally:
        await form.close()
    raise InputError("the form holds no file")
