"""`mark`: hide a keyed watermark in a model, and check the result before handing it over."""

import math
from dataclasses import dataclass
from pathlib import Path

from certmark.data.holdout import divide
from certmark.data.loading import DataLike
from certmark.errors import InputError, RunError, require_at_least
from certmark.files import PathLike, check_output
from certmark.models.accuracy import check_labels, sound_accuracy
from certmark.models.classifier import Classifier
from certmark.models.loading import ModelLike, as_classifier
from certmark.models.module import tensors_sha256
from certmark.models.storage import check_weights_output, save_model
from certmark.randomness import new_secret
from certmark.team import current_team
from certmark.training.loop import checked_rate
from certmark.training.train import labelled
from certmark.training.trainable import require_module
from certmark.watermark.key import Key
from certmark.watermark.scheme import Job, Scheme
from certmark.watermark.schemes import choose_scheme
from certmark.watermark.tuning import hold_out, measured_accuracy
from certmark.watermark.verify import SEEDED_NOTE, UNPROVED_NOTE, VerifyResult, verify

_USUAL_RATE = 0.01
_USUAL_LOSS = 0.01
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
    scheme: str
    log10_p: float | None
    """Of the marked model, from its labels alone. None if the scheme has no proved error rate."""
    score: float | None
    score_before: float | None
    """The same for the unmarked model, if the scheme has nothing but its score."""
    score_name: str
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
    scheme: str | Scheme = "unlearning",
    max_loss: float | None = None,
    coins: int | None = None,
    steps: int | None = None,
    rate: float | None = None,
    seed: int | None = None,
    device: str = "auto",
) -> MarkResult:
    """Mark a copy of a PyTorch model, using its labelled training images.

    `max_loss` is the accuracy that you will give up, and more makes the mark stronger. It is one
    point by default; the schemes that are only for comparison then have no limit. The key is saved
    before any training. If it exists, its coins are used again. Raises RunError, and writes no
    model, if the mark is weak or accuracy falls by more than `max_loss`.
    """
    if max_loss is not None and not 0 <= max_loss < 1:
        raise InputError(f"--max-loss is a share from 0 to 1 (0.01 is one point), not {max_loss}")
    require_at_least("--steps", steps, 1)
    method, rate = choose_scheme(scheme), checked_rate(rate, _USUAL_RATE)
    original, team, key_path = as_classifier(model, device), current_team(), Path(key)
    model_sha256 = tensors_sha256(require_module(original, "mark").module.state_dict())
    source = original.open_data(data)
    path = None if out is None else check_weights_output(original, out, [key_path, source.path])
    saved = team.from_leader(lambda: _saved_key(key_path, model_sha256, method))
    division = labelled(divide(source, split), "mark")
    held_out = hold_out(original, source, division, val_data)
    before = sound_accuracy(original, held_out.report, "mark")
    check_labels(original, held_out.tune)
    allowed = _USUAL_LOSS if max_loss is None else max_loss
    chance = team.from_leader(lambda: new_secret("choices", seed))
    job = Job(
        model=original,
        images=division.train,
        tuning=held_out.tune,
        reported_images=len(held_out.report),
        max_loss=allowed,
        coins=coins,
        steps=steps,
        rate=rate,
        seed=seed,
        out=path,
        chance=chance,
    )
    settings = original.identity, job.images.fingerprint, method.name, allowed, steps, rate, seed
    team.require_same("model, data and options", settings)

    def new_key() -> Key:
        arrays = method.select(job)
        made = Key(method.name, arrays, model_sha256, new_secret("key", seed), seed is not None)
        made.save(key_path)
        return made

    owner_key = saved or team.from_leader(new_key)
    marked = method.embed(job, owner_key)

    def examine(model: Classifier) -> VerifyResult:
        return verify(model, owner_key, labels_only=True, scheme=method, device=device)

    def check_and_save() -> tuple[float, VerifyResult, float | None]:
        after, found = measured_accuracy(marked, held_out.report), examine(marked)
        limit = 1 if max_loss is None and found.log10_p is None else allowed
        failure = _failure(before, after, limit, found.log10_p)
        if path is not None and failure is None:
            save_model(marked, path)
        for checkpoint in job.checkpoints:  # so that a retry trains afresh
            checkpoint.discard()
        if failure:
            raise RunError(
                f"{failure}; no model was written, and a retry reuses the key {key_path}"
            )
        return after, found, examine(original).score if found.log10_p is None else None

    after, found, score_before = team.from_leader(check_and_save)
    notes = list(method.caveats(owner_key.arrays))
    if found.log10_p is None or owner_key.seeded:
        notes.append(UNPROVED_NOTE if found.log10_p is None else SEEDED_NOTE)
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
        scheme=method.name,
        log10_p=found.log10_p,
        score=found.score,
        score_before=score_before,
        score_name=found.score_name,
        coins=found.coins,
        reused_key=saved is not None,
        notes=tuple(notes),
    )


def _saved_key(path: Path, model_sha256: str, scheme: Scheme) -> Key | None:
    if not path.exists():
        check_output(path)
        return None
    key = Key.load(path)
    if key.model_sha256 != model_sha256:
        raise InputError(f"{path} is another model's key, and is never overwritten; name a new one")
    if key.scheme != scheme.name:
        raise InputError(
            f"{path} is for the scheme {key.scheme}; for {scheme.name}, name a new key"
        )
    return key


def _failure(before: float, after: float, max_loss: float, evidence: float | None) -> str | None:
    if evidence is not None and evidence > _WEAKEST_LOG10_P:
        return f"the mark did not take (p = 1e{math.ceil(evidence)}): try more --steps"
    if before - after > max_loss + 1e-9:
        return (
            f"marking took accuracy from {before:.2%} to {after:.2%}, more than --max-loss "
            f"{max_loss:g} allows: try again, allow more, or use fewer --coins with a new key"
        )
    return None
