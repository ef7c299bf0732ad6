"""The smoothed classifier: the one that `certify` proves things about, and that `predict` runs."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import torch
from pydantic import Field

from certmark.data.images import Shape
from certmark.errors import InputError, RunError
from certmark.models.canaries import agree, canaries, finite
from certmark.models.classifier import Classifier
from certmark.models.conversion import to_onnx
from certmark.models.denoised import DenoisedBackend
from certmark.models.module import ModuleBackend
from certmark.models.onnx_graph import OnnxBackend
from certmark.models.spec import Record, Spec
from certmark.noise import Noise, Sampler
from certmark.smoothing.engine import Job, sample_all
from certmark.smoothing.paid_votes import PaidVotes
from certmark.smoothing.tuning import fastest
from certmark.smoothing.voters import DeviceVoter, HostVoter, RemoteVoter, Voter
from certmark.stats.stopping import Verdict
from certmark.stats.tabulated import Tabulated

QUERIES_AT_START = 116
QUERIES_PER_VERDICT = 8
"""Canaries that are sent before the first image, and again after each."""

_PRECISIONS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_DYNAMIC_QUANTISATION = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul"}
_PIXELS_WORTH_TUNING = 2**32


class Base(Record):
    """The model behind a denoiser."""

    sha256: str | None
    spec: Spec
    denoiser_sha256: str | None


class Endpoint(Record):
    """A model that certmark can only ask, and so cannot hash."""

    address: str
    assumption: str = (
        "each answer depends on its own input alone, and the model did not change during the run"
    )
    rounding: str | None
    """What is done to noisy pixels, inside the classifier, so that they can be sent."""


class Description(Record):
    """Which classifier a certificate is about."""

    sha256: str | None
    name: str | None
    runtime: str
    precision: str
    spec: Spec
    noise: str
    noise_table: Tabulated | None
    pixels: str
    substitute_for: str | None
    base: Base | None
    # Left out when there is none, so that the tags of older runs still hold.
    endpoint: Endpoint | None = Field(None, exclude_if=lambda value: value is None)

    @property
    def tolerance(self) -> float:
        """How far rounding alone can move the outputs, as a share of the top class's lead."""
        if self.endpoint is not None:  # a server's GPU rounds differently at each batch size
            return 0.01
        return 0.05 if self.precision.endswith("16") else 1e-3


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def noise_for(classifier: Classifier, noise: str | Noise | None) -> Noise:
    found = classifier.noise_or_own(noise)
    if found is None:
        raise InputError(
            "the model was not made by `harden`, so it names no noise; give --noise gaussian:SIGMA"
        )
    return found


class Smoothed:
    def __init__(
        self, base: Classifier, sampler: Sampler, shape: Shape, precision: str | None = None
    ) -> None:
        self.notes: list[str] = []
        self._voter: Voter | None = None
        self._sampler, self._shape, self._canaries = sampler, shape, canaries(shape)
        # The canaries alone settle how outputs are read, so the classifier is the same on any data.
        base.query(self._canaries)
        self.classifier = self._quickest_form(_in_precision(base, precision))
        self._expected = self.classifier.raw(self._canaries)

        backend, card = self.classifier.backend, base.card
        behind, its_card = None, card
        if isinstance(backend, DenoisedBackend):
            inner, its_card = backend.base, backend.base.card
            behind = Base(
                sha256=inner.backend.sha256,
                spec=inner.spec,
                denoiser_sha256=backend.denoiser.sha256,
            )
        endpoint = None
        if (remote := base.remote) is not None:
            rounding = "clipped to 0 to 1 and sent as 8 bits" if remote.is_8_bit else None
            endpoint = Endpoint(address=remote.address, rounding=rounding)
        if endpoint and endpoint.rounding:
            self.notes.append(f"noisy images are {endpoint.rounding}, as part of the classifier")
        elif base.spec.clip:
            reach = "{:g} to {:g}".format(*base.spec.clip)
            self.notes.append(f"noisy images are clipped to {reach}, as part of the classifier")
        self.description = Description(
            sha256=backend.sha256,
            name=base.name,
            runtime=backend.runtime,
            precision=backend.precision,
            spec=base.settled_spec(shape),
            noise=str(sampler.noise),
            noise_table=sampler.noise.table,
            pixels=sampler.pixels,
            substitute_for=its_card.substitute_for if its_card else None,
            base=behind,
            endpoint=endpoint,
        )
        self._check_each_answer_is_its_own()
        if self.description.substitute_for:
            self.notes.append(
                "these answers are the smoothed substitute's, and say nothing about the black box"
            )
        if behind and card and card.denoiser_for not in ("unknown", behind.sha256):
            self.notes.append(
                "the denoiser was trained for another model, so less may be certified"
            )

    @property
    def canary_scores(self) -> tuple[tuple[float, ...], ...]:
        """A few of the outputs for each canary, by which a later run can tell another model."""
        table = finite(self._expected)
        return tuple(map(tuple, table[:, :16].tolist()))

    def sample(
        self,
        jobs: Iterable[Job],
        secret: bytes,
        most_draws: int,
        paid: PaidVotes | None = None,
        most_open: int | None = None,
    ) -> Iterator[tuple[int, Verdict]]:
        if self.classifier.remote is not None:
            self._voter = RemoteVoter(self.classifier, self._sampler, self._shape, 0, paid)
        self._voter = self._voter or self._local_voter(most_draws)
        for index, verdict in sample_all(jobs, self._voter, secret, most_open):
            if not isinstance(self.classifier.backend, OnnxBackend):  # a graph cannot change
                self._check(
                    slice(None, None, 3), "the model's answers changed during the run", paid
                )
            yield index, verdict

    def _quickest_form(self, base: Classifier) -> Classifier:
        backend = base.backend
        if not isinstance(backend, ModuleBackend) or backend.device.type != "cpu":
            return base
        if backend.dtype != torch.float32 or base.meter.budget is not None:
            return base
        try:
            return base.with_backend(to_onnx(base, self._shape))
        except RunError as error:
            self.notes.append(f"PyTorch ran the model, which is slower, because {error}")
            return base

    def _local_voter(self, most_draws: int) -> Voter:
        classifier, backend = self.classifier, self.classifier.backend
        gives_scores = classifier.reading is not None and classifier.reading.outputs != "labels"
        free = classifier.meter.budget is None
        on_cuda = isinstance(backend, ModuleBackend) and backend.device.type == "cuda"
        if on_cuda and gives_scores and free:
            return DeviceVoter(classifier, self._sampler, self._shape)
        dimension = int(np.prod(self._shape))
        voter = HostVoter(classifier, self._sampler, self._shape, classifier.batch_size(dimension))
        # Anything but a graph might be charged for by the query.
        long_run = most_draws * dimension >= _PIXELS_WORTH_TUNING
        if isinstance(backend, OnnxBackend) and free and long_run:
            return fastest(voter)
        return voter

    def _check_each_answer_is_its_own(self) -> None:
        backend = self.classifier.backend
        backend = backend.base.backend if isinstance(backend, DenoisedBackend) else backend
        if isinstance(backend, OnnxBackend) and backend.operators & _DYNAMIC_QUANTISATION:
            raise InputError(
                "dynamic quantisation makes each answer depend on the rest of its batch, which "
                "voids a certificate; quantise statically, with `certmark export --int8`"
            )
        self._check(slice(None), "the model answers the same images differently each time")
        for part in slice(None, None, -1), slice(8), slice(-8, None), slice(2), slice(-2, None):
            self._check(part, "the model's answer for an image depends on the rest of its batch")

    def _check(self, part: slice, complaint: str, paid: PaidVotes | None = None) -> None:
        answers = self.classifier.raw(self._canaries[part].copy())
        if not agree(self._expected[part], answers, self.description.tolerance):
            if paid is not None:  # some are another model's
                paid.discard()
            raise RunError(f"{complaint}, so nothing can be proved about it")


def _in_precision(classifier: Classifier, precision: str | None) -> Classifier:
    backend = classifier.backend
    if precision is None or precision == backend.precision:
        return classifier
    if precision not in _PRECISIONS:
        raise InputError(f"--precision is one of {', '.join(_PRECISIONS)}, not {precision!r}")
    if not isinstance(backend, ModuleBackend):
        raise InputError("--precision can only be changed for a PyTorch model")
    module = copy.deepcopy(backend.module).to(_PRECISIONS[precision])
    return classifier.with_backend(replace(backend, module=module))
