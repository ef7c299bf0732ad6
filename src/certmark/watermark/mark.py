"""`mark`: hide a keyed watermark in a model, and check the result before handing it over."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from certmark.data.loading import DataLike
from certmark.errors import InputError, RunError, require_at_least
from certmark.files import PathLike, check_output
from certmark.models.classifier import Classifier
from certmark.models.loading import ModelLike, as_classifier
from certmark.models.storage import check_weights_output, save_model
from certmark.randomness import new_secret
from certmark.team import current_team
from certmark.training.loop import checked_rate
from certmark.watermark.keeping import recipient_name, with_recipient
from certmark.watermark.key import Key
from certmark.watermark.key_file import KeyFile
from certmark.watermark.preparing import prepare, weights_sha256
from certmark.watermark.probes import RESERVE
from certmark.watermark.scheme import USUAL_LOSS, USUAL_RATE, Job, Plan, Scheme
from certmark.watermark.schemes import choose_scheme
from certmark.watermark.tracing import Trace, trace
from certmark.watermark.tuning import measured_accuracy
from certmark.watermark.verify import key_notes, open_suspect

_WEAKEST_LOG10_P = -12  # twice the evidence that `verify` asks for, since theft wears some away
_UNCLAIMED_NOTE = (
    "this mark rests on your honesty, and cannot gain a claim later; for evidence that a judge can "
    "check, start with `certmark claim commit` and a new key"
)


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
    reserve_log10_p: float | None
    """The same from the reserve, if the key has one."""
    recipient: str | None
    slot: int
    reused_key: bool
    notes: tuple[str, ...]


def mark(
    model: ModelLike,
    data: DataLike,
    *,
    key: PathLike,
    out: PathLike | None = None,
    recipient: str | None = None,
    val_data: DataLike | None = None,
    split: str | None = None,
    scheme: str | Scheme = "unlearning",
    max_loss: float | None = None,
    tilt: float = 1.0,
    coins: int | None = None,
    reserve: int | None = None,
    passphrase: str | None = None,
    steps: int | None = None,
    rate: float | None = None,
    seed: int | None = None,
    device: str = "auto",
) -> MarkResult:
    """Mark a copy of a PyTorch model, using its labelled training images.

    `max_loss` is the accuracy that you will give up, and more makes the mark stronger. It is one
    point by default; the schemes that are only for comparison then have no limit. The key is saved
    before any training. If it exists, its coins are used again. Raises RunError, and writes no
    model, if the mark is weak or accuracy falls by more than `max_loss`. A `tilt` under 1 then
    costs less, and is weaker against extraction.

    A `recipient` gets coins of their own, and is added to the key. `reserve` is how many more coins
    are kept for a later check. A new key is encrypted if there is a `passphrase`.
    """
    if max_loss is not None and not 0 <= max_loss < 1:
        raise InputError(f"--max-loss is a share from 0 to 1 (0.01 is one point), not {max_loss}")
    if not 0 <= tilt <= 1:
        raise InputError(f"--tilt is a share from 0 to 1, not {tilt}")
    require_at_least("--steps", steps, 1)
    method, rate = choose_scheme(scheme), checked_rate(rate, USUAL_RATE)
    name = None if recipient is None else recipient_name(recipient)
    if name is not None and not method.traces:
        raise InputError(f"the scheme {method.name} cannot tell recipients apart")
    original, team = as_classifier(model, device), current_team()
    model_sha256, file = weights_sha256(original, "mark"), KeyFile(Path(key), passphrase)
    source = original.open_data(data)
    path = None if out is None else check_weights_output(original, out, [file.path, source.path])
    reused = team.from_leader(lambda: _check_key(file, model_sha256, method, name))
    prepared = prepare(original, source, split, val_data)
    division, held_out, before = prepared.division, prepared.held_out, prepared.accuracy
    allowed = USUAL_LOSS if max_loss is None else max_loss
    job = Job(
        model=original,
        images=division.train,
        tuning=held_out.tune,
        reported_images=len(held_out.report),
        chance=team.from_leader(lambda: new_secret("choices", seed)),
        coins=coins,
        reserve=reserve,
        max_loss=allowed,
        tilt=tilt,
        steps=steps,
        rate=rate,
        seed=seed,
        out=path,
    )
    settings = original.identity, job.images.fingerprint, method.name, allowed, steps, rate, seed
    team.require_same("model, data and options", (*settings, tilt, name))

    def new_key() -> Key:
        arrays = method.select(job)
        return Key(method.name, arrays, model_sha256, new_secret("key", seed), seed is not None)

    def settle_key() -> Key:
        settled = _fitting(file.read_or_create(new_key), file.path, model_sha256, method)
        if name is not None:
            settled = file.amend(lambda held: with_recipient(held, name))
        return settled.for_recipient(name)

    owner_key = team.from_leader(settle_key)
    marked = method.embed(job, owner_key)

    def examine(model: Classifier, *, reserve: bool = False) -> Trace:
        suspect, plan = open_suspect(model, device, labels_only=True), Plan(reserve=reserve)
        return trace(method, owner_key, suspect, [plan], [owner_key.slot], alpha=1e-6)

    def check_and_save() -> tuple[float, Trace, float | None, float | None]:
        after, found = measured_accuracy(marked, held_out.report), examine(marked)
        limit = 1 if max_loss is None and found.log10_p is None else allowed
        claimed = owner_key.registration
        needed = min(_WEAKEST_LOG10_P, claimed.needed_log10_p if claimed else 0)
        advice = method.to_cost_less(job, owner_key.arrays)
        failure = _too_weak(found.log10_p, needed) or _too_costly(before, after, limit, advice)
        if path is not None and failure is None:
            save_model(marked, path)
        for checkpoint in job.checkpoints:  # so that a retry trains afresh
            checkpoint.discard()
        if failure:
            raise RunError(
                f"{failure}; no model was written, and a retry reuses the key {file.path}"
            )
        has_reserve = f"{RESERVE}images" in owner_key.arrays
        return (
            after,
            found,
            examine(original).score if found.log10_p is None else None,
            examine(marked, reserve=True).log10_p if has_reserve else None,
        )

    after, found, score_before, reserve_log10_p = team.from_leader(check_and_save)
    notes = [*method.caveats(owner_key.arrays), *key_notes(found, owner_key)]
    if found.log10_p is not None and owner_key.registration is None:
        notes.append(_UNCLAIMED_NOTE)
    if division.held_back:
        notes.append(
            "the data has no test split, so the model may have been trained on these images"
        )
    return MarkResult(
        model=replace(marked, files=(path,) if path else ()),
        key=file.path,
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
        score_name=method.score_name,
        coins=found.coins,
        reserve_log10_p=reserve_log10_p,
        recipient=name,
        slot=owner_key.slot,
        reused_key=reused,
        notes=tuple(notes),
    )


def _check_key(file: KeyFile, model_sha256: str, scheme: Scheme, recipient: str | None) -> bool:
    """Refuses what it can before any work, and says whether the key exists."""
    if not file.path.exists():
        check_output(file.path)
        return False
    key = _fitting(file.read(), file.path, model_sha256, scheme)
    if file.passphrase is not None and not file.encrypted:
        raise InputError(f"{file.path} is not encrypted; for that, use `certmark key --encrypt`")
    key.heads(0)
    if recipient is not None:
        with_recipient(key, recipient)
    return True


def _fitting(key: Key, path: Path, model_sha256: str, scheme: Scheme) -> Key:
    if key.model_sha256 != model_sha256:
        raise InputError(f"{path} is another model's key, and is never overwritten; name a new one")
    if key.scheme != scheme.name:
        raise InputError(
            f"{path} is for the scheme {key.scheme}; for {scheme.name}, name a new key"
        )
    return key


def _too_weak(evidence: float | None, needed: float) -> str | None:
    if evidence is None or evidence <= needed:
        return None
    return f"the mark did not take (p = 1e{math.ceil(evidence)}): try more --steps"


def _too_costly(before: float, after: float, max_loss: float, advice: str) -> str | None:
    if before - after <= max_loss + 1e-9:
        return None
    return (
        f"marking took accuracy from {before:.2%} to {after:.2%}, more than --max-loss "
        f"{max_loss:g} allows: {advice}"
    )
