"""`attack`: what an owner's mark survives."""

import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

from certmark.attacks.results import Outcome, add_result, read_results
from certmark.attacks.table import ATTACKS
from certmark.attacks.thief import Loot, Thief
from certmark.data.holdout import divide, every_nth
from certmark.data.images import Images
from certmark.data.loading import FOR_TRAINING, DataLike
from certmark.errors import CertmarkError, InputError, require_at_least, require_error_rate
from certmark.files import PathLike, check_output
from certmark.models.accuracy import sound_accuracy
from certmark.models.architectures import check_architecture
from certmark.models.classifier import Classifier
from certmark.models.loading import ModelLike, as_classifier
from certmark.progress import log
from certmark.randomness import digest
from certmark.training.train import labelled
from certmark.training.trainable import has_weights
from certmark.watermark.key import Key
from certmark.watermark.key_file import open_key
from certmark.watermark.scheme import Scheme
from certmark.watermark.schemes import scheme_of_key
from certmark.watermark.tuning import measured_accuracy
from certmark.watermark.verify import UNPROVED_NOTE, verify

_FEWEST_IMAGES = 64
_OTHER_TASK = "accuracy is on the new classes; the mark is about the old, so nothing can be shown"


@dataclass(frozen=True)
class AttackResult:
    attacks: tuple[Outcome, ...]
    innocent: tuple[Outcome, ...]
    """The same test on models that were never marked."""
    accuracy: float
    """Of the marked model."""
    scheme: str
    score_name: str
    alpha: float
    used_scores: bool
    images: int
    out: Path | None
    notes: tuple[str, ...]


def attack(
    model: ModelLike,
    key: PathLike | Key,
    data: DataLike,
    *,
    attacks: Sequence[str] | None = None,
    out: PathLike | None = None,
    images: DataLike | None = None,
    outside: DataLike | None = None,
    innocent: Sequence[ModelLike] = (),
    arch: str | None = None,
    epochs: int = 20,
    alpha: float = 1e-6,
    use_scores: bool = False,
    scheme: str | Scheme | None = None,
    passphrase: str | None = None,
    seed: int | None = None,
    device: str = "auto",
) -> AttackResult:
    """Steal your own marked model in many ways, and verify each copy from its labels alone.

    The thief has a third of the labelled training images of `data`; unlabelled `images` that the
    model was never trained on; and `outside` images of another kind. They extract into `arch` for
    so many `epochs`. Finished attacks are kept in `out`, and are not run again.
    """
    require_error_rate(alpha)
    require_at_least("--epochs", epochs, 1)
    key = open_key(key, passphrase)
    method, marked = scheme_of_key(key.scheme, scheme), as_classifier(model, device)
    suspects = [as_classifier(each, device) for each in innocent]
    if address := next((each.address for each in (marked, *suspects) if each.address), None):
        raise InputError(
            f"attack would send {address} many thousands of queries, with no budget; "
            "give the model's own file, or test the endpoint with `verify`"
        )
    names, notes = _choose(attacks, marked)
    own_arch = marked.card and marked.card.architecture
    arch = arch or ("lenet" if own_arch == "small-cnn" else "small-cnn")
    check_architecture(arch)
    source = marked.open_data(data)
    path = None if out is None else check_output(out, inputs=[source.path, *marked.files])
    earlier = read_results(path)
    division = labelled(divide(source, None), "attack")
    test, marked = division.held_out, _with_shape(marked, division.train)
    if images is None:
        unlabelled, test = every_nth(test, 2)
        notes.append(
            f"the thief had only {len(unlabelled):,} new images, half of {division.description}; "
            "for stronger extraction, give --images that the model was never trained on"
        )
    else:
        unlabelled = marked.open_data(images, labels=False).load(None, FOR_TRAINING).cached()
        # The owner's own images include the probes, which would hand the thief the mark.
        given, unlabelled = len(unlabelled), unlabelled.distinct(besides=division.whole)
        if len(unlabelled) < max(_FEWEST_IMAGES, given / 2):
            raise InputError(
                f"only {len(unlabelled)} of --images are new; give images that are not in the "
                "training split"
            )
    other = None if outside is None else _open_outside(marked, outside)
    before = sound_accuracy(marked, test, "attack")

    labelled_third = every_nth(division.train, 3)[0]
    labelled_third = labelled_third.subset(
        np.random.default_rng(0).permutation(len(labelled_third))
    )
    sets = labelled_third, replace(unlabelled, labels=None), other, test.cached()
    settings = (
        version("certmark"),
        marked.identity,
        marked.spec,
        key.checksum,
        arch,
        epochs,
        alpha,
        use_scores,
        seed,
    )
    job = digest(repr((settings, [each and each.fingerprint for each in sets]))).hex()[:16]
    done = earlier.jobs.get(job, {}) if marked.identity else {}

    def judge(name: str, loot: Loot, seconds: float) -> Outcome:
        suspect = loot.model if method.white_box else loot.served()
        found = verify(
            suspect, key, alpha=alpha, labels_only=not use_scores, scheme=method, device=device
        )
        return Outcome(
            name=name,
            accuracy=measured_accuracy(as_classifier(loot.served(), device), loot.test or sets[3]),
            log10_p=found.log10_p,
            score=found.score,
            match=found.match,
            seconds=round(seconds, 1),
            note=_OTHER_TASK if loot.test else None,
        )

    for name in (name for name in names if name not in done):
        log.info("Attack: %s", name)
        with _scratch(path if marked.identity else None, job, name) as scratch:
            start = time.perf_counter()
            try:
                loot = ATTACKS[name].run(Thief(marked, *sets, arch, epochs, seed, device, scratch))
            except CertmarkError as error:  # the other attacks still have something to tell
                done[name] = _failed(name, error, time.perf_counter() - start)
                continue
            done[name] = judge(name, loot, time.perf_counter() - start)
            add_result(path, job, done[name])

    outcomes = tuple(done[name] for name in names)
    if any(each.accuracy is not None and each.log10_p is None for each in outcomes):
        notes.append(UNPROVED_NOTE)
    return AttackResult(
        attacks=outcomes,
        innocent=tuple(judge(each.arguments[0], Loot(each), 0) for each in suspects),
        accuracy=before,
        scheme=key.scheme,
        score_name=method.score_name,
        alpha=alpha,
        used_scores=use_scores,
        images=len(test),
        out=path,
        notes=tuple(notes),
    )


def _choose(attacks: Sequence[str] | None, model: Classifier) -> tuple[list[str], list[str]]:
    trainable = has_weights(model)
    possible = [name for name, row in ATTACKS.items() if trainable or not row.needs_weights]
    if attacks is None:
        return possible, [] if trainable else ["attacks on weights need a PyTorch model"]
    names = list(
        dict.fromkeys(name.strip().lower().replace("_", "-") for name in attacks if name.strip())
    )
    for name in names or [""]:
        if name not in ATTACKS:
            raise InputError(f"unknown attack {name!r}; choose from {', '.join(ATTACKS)}")
        if name not in possible:
            raise InputError(f"{name} changes weights, so it needs a PyTorch model")
    return names, []


def _with_shape(model: Classifier, images: Images) -> Classifier:
    return replace(model, spec=model.spec.updated({"input_shape": images.shape}))


def _open_outside(model: Classifier, outside: DataLike) -> Images:
    """They are of another task, so they may have any size, and classes of their own."""
    reader = replace(model, resize=True, spec=model.spec.model_copy(update={"class_names": None}))
    return reader.open_data(outside).load(None, FOR_TRAINING).cached()


def _failed(name: str, error: CertmarkError, seconds: float) -> Outcome:
    return Outcome(
        name=name,
        accuracy=None,
        log10_p=None,
        score=None,
        match=False,
        seconds=round(seconds, 1),
        note=f"the attack itself failed: {error}",
    )


@contextmanager
def _scratch(out: Path | None, job: str, name: str) -> Iterator[Path]:
    """Beside `out`, it outlasts a kill."""
    if out is None:
        with tempfile.TemporaryDirectory() as temporary:
            yield Path(temporary)
        return
    folder = out.with_name(f"{out.name}.{job}.{name}")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    yield folder
    shutil.rmtree(folder)
