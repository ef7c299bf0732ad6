"""The form in which the base classifier runs: its graph, its precision and its runtime."""

import math
from dataclasses import dataclass, replace

import numpy as np

from certmark.data.images import Batch, Images, Shape
from certmark.errors import InputError, RunError
from certmark.lazy import torch
from certmark.models.accuracy import accuracy
from certmark.models.canaries import Expectation, fixed_canaries
from certmark.models.classifier import Classifier
from certmark.models.client import Client
from certmark.models.conversion import own_graphs, to_onnx
from certmark.models.meter import Meter
from certmark.models.quantisation import LEAST_AGREEMENT, int8_model, quantised
from certmark.models.runtimes.onnx_runtime import OnnxRuntime
from certmark.noise import GridSampler, Noise, Sampler
from certmark.process_group import ALONE, ProcessGroup
from certmark.smoothing.description import Description
from certmark.smoothing.tuning import RUNTIMES, Choice, settled_choice, usual_choice


def in_precision(model: Classifier, precision: str | None, noise: Noise) -> Classifier:
    """As far as it can be without a new graph, which `Form.of` makes."""
    on_cpu = not model.runtime.on_gpu
    wants_int8 = precision == "int8" or (precision is None and on_cpu)
    if wants_int8 and str(noise) == model.noise and (graph := _kept_int8(model)):
        return int8_model(model, graph)
    if precision in (None, model.runtime.precision):
        return model
    if _can_be_graph(model) and (precision == "int8" or (precision == "bfloat16" and on_cpu)):
        return model if on_cpu else model.on(torch.device("cpu"))
    return replace(model, runtime=model.runtime.in_precision(str(precision)))


def _kept_int8(model: Classifier) -> bytes | None:
    """A module's hash misses the helpers and globals of its code, so the module is also asked."""
    graphs, module, shape = own_graphs(model), model.runtime.module, model.spec.input_shape
    if graphs.int8 is None or module is None or shape is None:
        return graphs.int8
    from certmark.models.fingerprints import foreign_code

    if not foreign_code(module):
        return graphs.int8
    images, client = fixed_canaries(shape), Client(model)
    answers, runtime = client.fresh(images), OnnxRuntime(graphs.float32 or graphs.int8)
    kept = Client(replace(client.model, runtime=runtime)).fresh(images)
    return graphs.int8 if Expectation(answers, runtime.tolerance).met_by(kept) else None


def _can_be_graph(model: Classifier) -> bool:
    runtime = model.runtime
    return runtime.precision == "float32" and (runtime.module, runtime.graph) != (None, None)


@dataclass(frozen=True)
class Form:
    """What a job has to say about it."""

    precision: str | None = None
    earlier: Description | None = None
    """The classifier of the run that is resumed."""
    graph: bytes | None = None
    """The graph that that run made."""
    group: ProcessGroup = ALONE
    certifies: bool = False
    """If not, the job is short and leaves nothing that others must match, so it times nothing."""
    given: Classifier | None = None
    """The model as the user gave it, before any change of precision."""

    def of(self, client: Client, sampler: Sampler, shape: Shape, notes: list[str]) -> Client:
        """A client of the model as it will vote. A local model is asked here outside any budget."""
        model, precision = client.model, self.precision or client.runtime.precision
        module, kept = model.runtime.module, model.card and model.card.graphs
        if kept and kept.int8 and module is not None and not _kept_int8(model):
            notes.append("the file's int8 graph is of other code or weights, so it did not run")
        exports = _can_be_graph(model) and not model.runtime.on_gpu
        stays = client.pays or (self.earlier and self.earlier.runtime.startswith("PyTorch"))
        if model.runtime.graph or (exports and (precision == "int8" or not stays)):
            trial = Client(model)
            trial.decoder.expected = client.decoder.expected
            trial.fresh(fixed_canaries(shape))  # which alone settle how outputs are read
            try:
                graph = self._graph(trial.model, sampler, shape)
                return BaseClient.after(client, self._run(graph, sampler, shape, precision))
            except RunError as error:
                if module is None or precision == "int8":
                    raise
                notes.append(f"PyTorch ran the model, which is slower, because {error}")
        if precision == model.runtime.precision:
            return client
        runtime = model.runtime.in_precision(precision)
        return BaseClient.after(client, replace(model, runtime=runtime))

    def _graph(self, model: Classifier, sampler: Sampler, shape: Shape) -> Classifier:
        wants_int8 = self.precision == "int8" != model.runtime.precision
        was_int8 = self.earlier is not None and self.earlier.precision == "int8"
        if model.runtime.graph is None and not (wants_int8 and was_int8 and self.graph):
            model = to_onnx(model, shape, None if was_int8 else self.graph, strict=True)
        if not wants_int8:
            return model
        # None of the job's images, so that every job gets the same classifier.
        sample, others = np.split(calibration_sample(None, shape, sampler, parts=2), 2)
        if was_int8 and self.graph:
            small = replace(model, runtime=OnnxRuntime(self.graph))
        else:
            small = int8_model(model, self.group.from_leader(lambda: quantised(model, sample)))
        if small.runtime.precision != "int8":
            raise InputError("the model has no layer that int8 would change; leave out --precision")
        kept = accuracy(*(Client(each).query(others).labels for each in (small, model)))
        if kept < LEAST_AGREEMENT:
            raise InputError(
                f"in int8 the model keeps only {kept:.0%} of its answers; leave out --precision"
            )
        return small

    def _run(self, model: Classifier, sampler: Sampler, shape: Shape, precision: str) -> Classifier:
        earlier, named = self.earlier, None
        if earlier and earlier.sha256 == model.runtime.sha256:
            runtime = next((each for each in RUNTIMES if earlier.runtime.startswith(each)), None)
            if runtime and (earlier.precision == "bfloat16") == (precision == "bfloat16"):
                batch = earlier.batch or model.runtime.batch_size(math.prod(shape))
                named = Choice(runtime=runtime, batch=batch)

        def choose() -> Choice:
            if not isinstance(sampler, GridSampler):  # with no α, not even rounding is left to luck
                return named or usual_choice(model, shape, precision)
            return settled_choice(model, shape, precision, named, times=self.certifies)

        return self.group.from_leader(choose).applied(model, precision)


class BaseClient(Client):
    """That of a base classifier, which is yet to be given its form."""

    def __init__(self, model: Classifier, queries: int | Meter | None, form: Form) -> None:
        super().__init__(model, queries)
        self.form, self.given = form, form.given or model

    @staticmethod
    def after(first: Client, model: Classifier) -> Client:
        """For another form of the same model, with the same budget and ledger."""
        client = BaseClient(model, first.meter, Form())
        client.ledger, client._keeps_scores = first.ledger, first._keeps_scores
        client.decoder.expected = first.decoder.expected
        return client


def calibration_sample(
    images: Images | None, shape: Shape, sampler: Sampler, parts: int = 1
) -> Batch:
    """Noisy `images`, or procedural ones. This noise is always the same, and so has nothing to do
    with that of any vote."""
    count = parts * (128 if math.prod(shape) <= 3 * 64 * 64 else 32)
    images = images or procedural(count, shape, seed=0)
    rows = np.resize(np.random.RandomState(0).permutation(len(images)), count)
    return sampler.one_each(images.batch(rows), seed=0)


def procedural(count: int, shape: Shape, seed: int) -> Images:
    from certmark.data.procedural import pictures_in_blocks

    pictures = pictures_in_blocks(count, shape, torch.Generator().manual_seed(seed), 32)
    return Images.of(pictures.mul(255).round().div(255).numpy())  # as splitting noise needs
