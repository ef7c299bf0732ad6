"""`export`: a model as one ONNX file, in float or int8."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from certmark.data.images import Batch, Images
from certmark.data.loading import FOR_TRAINING, DataLike
from certmark.errors import InputError, RunError, one_line
from certmark.files import PathLike, check_output, write_atomically
from certmark.models.accuracy import accuracy
from certmark.models.canaries import canaries
from certmark.models.card import CARD_ENTRY, Card
from certmark.models.classifier import Classifier
from certmark.models.conversion import quietly, to_onnx
from certmark.models.loading import ModelLike, as_classifier
from certmark.models.module import ModuleBackend
from certmark.models.onnx_graph import OnnxBackend
from certmark.models.quantisation import quantise
from certmark.noise import Noise, Sampler, sampler_for

_SAMPLE_IMAGES = 512  # half to calibrate, half to compare
_LEAST_AGREEMENT = 0.8


@dataclass(frozen=True)
class ExportResult:
    out: Path
    sha256: str
    precision: str
    agreement: float | None
    """Of the int8 model with the float one, on noisy images that it was not calibrated on."""
    notes: tuple[str, ...]


def export(
    model: ModelLike,
    out: PathLike,
    *,
    int8: bool = False,
    data: DataLike | None = None,
    split: str | None = None,
    noise: str | Noise | None = None,
) -> ExportResult:
    """Write the model as ONNX. Its noise and preprocessing go in the metadata, for certmark.

    `int8` is calibrated on `data` under `noise`, by default the model's own. The result is a
    different classifier, which `certify` certifies as itself.
    """
    classifier = as_classifier(model, "cpu")
    backend = classifier.backend
    if not isinstance(backend, ModuleBackend | OnnxBackend):
        raise InputError("this model can only be queried; export needs a PyTorch or ONNX model")
    path = check_output(out, suffixes=[".onnx"], inputs=classifier.files)
    card = classifier.card
    noise = classifier.noise_or_own(noise)
    sampler = sampler_for(noise) if noise else None
    images = None
    if data is not None:
        images = classifier.open_data(data, labels=False).load(split, FOR_TRAINING)
    if int8 and (images is None or len(images) < 16):
        raise InputError("--int8 is calibrated on images; give --data with 16 or more")
    shape = images.shape if images else classifier.spec.input_shape
    if shape is None:
        raise InputError("the model does not say its input shape; give --input-shape or --data")
    classifier.query(canaries(shape))
    if isinstance(backend, ModuleBackend):
        backend = to_onnx(classifier, shape)

    graph, agreement, notes = onnx.load_model_from_string(backend.graph), None, []
    if int8 and images:
        graph, agreement = _to_int8(classifier, backend, _noisy_sample(images, sampler))
        notes.append(
            "this is a different classifier: the float model's certificates do not hold for it"
        )
        if sampler is None:
            notes.append("it was calibrated on clean images; to certify it, export it with --noise")
    spec = classifier.settled_spec(shape)
    card = (card or Card(architecture=None, classes=classifier.classes, spec=spec)).model_copy(
        update={"architecture": None, "spec": spec}
    )
    metadata = {entry.key: entry.value for entry in graph.metadata_props}
    onnx.helper.set_model_props(graph, metadata | {CARD_ENTRY: card.model_dump_json()})
    content = graph.SerializeToString()
    write_atomically(path, content)
    precision = "int8" if int8 else backend.precision
    return ExportResult(
        path, hashlib.sha256(content).hexdigest(), precision, agreement, tuple(notes)
    )


def _noisy_sample(images: Images, sampler: Sampler | None) -> Batch:
    rows = np.random.default_rng(0).permutation(len(images))[:_SAMPLE_IMAGES]
    sample = images.batch(rows)
    return sampler.one_each(sample, seed=0) if sampler else sample


def _to_int8(
    classifier: Classifier, backend: OnnxBackend, sample: Batch
) -> tuple[onnx.ModelProto, float]:
    calibration, comparison = np.array_split(sample, 2)
    batches = np.array_split(classifier.spec.prepare(calibration), len(calibration) // 8)
    try:
        with quietly():
            graph = quantise(
                backend.graph, (feed for batch in batches for feed in backend.feeds(batch))
            )
        small = classifier.with_backend(OnnxBackend(graph.SerializeToString()))
    except Exception as error:
        raise RunError(f"the model cannot be quantised: {one_line(error)}") from error
    agreement = accuracy(small.query(comparison).labels, classifier.query(comparison).labels)
    if agreement < _LEAST_AGREEMENT:
        raise RunError(
            f"in int8 the model keeps only {agreement:.0%} of its answers; nothing was written"
        )
    return graph, agreement
