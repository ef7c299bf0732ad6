"""`mark`: hide a keyed watermark in a model, and check the result before handing it over."""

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
from certmark.watermark.copies import Checked, DefaultCopy, TrainedCopy, UntrainedCopy
from certmark.watermark.copy_files import check_copy_output, save_copy, unmarked_in_the_way
from certmark.watermark.in_weights import coins_carried, holds_unmarked
from certmark.watermark.key import Key
from certmark.watermark.key_file import KeyFile
from certmark.watermark.parts import has_weight_coins, require_answers, shows_in_answers
from certmark.watermark.preparing import images_given, trains, weights_sha256
from certmark.watermark.recipients import as_issued, enrolled, recipient_name, with_recipient
from certmark.watermark.scheme import USUAL_RATE
from certmark.watermark.schemes import choose_scheme
from certmark.watermark.schemes.unlearning import Unlearning
from certmark.watermark.tracing import SCORE_NAMES, Evidence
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
    """If the images have no labels, the share of its answers that the model kept."""
    images: int = 0
    """How many images the accuracies were measured on. Nothing was tuned on them, unless a note
    says so."""
    reported_on: str | None = None
    tuned_on: str | None = None
    """Which images the mark's strength was chosen on. None if the copy was not trained."""
    scheme: str
    log10_p: float | None
    """The log10 of the marked model's own p-value, from its answers, or from its weights if it was
    marked without images. None if the scheme has no proved error rate."""
    score: float | None
    score_before: float | None = None
    """The unmarked model's score, for a scheme that has no p-value."""
    score_name: str
    coins: int
    reserve_log10_p: float | None = None
    """The log10 of the p-value from the coins that were kept back, if there are any."""
    weights_log10_p: float | None = None
    """The log10 of the p-value from the weights, if they were marked."""
    evidence: tuple[Evidence, ...] = ()
    """For each `kind` of coin, the `log10_p` that it gives in the marked model."""
    recipient: str | None
    slot: int
    reused_key: bool
    notes: tuple[str, ...]


@job(MarkSettings)
def mark(settings: MarkSettings) -> MarkResult:
    """Make a watermarked copy of a model, and write the key that `verify` needs.

    The method builds on the watermark by machine unlearning of Ren et al. (2026). Given images in
    `data` or `probes`, it marks both the model's answers and its weights. With no images, or with
    `steps=0`, it marks only the weights, which takes seconds.

    The key is saved before any training, and a key that already exists is used again. If the mark
    would cost more than `max_loss`, it is made fainter. If it does not take, RunError is raised and
    no model is written. The schemes for comparison are never made fainter, and fail only if they
    exceed a `max_loss` that you give.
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
    source = images_given(settings, original)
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
        if not trained and settings.steps is None and shows_in_answers(key.arrays):
            raise InputError(
                f"{file.path} is for copies that queries show: give --data, or --steps 0 "
                "to mark only the weights"
            )
        if trained and has_weight_coins(key.arrays):
            require_answers(key.arrays)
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
    with_images = DefaultCopy if isinstance(method, Unlearning) else TrainedCopy
    copy = (
        with_images(method, settings, original, source, trainer)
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
        claimed = owner_key.registration
        needed = min(_WEAKEST_LOG10_P, claimed.needed_log10_p if claimed else 0)
        checked = copy.check(marked, owner_key, needed)
        failure = checked.failure
        if path is not None and failure is None:
            save_copy(replace(checked.model, files=original.files), path, copy.shape)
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
        model=replace(checked.model, files=(path,) if path else ()),
        key=file.path,
        out=path,
        scheme=method.name,
        log10_p=found.log10_p,
        score=found.score,
        score_name=SCORE_NAMES.get(checked.kind, method.score_name),
        coins=found.coins,
        recipient=name,
        slot=owner_key.slot,
        reused_key=reused,
        notes=(*checked.notes, *key_notes(found, owner_key), *[_UNCLAIMED_NOTE] * unclaimed),
        **checked.figures,
    )
