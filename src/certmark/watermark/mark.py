"""`mark`: hide a keyed watermark in a model, and check the result before handing it over."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from certmark.errors import InputError, RunError
from certmark.files import check_output, locked
from certmark.models.classifier import Classifier
from certmark.models.loading import as_classifier
from certmark.process_group import current_group
from certmark.progress import log
from certmark.randomness import new_secret
from certmark.settings import job
from certmark.settings.watermark import MarkSettings
from certmark.training.loop import checked_rate
from certmark.training.trainer import Trainer
from certmark.watermark.copies import Checked, TrainedCopy, UntrainedCopy
from certmark.watermark.copy_files import check_copy_output, save_copy, unmarked_in_the_way
from certmark.watermark.in_weights import coins_carried, holds_unmarked
from certmark.watermark.key import Key
from certmark.watermark.key_file import KeyFile
from certmark.watermark.parts import Parts, has_probes, has_weight_coins
from certmark.watermark.preparing import trains, weights_sha256
from certmark.watermark.recipients import as_issued, enrolled, recipient_name, with_recipient
from certmark.watermark.scheme import USUAL_RATE
from certmark.watermark.schemes import choose_scheme
from certmark.watermark.verify import key_notes

_WEAKEST_LOG10_P = -12  # twice the evidence that `verify` asks for, since theft wears some away
_UNCLAIMED_NOTE = (
    "this mark rests on your honesty, and cannot gain a claim later; for evidence that a judge can "
    "check, start with `certmark claim commit` and a new key"
)


@dataclass(frozen=True, kw_only=True)
class MarkResult:
    model: Classifier
    key: Path
    out: Path | None
    accuracy_before: float | None = None
    accuracy_after: float | None = None
    agreement: float | None = None
    """With the model that it was made from, if the images have no labels."""
    images: int = 0
    """How many images those are of. Nothing was tuned on them, unless a note says so."""
    reported_on: str | None = None
    tuned_on: str | None = None
    """None if the copy was not trained."""
    scheme: str
    log10_p: float | None
    """Of the marked model: from its labels alone, or from its weights if it was not trained. None
    if the scheme has no proved error rate."""
    score: float | None
    score_before: float | None = None
    """The same for the unmarked model, if the scheme has nothing but its score."""
    score_name: str
    coins: int
    reserve_log10_p: float | None = None
    """The same from the reserve, if the key has one."""
    weights_log10_p: float | None = None
    """The same from the weights, if the key has coins there."""
    recipient: str | None
    slot: int
    reused_key: bool
    notes: tuple[str, ...]


@job(MarkSettings)
def mark(settings: MarkSettings) -> MarkResult:
    """Mark a copy of a model, by unlearning (Ren et al., 2026) and in its weights.

    A PyTorch model with labelled `data` is trained, so that queries show the mark. With `steps=0`,
    with no data, or for an ONNX file, only the weights are marked, which takes seconds.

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
    model_sha256, trained = weights_sha256(original, "mark"), trains(settings, original)
    file, path = KeyFile(Path(settings.key), settings.passphrase), None
    source = None if settings.data is None else original.open_data(settings.data)
    if (out := settings.out) is not None:
        inputs = file.path, source.path if source else None
        path = group.from_leader(lambda: check_copy_output(original, out, inputs))

    def read_key() -> Key:
        key = file.read()
        if key.model_sha256 != model_sha256 and (trained or not has_weight_coins(key.arrays)):
            raise InputError(f"{file.path} is another model's key; name a new one")
        if key.scheme != method.name:
            raise InputError(f"{file.path} is for the scheme {key.scheme}; name a new key")
        if file.passphrase is not None and not file.encrypted:
            raise InputError(f"{file.path} is not encrypted; use `certmark key --encrypt`")
        key.heads(0)  # a claim's key may have no coins yet
        if not (trained or has_weight_coins(key.arrays)):
            raise InputError(
                f"{file.path} has no coins in the weights, so its copies need training"
            )
        if not trained and settings.steps is None and has_probes(key.arrays):
            raise InputError(
                f"{file.path} is for trained copies: give a PyTorch model and --data, or --steps 0 "
                "to mark only the weights"
            )
        if trained and has_weight_coins(key.arrays):
            Parts.of(key.arrays)  # refuses a key that has no probes
        if key.model_sha256 != model_sha256:
            coins_carried(original, key)
        if path is not None and path.is_file() and holds_unmarked(path, key):
            raise unmarked_in_the_way(path)
        if name is not None:
            enrolled(key, name, settings.slot)
        return key

    # What can be refused is refused before any work.
    reused = group.from_leader(file.path.exists)
    group.from_leader(lambda: read_key().id if reused else check_output(file.path))
    trainer = Trainer(original.runtime.device, seed, path, group)
    copy = (
        TrainedCopy(method, settings, original, source, trainer)
        if trained and source
        else UntrainedCopy(settings, original, source, model_sha256)
    )
    group.require_same("model, data and options", (*copy.depends_on, method.name, name))

    def settle_key() -> Key:
        with locked(file.path, wait=True):  # of two runs, the second takes the first one's key
            if not file.path.exists():
                arrays, secret = copy.select(), new_secret("key", seed)
                file.create(Key(method.name, arrays, model_sha256, secret, seed is not None))
            key = read_key()
            if name is not None:
                key = file.amend(lambda held: with_recipient(held, name, settings.slot))
        if trained and (outlook := copy.outlook(key)):
            log.info("Note: %s.", outlook)
        return key.for_recipient(name)

    owner_key = group.from_leader(settle_key)
    marked = copy.embed(owner_key)

    def check_and_save() -> Checked:
        checked, claimed = copy.check(marked, owner_key), owner_key.registration
        failure, log10_p = checked.too_costly, checked.found.log10_p
        needed = min(_WEAKEST_LOG10_P, claimed.needed_log10_p if claimed else 0)
        if log10_p is not None and log10_p > needed:
            failure = f"the mark did not take (p = 1e{math.ceil(log10_p)}): {copy.to_strengthen}"
        if path is not None and failure is None:
            save_copy(replace(marked, files=original.files), path, copy.shape)
        trainer.finish(None)  # so that a retry trains afresh
        if failure:
            raise RunError(
                f"{failure}; no model was written, and a retry reuses the key {file.path}"
            )
        if name is not None:
            file.amend(lambda held: as_issued(held, name))
        return checked

    checked = group.from_leader(check_and_save)
    found = checked.found
    unclaimed = found.log10_p is not None and owner_key.registration is None
    return MarkResult(
        model=replace(marked, files=(path,) if path else ()),
        key=file.path,
        out=path,
        scheme=method.name,
        log10_p=found.log10_p,
        score=found.score,
        score_name=copy.score_name,
        coins=found.coins,
        recipient=name,
        slot=owner_key.slot,
        reused_key=reused,
        notes=(*checked.notes, *key_notes(found, owner_key), *[_UNCLAIMED_NOTE] * unclaimed),
        **checked.figures,
    )
