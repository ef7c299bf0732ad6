"""The one query interface: images in, classes and logits out."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from certmark.data.images import Batch, Images, Indices, Shape, shape_text
from certmark.data.loading import DataLike, DataSource, open_data
from certmark.data.request import Request
from certmark.errors import CertmarkError, InputError, RunError, one_line, require_at_least
from certmark.models.answers import Answers, Reading, as_table, looks_multi_label, with_abstentions
from certmark.models.backend import Backend, Remote
from certmark.models.card import Card
from certmark.models.meter import Meter
from certmark.models.module import ModuleBackend
from certmark.models.spec import Spec
from certmark.models.top_k import are_rows, as_scores, with_new_names
from certmark.noise import Noise, parse_noise
from certmark.progress import progress
from certmark.randomness import digest

_CACHE_PIXELS = 2**17
_CUDA_PIXELS = 2**22

Keep = Callable[[slice, Answers], None]


@runtime_checkable
class _InFront(Protocol):
    """A backend that works on images, and then hands them to another model."""

    base: "Classifier"

    def inputs_for_base(self, batch: Batch) -> Batch: ...


@dataclass(eq=False)
class Classifier:
    """A model with its preprocessing. `certmark.load_model` makes one."""

    backend: Backend
    spec: Spec = field(default_factory=Spec)
    card: Card | None = None
    files: tuple[Path, ...] = ()
    name: str | None = None
    """The user's word for which model this is, where certmark cannot see inside it."""
    arguments: tuple[str, ...] = ("MODEL",)
    """What opens the same model on the command line."""
    resize: bool = False
    reading: Reading | None = None
    accept_multi_label: bool = False
    """For a suspect, whose answers must be read whatever they are. It may then abstain too."""
    answers_by_name: bool = False
    """If so, the order of the class names decides what its answers mean."""
    meter: Meter = field(default_factory=Meter)
    learn_names: bool = False
    """Whether a model that names its top classes may go without a list of them. Its answers then
    gain a column for each new name, in the order of `names_seen`."""
    names_seen: tuple[str, ...] = ()

    def with_backend(self, backend: Backend) -> "Classifier":
        return replace(self, backend=backend)

    def on(self, device: torch.device) -> "Classifier":
        return self.with_backend(self.module_backend.on(device))

    @property
    def queries(self) -> int:
        return self.meter.sent

    @property
    def remote(self) -> Remote | None:
        """The endpoint that answers, even from behind a denoiser."""
        base = getattr(self.backend, "base", None)
        if isinstance(base, Classifier):
            return base.remote
        return self.backend if isinstance(self.backend, Remote) else None

    @property
    def address(self) -> str | None:
        """The model's URL, as it is safe to print."""
        return remote.address if (remote := self.remote) else None

    @property
    def module_backend(self) -> ModuleBackend:
        if not isinstance(self.backend, ModuleBackend):
            raise InputError("this model is not a PyTorch module")
        return self.backend

    @property
    def module(self) -> nn.Module:
        """The PyTorch module, without the preprocessing in `spec`."""
        return self.module_backend.module

    @property
    def classes(self) -> int | None:
        """Known by the first answers at the latest, unless the model gives only labels."""
        from_names = len(self.spec.class_names) if self.spec.class_names else None
        from_card = self.card.classes if self.card else None
        return (self.reading and self.reading.classes) or from_card or from_names

    @property
    def noise(self) -> str | None:
        """The noise that the model was trained under, if its file says."""
        return self.card.noise if self.card else None

    def noise_or_own(self, noise: str | Noise | None) -> Noise | None:
        if noise is not None and str(noise) != self.noise:
            return parse_noise(noise)
        return self.card.trained_noise() if self.card else None

    @property
    def identity(self) -> str | None:
        """Tells this model from others, so that saved work is never mixed up. None: it cannot."""
        if self.backend.sha256 is None and self.name is None:
            return None
        settings = self.spec.model_dump_json(exclude={"class_names"})
        parts = self.backend.sha256 or "", self.name or "", settings
        return digest(*parts, *[self.remote.variant] if self.remote else []).hex()

    def settled_spec(self, shape: Shape) -> Spec:
        """The spec with nothing left to work out. Needs a query first."""
        assert self.reading is not None
        splits = self.reading.width == 1 and self.reading.outputs != "labels"
        return self.spec.updated(
            {
                "input_shape": shape,
                "layout": self.spec.layout or "nchw",
                "pixel_scale": self.spec.pixel_scale or 1,
                "outputs": self.reading.outputs,
                "threshold": self.reading.threshold if splits else None,
            }
        )

    def open_data(self, data: DataLike, *, labels: bool = True) -> DataSource:
        spec = self.spec
        request = Request(spec.input_shape, self.resize, spec.class_names, labels, spec.framing)
        return open_data(data, request)

    def batch_size(self, dimension: int) -> int:
        on_cuda = isinstance(self.backend, ModuleBackend) and self.backend.device.type == "cuda"
        return max(4, min(4096, (_CUDA_PIXELS if on_cuda else _CACHE_PIXELS) // dimension))

    def raw(self, images: Batch) -> NDArray[Any]:
        """One call of the model. Threads may share it."""
        return self._table(self._outputs(images), len(images))

    def query(self, images: Batch, keep: Keep | None = None) -> Answers:
        """`keep` is given each answer as soon as it can be read, even if the query then fails."""
        if self.remote is not None:
            return self._query_remote(images, keep or (lambda rows, answers: None))
        size = self.batch_size(images[0].size)
        batches = [images[start : start + size] for start in range(0, len(images), size)]
        if self.backend.workers == 1:
            outputs = [self._checked_outputs(batch) for batch in batches]
        else:
            with ThreadPoolExecutor(self.backend.workers) as pool:
                outputs = list(pool.map(self._checked_outputs, batches))
        answers = self._read(_joined(outputs))
        if keep is not None:
            keep(slice(0, len(images)), answers)
        return answers

    def stream(self, images: Images) -> Iterator[Answers]:
        with progress("Querying", len(images)) as advance:
            for block in images.blocks():
                yield self.query(block)
                advance(len(block))

    def labels(self, images: Images) -> Indices:
        return np.concatenate([answers.labels for answers in self.stream(images)])

    def in_name_order(self, answers: Answers) -> Answers:
        """With a column for each of `names_seen`, sorted: the order of arrival is chance."""
        if not self.names_seen:
            return answers
        order = np.argsort(np.array(self.names_seen, object))
        width = max(2, len(order))
        columns = np.append(order, np.arange(len(order), width))
        logits = None if answers.logits is None else answers.widened(width)[:, columns]
        return Answers(np.argsort(order)[answers.labels], logits, answers.absent)

    def _query_remote(self, images: Batch, keep: Keep) -> Answers:
        parts: dict[int, Answers] = {}
        unread: list[tuple[slice, NDArray[Any]]] = []

        def take(rows: slice, answers: Answers) -> None:
            parts[rows.start] = answers
            keep(rows, answers)

        def arrived(rows: slice, outputs: NDArray[Any]) -> None:
            if self.reading is not None:
                take(rows, self._read(outputs))
            else:  # one reply is too little to settle how outputs are read
                self._table(outputs, len(outputs))
                unread.append((rows, outputs))

        try:
            self._ask_remote(images, arrived)
        finally:
            if unread:
                answers, start = self._read(_joined([outputs for _, outputs in unread])), 0
                for rows, outputs in unread:
                    take(rows, answers[start : (start := start + len(outputs))])
        return Answers.join(parts[start] for start in sorted(parts))

    def _ask_remote(self, images: Batch, keep: Callable[[slice, NDArray[Any]], None]) -> None:
        remote, backend, spec = self.remote, self.backend, self.spec
        assert remote is not None
        inputs = spec.prepare(images)
        if isinstance(backend, _InFront):
            inputs, spec = backend.inputs_for_base(inputs), backend.base.spec
        remote.check(spec)
        remote.ask(inputs, self.meter, keep)

    def _outputs(self, images: Batch) -> NDArray[Any]:
        if self.remote is not None:
            parts: dict[int, NDArray[Any]] = {}
            self._ask_remote(images, lambda rows, outputs: parts.update({rows.start: outputs}))
            return _joined([parts[start] for start in sorted(parts)])
        self.meter.charge(len(images))
        try:
            return self.backend.run(self.spec.prepare(images))
        except (CertmarkError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            if self.reading is not None:
                raise RunError(f"the model failed: {one_line(error)}") from error
            raise InputError(
                f"the model failed on its first images, of shape {shape_text(images.shape[1:])}: "
                + one_line(error)
            ) from error

    def _checked_outputs(self, images: Batch) -> NDArray[Any]:
        """A row for each image: of numbers, or a dict from class to score."""
        outputs = self._outputs(images)
        table = self._table(outputs, len(images))
        return outputs if are_rows(outputs) else table

    def _table(self, outputs: NDArray[Any], images: int) -> NDArray[Any]:
        kind = self.reading.outputs if self.reading else self.spec.outputs
        if are_rows(outputs):
            names = self.spec.class_names
            if learnt := names is None and self.learn_names:
                names = self.names_seen = with_new_names(self.names_seen, outputs)
            self.answers_by_name |= learnt or any(isinstance(each, str) for each in outputs[0])
            outputs = as_scores(outputs, names, kind, learnt=learnt)
        table = as_table(outputs, images)
        return with_abstentions(table, kind) if self.accept_multi_label else table

    def _read(self, outputs: NDArray[Any]) -> Answers:
        table = self._table(outputs, len(outputs))
        if self.reading is None:
            self.reading = self._first_reading(table)
        elif self.names_seen and are_rows(outputs):
            self.reading = replace(self.reading, width=table.shape[1])
        return self.reading.answers(table)

    def _first_reading(self, table: NDArray[Any]) -> Reading:
        if (
            self.spec.outputs != "logits"
            and not self.accept_multi_label
            and looks_multi_label(table)
        ):
            raise InputError(
                "the model's scores lie from 0 to 1 but add up to more than 1: multi-label models "
                "are not supported (if the scores are logits, give --outputs logits)"
            )
        reading = Reading.of(table, self.spec)
        names = self.spec.class_names
        if names and reading.classes not in (None, len(names)):
            raise InputError(f"{len(names)} class names for a model with {reading.classes} classes")
        return reading


def share_budget(models: Sequence[Classifier], queries: int | None) -> Meter:
    """Put those of a job's models that are URLs, or else the first, under one budget."""
    require_at_least("--queries", queries, 1)
    meter = Meter(queries)
    for model in [each for each in models if each.remote] or models[:1]:
        model.meter = meter
    return meter


def _joined(outputs: Sequence[NDArray[Any]]) -> NDArray[Any]:
    if len({each.shape[1:] for each in outputs}) > 1:
        raise RunError("the model gives different numbers of outputs for different batches")
    return np.concatenate(outputs)
