"""The rehearsal of `attack`."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from certmark.attacks.attack import _choose
from certmark.attacks.table import ATTACKS
from certmark.attacks.thief import Thief
from certmark.data.holdout import divide, every_nth
from certmark.data.loading import FOR_TRAINING
from certmark.data.sampling import limited
from certmark.errors import CertmarkError, InputError
from certmark.estimates import training, watermark
from certmark.estimates.rehearsal import Rehearsal
from certmark.estimates.stand_ins import USUAL_CLASSES, StandIn, may_charge, repeated
from certmark.estimates.steps import TimedTrainer
from certmark.estimates.verifying import probes_sent
from certmark.models.classifier import Classifier
from certmark.models.client import settled
from certmark.models.loading import as_classifier
from certmark.settings.evaluation import AttackSettings
from certmark.settings.training import DistilSettings, HardenSettings
from certmark.settings.watermark import MarkSettings
from certmark.training.train import labelled
from certmark.training.trainer import Trainer
from certmark.watermark.key_file import open_key
from certmark.watermark.scheme import Plan
from certmark.watermark.schemes import scheme_of_key
from certmark.watermark.suspect import Suspect

_BATCH = 64  # the thief gets one batch of each kind of image, and its steps are scaled up


@dataclass(frozen=True)
class _TimedThief(Thief):
    timed: TimedTrainer = field(kw_only=True)

    @property
    def trainer(self) -> Trainer:
        return self.timed


def attack(settings: AttackSettings, rehearsal: Rehearsal) -> None:
    model = as_classifier(settings.model, device := settings.device)
    if model.runtime.address:
        raise InputError("attack needs the model's own file; test an endpoint with `verify`")
    division = labelled(divide(rehearsal.splits(model.open_data(settings.data)), None), "attack")
    own, shape = every_nth(division.train, 3)[0], division.train.shape
    new, test = every_nth(division.held_out, 2)
    if settings.images is not None:
        source = rehearsal.splits(model.open_data(settings.images, labels=False))
        new, test = source.load(None, FOR_TRAINING), division.held_out
    model = replace(model, spec=model.spec.updated({"input_shape": shape}))
    names, _ = _choose(settings, model)
    rehearsal.hash(own, new, test)
    rehearsal.ask(model, shape, len(test), None)

    key = open_key(settings.key, settings.passphrase)
    free = StandIn(model.classes or USUAL_CLASSES).like(model) if may_charge(model, None) else model
    with rehearsal.times(len(names) + len(settings.innocent)):
        suspect, method = Suspect(model, False), scheme_of_key(key.scheme, settings.scheme)
        plan = Plan(probes=settings.queries)
        plans = [] if method.white_box else method.plans(key.arrays, suspect, plan)
        learnt = [each for each in plans if each.kind == "learnt"]  # its own passes come once
        others = [each for each in plans if each.kind != "learnt"]
        judged = len(test) + probes_sent(method, key, suspect, others, rehearsal)[0]
    judged += probes_sent(method, key, suspect, learnt, rehearsal)[0]
    pretrained = None if settings.pretrained is None else as_classifier(settings.pretrained, device)
    tuned = dict[str, float]()
    for each in settings.innocent:
        rehearsal.ask(as_classifier(each, device), shape, judged, None)

    few = repeated(limited(own, _BATCH)[0], _BATCH)
    own_arch = model.card and model.card.architecture
    arch = settings.arch or ("lenet" if own_arch == "small-cnn" else "small-cnn")
    free, epochs = settled(free, few.batch()), settings.epochs
    copying: dict[str, Any] = {"arch": arch, "epochs": max(1, epochs // 2), "device": device}

    def run(name: str) -> Classifier:
        """Three attacks are whole jobs, which are rehearsed as such."""
        if name == "overwrite":
            watermark.mark(MarkSettings(model, own, key="", device=device), rehearsal)
            return model
        if name == "data-free":
            count = max(500, 2 * len(new))
            return training.distil(DistilSettings(model, queries=count, **copying), rehearsal)
        if name == "harden":
            how = HardenSettings(model, "gaussian:1", images=new, queries=len(new), **copying)
            return training.harden(how, rehearsal)
        scale = max(1, len(own if ATTACKS[name].needs_weights else new) // _BATCH)
        scale = 1 if name == "transfer-all" else scale  # its steps are fixed
        trainer = TimedTrainer(model.runtime.device, rehearsal=rehearsal, scale=scale)
        thief = _TimedThief(
            free,
            few,
            few,
            None,
            few,
            arch,
            epochs,
            0,
            device,
            Path(),
            few,
            pretrained,
            tuned,
            timed=trainer,
        )
        if (stolen := ATTACKS[name].run(thief).model) is free:
            return model
        if not ATTACKS[name].needs_weights:
            rehearsal.ask(model, shape, len(new), None)
        return stolen

    if any(each.endswith("-tuned") or each in ("seam", "wrk", "dehydra") for each in names):
        rehearsal.note("a tuned attack tries several strengths, so its time is only a guess")
    for name in names:
        with suppress(CertmarkError):  # the job would report it, and go on
            if (stolen := run(name)) is model:
                rehearsal.ask(model, shape, judged, None)
            else:
                rehearsal.passes(stolen, shape, judged)
