"""`mark`: hide a keyed watermark in a model, and check the result before handing it over."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from certmark.errors import InputError, RunError
from certmark.files import check_output
from certmark.models.classifier import Classifier
from certmark.models.loading import as_classifier
from certmark.models.state_dicts import Weights
from certmark.models.storage import check_weights_output, save_model
from certmark.randomness import new_secret
from certmark.settings import job
from certmark.settings.watermark import USUAL_ALPHA, MarkSettings
from certmark.team import current_team
from certmark.training.loop import checked_rate
from certmark.watermark.key import Key
from certmark.watermark.key_file import KeyFile
from certmark.watermark.parts import single_probes
from certmark.watermark.preparing import prepare, weights_sha256
from certmark.watermark.recipients import as_issued, enrolled, recipient_name, with_recipient
from certmark.watermark.scheme import USUAL_RATE, Job, Plan, Scheme
from certmark.watermark.schemes import choose_scheme
from certmark.watermark.tracing import Trace, trace
from certmark.watermark.tuning import allowed_errors, count_right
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


@job(MarkSettings)
def mark(settings: MarkSettings) -> MarkResult:
    """Mark a copy of a PyTorch model, using its labelled training images.

    `max_loss` is the accuracy that you will give up, and more makes the mark stronger. It is one
    point by default; the schemes that are only for comparison then have no limit. The key is saved
    before any training. If it exists, its coins are used again. Raises RunError, and writes no
    model, if the mark is weak or accuracy falls by more than `max_loss`. A `tilt` under 1 then
    costs less, and is weaker against extraction.

    A `recipient` gets coins of their own, and is added to the key. A new key is encrypted if there
    is a `passphrase`.
    """
    method, seed, team = choose_scheme(settings.scheme), settings.seed, current_team()
    checked_rate(settings.rate, USUAL_RATE)
    name = None if settings.recipient is None else recipient_name(settings.recipient)
    if name is not None and not method.traces:
        raise InputError(f"the scheme {method.name} cannot tell recipients apart")
    if name is None and settings.slot is not None:
        raise InputError("--slot goes with --recipient")
    original = as_classifier(settings.model, settings.device)
    model_sha256 = weights_sha256(original, "mark")
    file = KeyFile(Path(settings.key), settings.passphrase)
    source, path = original.open_data(settings.data), None
    if settings.out is not None:
        path = check_weights_output(original, settings.out, [file.path, source.path])
        team.from_leader(lambda: _spare_original(original, path))
    reused = team.from_leader(lambda: _check_key(file, model_sha256, method, name, settings.slot))
    prepared = prepare(original, source, settings)
    division, held_out, report = prepared.division, prepared.held_out, prepared.held_out.report
    chance = team.from_leader(lambda: new_secret("choices", seed))
    marking = Job(settings, original, division.train, held_out.tune, len(report), chance, path)
    team.require_same("model, data and options", (*marking.training, method.name, name))

    def new_key() -> Key:
        arrays = method.select(marking)
        return Key(method.name, arrays, model_sha256, new_secret("key", seed), seed is not None)

    def settle_key() -> Key:
        settled = _fitting(file.read_or_create(new_key), file.path, model_sha256, method)
        if name is not None:
            settled = file.amend(lambda held: with_recipient(held, name, settings.slot))
        return settled.for_recipient(name)

    owner_key = team.from_leader(settle_key)
    marked = method.embed(marking, owner_key)

    def examine(model: Classifier, *, reserve: bool = False) -> Trace:
        suspect, plan = open_suspect(model, settings.device, True), Plan(reserve=reserve)
        return trace(method, owner_key, suspect, [plan], [owner_key.slot], USUAL_ALPHA)

    def check_and_save() -> tuple[float, Trace, float | None, float | None]:
        right, found = count_right(marked, report), examine(marked)
        limit = 1 if settings.max_loss is None and found.log10_p is None else marking.max_loss
        claimed, failure = owner_key.registration, None
        advice = method.to_cost_less(marking, owner_key.arrays)
        needed = min(_WEAKEST_LOG10_P, claimed.needed_log10_p if claimed else 0)
        if found.log10_p is not None and found.log10_p > needed:
            failure = f"the mark did not take (p = 1e{math.ceil(found.log10_p)}): try more --steps"
        elif round(prepared.accuracy * len(report)) - right > allowed_errors(limit, report):
            failure = (
                f"marking took accuracy from {prepared.accuracy:.2%} to {right / len(report):.2%}, "
                f"more than --max-loss {limit:g} allows: {advice}"
            )
        if path is not None and failure is None:
            save_model(marked, path)
        for checkpoint in marking.checkpoints:  # so that a retry trains afresh
            checkpoint.discard()
        if failure:
            raise RunError(
                f"{failure}; no model was written, and a retry reuses the key {file.path}"
            )
        if name is not None:
            file.amend(lambda held: as_issued(held, name))
        has_reserve = len(single_probes(owner_key.arrays)) > 1
        return (
            right / len(report),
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
        accuracy_before=prepared.accuracy,
        accuracy_after=after,
        images=len(report),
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


def _spare_original(original: Classifier, path: Path) -> None:
    """By its tensors, since the caller may have loaded the module from that file themselves."""
    same = False
    with suppress(InputError, KeyError):  # a new file, or no weights of this model
        held = Weights.read(path).for_module(original.module)
        tensors = original.module.state_dict().items()
        same = all(held[name].to(each).equal(each) for name, each in tensors)
    if same:
        raise InputError(
            f"{path} holds the unmarked model, which the key needs for every later copy and for a "
            "dispute; it is never overwritten, so choose another --out"
        )


def _check_key(
    file: KeyFile, model_sha256: str, scheme: Scheme, recipient: str | None, slot: int | None
) -> bool:
    """Refuses what it can before any work, and says whether the key exists."""
    if not file.path.exists():
        check_output(file.path)
        return False
    key = _fitting(file.read(), file.path, model_sha256, scheme)
    if file.passphrase is not None and not file.encrypted:
        raise InputError(f"{file.path} is not encrypted; for that, use `certmark key --encrypt`")
    key.heads(0)
    if recipient is not None:
        enrolled(key, recipient, slot)
    return True


def _fitting(key: Key, path: Path, model_sha256: str, scheme: Scheme) -> Key:
    if key.model_sha256 != model_sha256:
        raise InputError(f"{path} is another model's key, and is never overwritten; name a new one")
    if key.scheme != scheme.name:
        raise InputError(
            f"{path} is for the scheme {key.scheme}; for {scheme.name}, name a new key"
        )
    return key
