"""`mark`: hide a keyed watermark in a model, and check the result before handing it over."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from certmark.data.holdout import divide
from certmark.data.images import Images
from certmark.data.loading import DataLike
from certmark.errors import InputError, RunError, require_at_least
from certmark.files import PathLike, check_output
from certmark.models.accuracy import sound_accuracy
from certmark.models.classifier import Classifier
from certmark.models.loading import ModelLike, as_classifier
from certmark.models.module import tensors_sha256
from certmark.models.storage import OWN_SUFFIXES, STATE_DICT_SUFFIXES, save_model
from certmark.progress import log
from certmark.randomness import new_secret
from certmark.team import current_team
from certmark.training.checkpoint import Checkpoint
from certmark.training.loop import checked_rate
from certmark.training.train import labelled
from certmark.training.trainable import require_module
from certmark.watermark.embed import Effort, Lesson, embed
from certmark.watermark.key import Key
from certmark.watermark.probes import coins_for, select, survey
from certmark.watermark.tuning import best_share, hold_out, measured_accuracy
from certmark.watermark.verify import SEEDED_NOTE, verify

_STEPS_PER_COIN = 4
_FEWEST_STEPS = 500
_USUAL_RATE = 0.01
_WEAKEST_LOG10_P = -12  # twice the evidence that `verify` asks for, since theft wears some away


@dataclass(frozen=True)
class MarkResult:
    model: Classifier
    key: Path
    out: Path | None
    accuracy_before: float
    accuracy_after: float
    images: int
    """How many images the accuracies are of. Nothing was tuned on them."""
    reported_on: str
    tuned_on: str
    log10_p: float
    """Of the marked model, from its labels alone."""
    coins: int
    reused_key: bool
    notes: tuple[str, ...]


def mark(
    model: ModelLike,
    data: DataLike,
    *,
    key: PathLike,
    out: PathLike | None = None,
    val_data: DataLike | None = None,
    split: str | None = None,
    max_loss: float = 0.01,
    coins: int | None = None,
    steps: int | None = None,
    rate: float | None = None,
    seed: int | None = None,
    device: str = "auto",
) -> MarkResult:
    """Mark a copy of a PyTorch model, using its labelled training images.

    The key is saved before any training. If it exists, its coins are used again. Raises RunError,
    and writes no model, if the mark is weak or accuracy falls by more than `max_loss`.
    """
    if not 0 <= max_loss < 1:
        raise InputError(f"--max-loss is a share from 0 to 1 (0.01 is one point), not {max_loss}")
    require_at_least("--steps", steps, 1)
    rate = checked_rate(rate, _USUAL_RATE)
    original, team, key_path = as_classifier(model, device), current_team(), Path(key)
    model_sha256 = tensors_sha256(require_module(original, "mark").module.state_dict())
    source = original.open_data(data)
    suffixes = OWN_SUFFIXES if original.card else STATE_DICT_SUFFIXES
    inputs = [key_path, source.path, *original.files]
    path = None if out is None else check_output(out, suffixes=suffixes, inputs=inputs)
    saved = team.from_leader(lambda: _saved_key(key_path, model_sha256, coins))
    division = labelled(divide(source, split), "mark")
    images, count = division.train, len(saved.probes.own) if saved else coins
    count = coins_for(images, count)
    held_out = hold_out(original, source, division, val_data)
    before = sound_accuracy(original, held_out.report, "mark")
    floor = measured_accuracy(original, held_out.tune) - max_loss
    job = original.identity, images.fingerprint, steps, rate, seed
    team.require_same("model, data and options", job)

    def prepare() -> tuple[Key, Lesson]:
        found = survey(original, images)
        chosen = saved
        if chosen is None:
            probes = select(images, found, count)
            chosen = Key(probes, model_sha256, new_secret("key", seed), seeded=seed is not None)
            chosen.save(key_path)
        wanted = np.where(chosen.heads(), chosen.probes.rival, chosen.probes.own)
        return chosen, Lesson.of(
            original, images, Images.of(chosen.probes.images, wanted), found.margin
        )

    owner_key, lesson = team.from_leader(prepare)
    first = Effort(steps or max(_FEWEST_STEPS, _STEPS_PER_COIN * count), rate)
    checkpoints, candidates = [], []
    for effort in first.ladder():
        checkpoints.append(Checkpoint.beside(path, *job, owner_key.heads().tobytes(), effort))
        network = embed(original, images, lesson, effort, checkpoint=checkpoints[-1], seed=seed)
        trial = team.from_leader(partial(best_share, network, lesson, held_out.tune, floor))
        candidates.append((trial, network))
        if trial.strong and trial.accuracy >= floor:
            break
        log.info(
            "After %d steps the mark is too %s",
            effort.steps,
            "costly" if trial.strong else "weak",
        )
    trial, network = max(candidates, key=lambda candidate: candidate[0].merit(floor))
    marked = network.result(trial.share)

    def check_and_save() -> tuple[float, float]:
        after = measured_accuracy(marked, held_out.report)
        evidence = verify(marked, owner_key, labels_only=True, device=device).log10_p
        failure = _failure(before, after, max_loss, evidence)
        if path is not None and failure is None:
            save_model(marked, path)
        for checkpoint in checkpoints:  # so that a retry trains afresh
            checkpoint.discard()
        if failure:
            raise RunError(
                f"{failure}; no model was written, and a retry reuses the key {key_path}"
            )
        return after, evidence

    after, evidence = team.from_leader(check_and_save)
    notes = [SEEDED_NOTE] if owner_key.seeded else []
    if division.held_back:
        notes.append(
            "the data has no test split, so the model may have been trained on these images"
        )
    return MarkResult(
        model=marked,
        key=key_path,
        out=path,
        accuracy_before=before,
        accuracy_after=after,
        images=len(held_out.report),
        reported_on=held_out.reported_on,
        tuned_on=held_out.tuned_on,
        log10_p=evidence,
        coins=count,
        reused_key=saved is not None,
        notes=tuple(notes),
    )


def _saved_key(path: Path, model_sha256: str, coins: int | None) -> Key | None:
    if not path.exists():
        check_output(path)
        return None
    key = Key.load(path)
    if key.model_sha256 != model_sha256:
        raise InputError(f"{path} is another model's key, and is never overwritten; name a new one")
    if coins not in (None, len(key.probes.own)):
        raise InputError(f"{path} has {len(key.probes.own)} coins; for {coins}, name a new key")
    return key


def _failure(before: float, after: float, max_loss: float, evidence: float) -> str | None:
    if evidence > _WEAKEST_LOG10_P:
        return f"the mark did not take (p = 1e{math.ceil(evidence)}): try more --steps"
    if before - after > max_loss + 1e-9:
        return (
            f"marking took accuracy from {before:.2%} to {after:.2%}, more than --max-loss "
            f"{max_loss:g} allows: try more --steps, or fewer --coins with a new key"
        )
    return None
