"""`export`: a model as one ONNX file, in float or int8."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from certmark.data.images import Batch, Images, Shape
from certmark.data.loading import FOR_TRAINING
from certmark.errors import InputError, RunError
from certmark.files import check_output, write_atomically
from certmark.models.accuracy import accuracy
from certmark.models.canaries import fixed_canaries
from certmark.models.card import CARD_ENTRY, ONNX_CARD_ENTRY, Card
from certmark.models.classifier import Classifier
from certmark.models.client import Client, settled
from certmark.models.conversion import to_onnx
from certmark.models.loading import as_classifier
from certmark.models.quantisation import LEAST_AGREEMENT, quantised
from certmark.models.runtimes.onnx_runtime import OnnxRuntime
from certmark.models.spec import Spec
from certmark.noise import Sampler, sampler_for
from certmark.settings import job
from certmark.settings.models import ExportSettings

_SAMPLE_IMAGES = 512  # half to calibrate, half to compare


@dataclass(frozen=True)
class ExportResult:
    out: Path
    sha256: str
    precision: str
    agreement: float | None
    """How often the int8 model answers as the float one does, on noisy images that it was not
    calibrated on."""
    notes: tuple[str, ...]


@job(ExportSettings)
def export(settings: ExportSettings) -> ExportResult:
    """Write a model as one ONNX file, with its noise and preprocessing in the metadata.

    An `int8` export is a different classifier, so the float model's certificates do not hold for
    it.
    """
    model, int8, images = as_classifier(settings.model, "cpu"), settings.int8, None
    if model.runtime.module is None and model.runtime.graph is None:
        raise InputError("this model can only be queried; export needs a PyTorch or ONNX model")
    path, noise = check_output(settings.out, inputs=model.files), model.noise_or_own(settings.noise)
    sampler = sampler_for(noise) if noise else None
    if settings.data is not None:
        images = model.open_data(settings.data, labels=False).load(settings.split, FOR_TRAINING)
    if int8 and (images is None or len(images) < 16):
        raise InputError("--int8 is calibrated on images; give --data with 16 or more")
    if (shape := images.shape if images else model.spec.input_shape) is None:
        raise InputError("the model does not say its input shape; give --input-shape or --data")
    model, agreement, notes = settled(model, fixed_canaries(shape)), None, []
    if model.runtime.graph is None:
        module, model = model, to_onnx(model, shape)
        try:
            to_onnx(module, shape, model.runtime.graph, strict=True)
        except RunError:
            notes.append(
                "on noisy images, rounding alone changes this model's scores, so the module's "
                "certificates do not hold for the file; certify the file itself"
            )
    if int8 and images:
        model, agreement = _to_int8(model, _noisy_sample(images, sampler))
        notes.append(
            "this is a different classifier: the float model's certificates do not hold for it"
        )
        if sampler is None:
            notes.append("it was calibrated on clean images; to certify it, export it with --noise")
    write_atomically(path, content := as_onnx_file(model, shape))
    sha256 = hashlib.sha256(content).hexdigest()
    return ExportResult(path, sha256, model.runtime.precision, agreement, tuple(notes))


def as_onnx_file(model: Classifier, shape: Shape) -> bytes:
    """For a model that is settled, and has a graph."""
    graph = onnx.load_model_from_string(model.runtime.graph or b"")
    metadata = {each.key: each.value for each in graph.metadata_props if each.key != CARD_ENTRY}
    if card := _card(model, shape):
        metadata[ONNX_CARD_ENTRY] = card.model_dump_json()
    onnx.helper.set_model_props(graph, metadata)
    return bytes(graph.SerializeToString())


def _card(model: Classifier, shape: Shape) -> Card | None:
    """None if the graph says all that there is to know."""
    spec, old = model.settled_spec(shape).model_copy(update={"output_name": None}), model.card
    if old and (old.noise or old.substitute_for):
        return old.model_copy(update={"version": 2, "architecture": None, "spec": spec})
    bare = replace(model, spec=model.runtime.completed(Spec()))
    if bare.spec.input_shape and bare.settled_spec(shape) == spec and spec.threshold is None:
        return None
    return Card(architecture=None, classes=model.classes, spec=spec)


def _noisy_sample(images: Images, sampler: Sampler | None) -> Batch:
    rows = np.random.default_rng(0).permutation(len(images))[:_SAMPLE_IMAGES]
    sample = images.batch(rows)
    return sampler.one_each(sample, seed=0) if sampler else sample


def _to_int8(model: Classifier, sample: Batch) -> tuple[Classifier, float]:
    calibration, comparison = np.array_split(sample, 2)
    small = replace(model, runtime=OnnxRuntime(quantised(model, calibration, portable=True)))
    agreement = accuracy(*(Client(each).query(comparison).labels for each in (small, model)))
    if agreement < LEAST_AGREEMENT:
        raise RunError(
            f"in int8 the model keeps only {agreement:.0%} of its answers, and must keep "
            f"{LEAST_AGREEMENT:.0%}, so nothing was written. Rounding to 8 bits is too coarse for "
            "some networks, such as MobileNetV3; leave out --int8 to export it in float32"
        )
    return small, agreement
