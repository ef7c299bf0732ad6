"""`mark`: hide a keyed watermark in a model, and check the result before handing it over."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from certmark.errors import InputError, RunError
from certmark.files import check_output, locked
from certmark.models.classifier import Classifier
from certmark.models.loading import as_classifier
from certmark.models.state_dicts import Weights
from certmark.models.storage import check_weights_output, save_model
from certmark.process_group import current_group
from certmark.randomness import new_secret
from certmark.settings import job
from certmark.settings.watermark import MarkSettings, Querying
from certmark.training.loop import checked_rate
from certmark.training.trainer import Trainer
from certmark.watermark.key import Key
from certmark.watermark.key_file import KeyFile
from certmark.watermark.parts import single_probes
from certmark.watermark.preparing import prepare, weights_sha256
from certmark.watermark.recipients import as_issued, enrolled, recipient_name, with_recipient
from certmark.watermark.scheme import USUAL_RATE, Plan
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

    The key is saved before any training, encrypted if there is a `passphrase`. If it exists, its
    coins are used again. Raises RunError, and writes no model, if the mark is weak or accuracy
    falls by more than `max_loss`, which has no default for the schemes that are for comparison.
    """
    method, seed, group = choose_scheme(settings.scheme), settings.seed, current_group()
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
        group.from_leader(lambda: _spare_original(original, path))

    def read_key() -> Key:
        key = file.read()
        if key.model_sha256 != model_sha256:
            raise InputError(f"{file.path} is another model's key; name a new one")
        if key.scheme != method.name:
            raise InputError(f"{file.path} is for the scheme {key.scheme}; name a new key")
        if file.passphrase is not None and not file.encrypted:
            raise InputError(f"{file.path} is not encrypted; use `certmark key --encrypt`")
        key.heads(0)  # a claim's key may have no coins yet
        if name is not None:
            enrolled(key, name, settings.slot)
        return key

    # What can be refused is refused before any work.
    reused = group.from_leader(file.path.exists)
    group.from_leader(lambda: read_key().id if reused else check_output(file.path))
    marking, held_out = prepare(
        settings, original, source, Trainer(original.runtime.device, seed, path, group)
    )
    report = held_out.images
    group.require_same("model, data and options", (*marking.training, method.name, name))

    def settle_key() -> Key:
        with locked(file.path, wait=True):  # of two runs, the second takes the first one's key
            if not file.path.exists():
                arrays, secret = method.select(marking), new_secret("key", seed)
                file.create(Key(method.name, arrays, model_sha256, secret, seed is not None))
            key = read_key()
            if name is not None:
                key = file.amend(lambda held: with_recipient(held, name, settings.slot))
        return key.for_recipient(name)

    owner_key = group.from_leader(settle_key)
    marked = method.embed(marking, owner_key)

    def examine(model: Classifier, *, reserve: bool = False) -> Trace:
        suspect = open_suspect(Querying(model, device=settings.device), labels_only=True)
        return trace(method, owner_key, suspect, [Plan(reserve=reserve)], [owner_key.slot], 1)

    def check_and_save() -> tuple[float, Trace, float | None, float | None]:
        right, found = count_right(marked, report), examine(marked)
        limit = 1 if settings.max_loss is None and found.log10_p is None else marking.max_loss
        claimed, failure = owner_key.registration, None
        advice = method.to_cost_less(marking, owner_key.arrays)
        needed = min(_WEAKEST_LOG10_P, claimed.needed_log10_p if claimed else 0)
        if found.log10_p is not None and found.log10_p > needed:
            failure = f"the mark did not take (p = 1e{math.ceil(found.log10_p)}): try more --steps"
        elif round(held_out.accuracy * len(report)) - right > allowed_errors(limit, report):
            failure = (
                f"marking took accuracy from {held_out.accuracy:.2%} to {right / len(report):.2%}, "
                f"more than --max-loss {limit:g} allows: {advice}"
            )
        if path is not None and failure is None:
            save_model(marked, path)
        marking.trainer.finish(None)  # so that a retry trains afresh
        if failure:
            raise RunError(
                f"{failure}; no model was written, and a retry reuses the key {file.path}"
            )
        if name is not None:
            file.amend(lambda held: as_issued(held, name))
        unmarked = examine(original).score if found.log10_p is None else None
        reserved = examine(marked, reserve=True) if single_probes(owner_key.arrays)[1:] else None
        return right / len(report), found, unmarked, reserved.log10_p if reserved else None

    after, found, score_before, reserve_log10_p = group.from_leader(check_and_save)
    notes = [*method.caveats(owner_key.arrays), *key_notes(found, owner_key)]
    if found.log10_p is not None and owner_key.registration is None:
        notes.append(_UNCLAIMED_NOTE)
    if held_out.from_training:
        notes.append("the data has no test split, so these images may have been trained on")
    return MarkResult(
        model=replace(marked, files=(path,) if path else ()),
        key=file.path,
        out=path,
        accuracy_before=held_out.accuracy,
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
    own, same = original.module.state_dict(), False
    with suppress(InputError):  # a new file, or one that holds no weights
        weights = Weights.read(path)
        for place, tensors in weights.entries.items():
            with suppress(InputError, KeyError):  # they are of another model
                held = replace(weights, entries={place: tensors}).for_module(original.module)
                same |= all(held[name].to(each).equal(each) for name, each in own.items())
    if same:
        raise InputError(
            f"{path} holds the unmarked model, which the key needs for every later copy and for a "
            "dispute; it is never overwritten, so choose another --out"
        )
