"""Rehearsals of `train`, `distil` and `harden`."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from certmark.data.holdout import Division, divide
from certmark.data.images import Images
from certmark.data.loading import FOR_TRAINING, open_data
from certmark.data.procedural import pictures_in_blocks
from certmark.data.request import Request
from certmark.devices import choose_device
from certmark.distillation import denoising, published, steering, zeroth_order
from certmark.distillation.job import Distillation, usual_queries
from certmark.distillation.query_synthesis import QuerySynthesis
from certmark.distillation.querying import steering_for, synthesis_for
from certmark.distillation.student import learn, new_student
from certmark.distillation.transfer_set import QueryImages, TransferSet
from certmark.errors import InputError
from certmark.estimates.rehearsal import Rehearsal
from certmark.estimates.smoothing import exporting
from certmark.estimates.stand_ins import USUAL_CLASSES, StandIn, repeated
from certmark.estimates.steps import TimedTrainer
from certmark.models.architectures import check_architecture
from certmark.models.classifier import Classifier
from certmark.models.client import Client, settled
from certmark.models.loading import as_classifier
from certmark.models.spec import Spec
from certmark.noise import sampler_for
from certmark.settings.training import DistilSettings, HardenSettings, TrainSettings
from certmark.smoothing.fast_copy import graphs_for
from certmark.smoothing.harden import noise_of
from certmark.training.hyperparameters import Hyperparameters
from certmark.training.supervised import new_classifier, teach, with_card
from certmark.training.train import labelled

_SECRET = b"rehearsal"
_MADE = 64  # procedural images, which stand for all those that a job would make
_ROUND_PIXELS = 2**20
_STEERED = 16


def train(settings: TrainSettings, rehearsal: Rehearsal) -> None:
    arch, device = settings.arch, choose_device(settings.device)
    if isinstance(arch, str):
        check_architecture(arch)
        shape = Spec().updated({"input_shape": settings.input_shape}).input_shape
        source = open_data(settings.data, Request(shape, resize=True))
        division = labelled(divide(rehearsal.splits(source), settings.split), "train")
        classes = int(division.train.required_labels("train").max()) + 1
        model = new_classifier(arch, division.train, classes, _SECRET, device)
    else:
        model = as_classifier(arch, settings.device)
        source = rehearsal.splits(model.open_data(settings.data))
        division = labelled(divide(source, settings.split), "train")
    chosen = Hyperparameters.of(settings, settings.noise, settings.consistency, from_scratch=True)
    _supervised(model, division, chosen, rehearsal)


def harden(settings: HardenSettings, rehearsal: Rehearsal, *, asks: bool = True) -> Classifier:
    """Returns the hardly trained network. Unless it `asks`, the answers are in a ledger."""
    noise, _ = noise_of(settings)
    chosen = Hyperparameters.of(settings, noise, settings.consistency, from_scratch=True)
    if settings.method == "published" and settings.via != "denoiser":
        chosen = replace(chosen, zeta=0)  # any takes as long
    if settings.via != "weights":
        model = _from_answers(settings, chosen, rehearsal, settings.via == "denoiser", asks)
        return model if settings.via == "denoiser" else _with_graphs(model, chosen)
    if settings.data is None:
        raise InputError("--via weights trains on labelled images; give --data")
    model = as_classifier(settings.model, settings.device)
    source = rehearsal.splits(model.open_data(settings.data))
    division = labelled(divide(source, settings.split), "--via weights")
    rehearsal.passes(model, division.train.shape, min(len(division.train), 1500))  # its checks
    return _with_graphs(_supervised(model, division, chosen, rehearsal), chosen)


def _with_graphs(model: Classifier, chosen: Hyperparameters) -> Classifier:
    """Exporting and quantising take as long however little the network has learnt."""
    assert chosen.noise is not None and model.card is not None
    with exporting():
        graphs, _ = graphs_for(model, None, None, sampler_for(chosen.noise))
    return replace(model, card=model.card.keeping(graphs))


def distil(settings: DistilSettings, rehearsal: Rehearsal) -> Classifier:
    chosen = Hyperparameters.of(settings, from_scratch=True)
    return _from_answers(settings, chosen, rehearsal, denoiser=False, asks=True)


def _supervised(
    model: Classifier, division: Division, chosen: Hyperparameters, rehearsal: Rehearsal
) -> Classifier:
    images, trainer = division.train, TimedTrainer(model.runtime.device, rehearsal=rehearsal)
    rehearsal.hash(images, division.held_out)
    trained = teach(model, images, chosen, trainer)
    rehearsal.passes(trained, images.shape, len(division.held_out))
    return with_card(trained, images, chosen.noise, ())


def _from_answers(
    settings: DistilSettings,
    chosen: Hyperparameters,
    rehearsal: Rehearsal,
    denoiser: bool,
    asks: bool,
) -> Classifier:
    model = as_classifier(settings.model, settings.device)
    quick: dict[str, Any] = {"model": model, "out": None, "ledger": None}
    if settings.images is not None:
        source = rehearsal.splits(model.open_data(settings.images, labels=False))
        quick |= {"images": source.load(settings.split, FOR_TRAINING), "split": None}
    if settings.data is not None:
        split = settings.split if settings.images is None else None
        division = divide(rehearsal.splits(model.open_data(settings.data)), split)
        parts = {"train": division.train, "test": division.held_out}
        quick |= {"data": parts, "split": None}
    job = Distillation.of(replace(settings, **quick))
    real = quick.get("images") or quick.get("data", {}).get("train")
    if real and len(real) > real.pixels.shape[0]:  # a few stand for all, and were taken for twins
        job = replace(job, real=real)
        job.box.meter.budget = settings.queries or usual_queries(job.box, real, job.shape)
    named = job.real.class_names if job.real else None
    classes = model.classes or len(named or ()) or USUAL_CLASSES
    box = Client(StandIn(classes).like(model), job.budget)
    job = replace(job, box=box, trainer=TimedTrainer(job.trainer.device, rehearsal=rehearsal))
    rehearsal.ask(model, job.shape, job.budget * asks, settings.queries)

    made = Images.of(pictures_in_blocks(_MADE, job.shape, torch.Generator(), 16).numpy())
    sample = job.real.subset(slice(_MADE)) if job.real else made
    answers = Client(box.model).answers(sample)[np.arange(job.budget) % len(sample)]
    images = replace(repeated(sample, job.budget), labels=answers.labels, class_names=None)
    if settings.method == "published":
        return _published(job, images, classes, chosen, rehearsal, denoiser)
    transfer = TransferSet(images, answers, min(job.budget, len(job.real or ())), classes, b"")
    student = learn(job, transfer, replace(chosen, noise=None) if denoiser else chosen)
    if asks and transfer.real_count < job.budget:
        _synthesis(job, transfer, rehearsal)
    rehearsal.passes(student, job.shape, 2 * len(transfer.unseen()) + len(job.test or ()))
    if denoiser:
        judge = denoising.Judge.of(student, transfer)
        chosen = denoising.for_denoising(job, chosen, transfer, student)
        denoising.train_denoiser(job, images, transfer.rows(), chosen, judge, None)
    return with_card(student, images, None, ())


def _synthesis(job: Distillation, transfer: TransferSet, rehearsal: Rehearsal) -> None:
    """A round learns from the answers that are new, and then breeds and ranks candidates."""
    size = min(job.budget // 2, max(32, min(256, _ROUND_PIXELS // transfer.images.dimension)))
    sample, made = transfer.images.subset(slice(2 * size)), job.budget - transfer.real_count
    asked, answers = QueryImages(sample, job.shape, 2 * size), transfer.answers[: 2 * size]
    photos = replace(job, real=sample.subset(slice(size)), originals=None)
    synthesis = QuerySynthesis(asked, _SECRET, job.trainer.device)
    chosen = synthesis_for(photos, asked, _SECRET) if job.real else synthesis
    with rehearsal.times(0):
        chosen.propose(answers[:size], 1)
    with rehearsal.times(job.budget / size * isinstance(chosen, QuerySynthesis)):
        chosen.propose(answers, 1)
    with rehearsal.times(made / size):
        chosen.propose(answers, size)
    if job.student.pretrained and job.real is None:
        steer, rows = steering_for(job, asked, _SECRET).propose, torch.arange(2 * size)
        labels, generator = torch.from_numpy(answers.labels), torch.Generator()
        steer(rows[:2], labels, rows[:1], generator)
        with rehearsal.times(min(made, steering.MOST_FITTED) / len(rows)):
            steer(rows, labels, rows[:1], generator)
        with rehearsal.times(steering.SHARE * min(made, steering.UNTIL) / _STEERED):
            steer(rows, labels, rows[:_STEERED], generator)


def _published(
    job: Distillation,
    images: Images,
    classes: int,
    chosen: Hyperparameters,
    rehearsal: Rehearsal,
    denoiser: bool,
) -> Classifier:
    """Each step of these methods costs queries, so the stand-in's budget pays for just one."""
    student = settled(new_student(job, images, classes, _SECRET), images.batch(slice(2)))
    if denoiser:
        assert chosen.noise is not None
        images = job.real or zeroth_order._procedural(job.shape)
        free, rows = replace(chosen, consistency=0, most_steps=3000), np.arange(len(images))
        network = denoising.train_denoiser(job, images, rows, free, None, None)
        for count in 0, job.budget // zeroth_order._COST:
            with rehearsal.times(count):
                one_step = replace(job, box=Client(job.box.model, zeroth_order._COST))
                zeroth_order._fine_tune(network, one_step, images, chosen.noise, chosen)
        return student
    generator = published.generator_for(job.shape, student.module).to(job.trainer.device)
    cost = (published._STUDENT_STEPS + 2) * published._BATCH_SIZE
    torch.optim.SGD(generator.parameters())  # the first optimizer takes seconds to import
    with (
        rehearsal.times(job.budget // cost),
        (box := Client(job.box.model, 2 * cost)).keeping(None),
    ):
        box.follow("rehearsal")
        published._game(box, _SECRET, generator, student.module)
    batches = published._NOISE_TRAINING_PIXELS // (published._BATCH_SIZE * images.dimension)
    with rehearsal.times(batches := max(2, min(80, batches))), torch.no_grad():
        generator.draw(torch.Generator())
    if chosen.noise is not None:
        generated = repeated(images, (batches - 1) * published._BATCH_SIZE)
        teach(student, generated, replace(chosen, most_steps=5000), job.trainer)
    return student
