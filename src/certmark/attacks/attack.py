"""`attack`: what an owner's mark survives."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

from certmark.attacks.results import Outcome, add_result, read_results
from certmark.attacks.table import ATTACKS
from certmark.attacks.thief import Surrogate, Thief
from certmark.data.holdout import divide, every_nth
from certmark.data.images import Images
from certmark.data.loading import FOR_TRAINING, DataLike
from certmark.errors import CertmarkError, InputError, writing
from certmark.files import check_output
from certmark.models.architectures import check_architecture
from certmark.models.classifier import Classifier
from certmark.models.client import Client
from certmark.models.loading import as_classifier
from certmark.models.weight_tensors import shows_weights
from certmark.progress import log
from certmark.randomness import digest
from certmark.settings import job
from certmark.settings.evaluation import AttackSettings
from certmark.training.train import labelled
from certmark.training.trainable import has_weights, require_module
from certmark.watermark.key_file import open_key
from certmark.watermark.parts import has_weight_coins
from certmark.watermark.schemes import scheme_of_key
from certmark.watermark.schemes.unlearning import Unlearning
from certmark.watermark.tracing import trace_weights
from certmark.watermark.tuning import measured_accuracy
from certmark.watermark.verify import UNPROVED_NOTE, verify

_FEWEST_IMAGES = 64


@dataclass(frozen=True)
class AttackResult:
    attacks: tuple[Outcome, ...]
    innocent: tuple[Outcome, ...]
    """The same test on models that were never marked."""
    accuracy: float
    """The accuracy of the marked model, before any attack."""
    scheme: str
    score_name: str
    alpha: float
    used_scores: bool
    images: int
    out: Path | None
    notes: tuple[str, ...]


@job(AttackSettings)
def attack(settings: AttackSettings) -> AttackResult:
    """Attack your own marked model as a thief would, and test each result for the watermark.

    The attacks follow the toolbox of Lukas et al., with later ones such as SEAM, WRK and Dehydra.
    The thief has a third of the labelled training images in `data`, and any `images` and `outside`
    images that you give.
    """
    key = open_key(settings.key, settings.passphrase)
    device, alpha = settings.device, settings.alpha
    method = scheme_of_key(key.scheme, settings.scheme)
    marked, *suspects = (
        as_classifier(each, device) for each in (settings.model, *settings.innocent)
    )
    if address := next((a for each in (marked, *suspects) if (a := each.runtime.address)), None):
        raise InputError(
            f"attack would send {address} many thousands of queries, with no budget; "
            "give the model's own file, or test the endpoint with `verify`"
        )
    names, notes = _choose(settings, marked)
    own_arch = marked.card and marked.card.architecture
    arch = settings.arch or ("lenet" if own_arch == "small-cnn" else "small-cnn")
    check_architecture(arch)
    source = marked.open_data(settings.data)
    out, inputs = settings.out, [source.path, *marked.files]
    path = None if out is None else check_output(out, inputs=inputs)
    earlier = read_results(path)
    division = labelled(divide(source, None), "attack")
    test = division.held_out
    marked = replace(marked, spec=marked.spec.updated({"input_shape": division.train.shape}))
    if settings.images is None:
        unlabelled, test = every_nth(test, 2)
        notes.append(
            f"the thief had only {len(unlabelled):,} new images, half of {division.description}; "
            "for stronger extraction, give --images that the model was never trained on"
        )
    else:
        unlabelled = (
            marked.open_data(settings.images, labels=False).load(None, FOR_TRAINING).cached()
        )
        # The owner's own images include the probes, which would hand the thief the mark.
        given, unlabelled = len(unlabelled), unlabelled.distinct(besides=division.whole)
        if len(unlabelled) < max(_FEWEST_IMAGES, given / 2):
            raise InputError(
                f"only {len(unlabelled)} of --images are new; give images that are not in the "
                "training split"
            )
    other = None if settings.outside is None else _open_outside(marked, settings.outside)
    before = (client := Client(marked)).sound_accuracy(test, "attack")
    marked = client.model

    labelled_third = every_nth(division.train, 3)[0]
    labelled_third = labelled_third.subset(
        np.random.default_rng(0).permutation(len(labelled_third))
    )
    sets = labelled_third, replace(unlabelled, labels=None), other, test.cached()
    epochs, use_scores, seed = settings.epochs, settings.use_scores, settings.seed
    subject = version("certmark"), marked.identity, marked.spec, key.checksum
    pretrained, fresh, learnt = None, None, dict[str, float]()
    if settings.pretrained is not None:
        require_module(pretrained := as_classifier(settings.pretrained, device), "--pretrained")
    if settings.probes is not None:
        fresh = marked.open_data(settings.probes, labels=False).load(None, FOR_TRAINING).cached()
    later = pretrained and pretrained.identity, fresh and fresh.fingerprint, settings.queries
    plan = (
        (*subject, arch, epochs, alpha, use_scores, seed),
        [each and each.fingerprint for each in sets],
        *[later] * any(later),
    )
    run = digest(repr(plan)).hex()[:16]  # stored trials are found by this
    done = earlier.jobs.get(run, {}) if marked.identity else {}

    def judge(name: str, surrogate: Surrogate, seconds: float) -> Outcome:
        suspect = surrogate.model if method.white_box else surrogate.served()
        found = verify(
            suspect,
            key,
            alpha=alpha,
            labels_only=not use_scores,
            queries_only=True,
            scheme=method,
            device=device,
            images=fresh,
            queries=settings.queries,
        )
        evidence: dict[str, float] = {each.kind: each.log10_p for each in found.evidence}
        if has_weight_coins(key.arrays) and shows_weights(surrogate.model):
            evidence["weights"] = trace_weights(key, surrogate.model, key.slots).log10_p or 0
        return Outcome(
            name=name,
            accuracy=measured_accuracy(
                as_classifier(surrogate.served(), device), surrogate.test or sets[3]
            ),
            log10_p=found.log10_p,
            score=found.score,
            match=found.match,
            seconds=round(seconds, 1),
            evidence=evidence,
            other_task=surrogate.test is not None,
        )

    more = division.train, pretrained, learnt
    for name in (name for name in names if name not in done):
        log.info("Attack: %s", name)
        with _scratch(path if marked.identity else None, run, name) as scratch:
            start = time.perf_counter()
            try:
                surrogate = ATTACKS[name].run(
                    Thief(marked, *sets, arch, epochs, seed, device, scratch, *more)
                )
            except CertmarkError as error:  # the other attacks still have something to tell
                done[name] = Outcome.failed(name, error, time.perf_counter() - start)
                continue
            done[name] = judge(name, surrogate, time.perf_counter() - start)
            add_result(path, run, done[name])

    outcomes = tuple(done[name] for name in names)
    if any(each.accuracy is not None and each.log10_p is None for each in outcomes):
        notes.append(UNPROVED_NOTE)
    return AttackResult(
        attacks=outcomes,
        innocent=tuple(judge(each.arguments[0], Surrogate(each), 0) for each in suspects),
        accuracy=before,
        scheme=key.scheme,
        score_name="share of coins followed, of the kind that showed most"
        if isinstance(method, Unlearning)
        else method.score_name,
        alpha=alpha,
        used_scores=use_scores,
        images=len(test),
        out=path,
        notes=tuple(notes),
    )


def _choose(settings: AttackSettings, model: Classifier) -> tuple[list[str], list[str]]:
    attacks, trainable = settings.attacks, has_weights(model)
    possible = [
        name
        for name, row in ATTACKS.items()
        if (trainable or not row.needs_weights)
        and (settings.pretrained is not None or not row.needs_pretrained)
    ]
    if attacks is None:
        return possible, [] if trainable else ["attacks on weights need a PyTorch model"]
    names = list(
        dict.fromkeys(name.strip().lower().replace("_", "-") for name in attacks if name.strip())
    )
    for name in names or [""]:
        if name not in ATTACKS:
            raise InputError(f"unknown attack {name!r}; choose from {', '.join(ATTACKS)}")
        if name not in possible and ATTACKS[name].needs_pretrained:
            raise InputError(f"{name} needs a model to train; give --pretrained")
        if name not in possible:
            raise InputError(f"{name} changes weights, so it needs a PyTorch model")
    return names, []


def _open_outside(model: Classifier, outside: DataLike) -> Images:
    """They are of another task, so they may have any size, and classes of their own."""
    reader = replace(model, resize=True, spec=model.spec.model_copy(update={"class_names": None}))
    return reader.open_data(outside).load(None, FOR_TRAINING).cached()


@contextmanager
def _scratch(out: Path | None, run: str, name: str) -> Iterator[Path]:
    """Beside `out`, it outlasts a kill."""
    if out is None:
        with tempfile.TemporaryDirectory() as temporary:
            yield Path(temporary)
        return
    folder = out.with_name(f"{out.name}.{run}.{name}")
    with writing(folder):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        for unjudged in folder.glob("*.safetensors"):  # it would be refused as another run's
            unjudged.unlink()
    yield folder
    shutil.rmtree(folder)
