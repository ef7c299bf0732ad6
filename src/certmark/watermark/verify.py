"""`verify`: does a suspect depend on a key's coins, and on whose copy of them?"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from certmark.data.images import Batch, to_levels
from certmark.data.loading import FOR_TRAINING, DataLike, open_data
from certmark.data.request import Request
from certmark.distillation.ledger import open_ledger
from certmark.errors import InputError, require_at_least, require_error_rate
from certmark.files import PathLike, cache_folder, check_output
from certmark.models.answers import Answers
from certmark.models.classifier import Classifier
from certmark.models.loading import ModelLike, as_classifier
from certmark.randomness import digest
from certmark.stats.signs import Spread
from certmark.watermark.alignment import ClassMap, checked_mapping
from certmark.watermark.key import Key
from certmark.watermark.key_file import open_key
from certmark.watermark.probes import RESERVE, framing_among
from certmark.watermark.scheme import Plan, Scheme
from certmark.watermark.schemes import scheme_of_key
from certmark.watermark.suspect import Decoys, Suspect
from certmark.watermark.tracing import Trace, trace

_SEEDED_NOTE = "this key's secret came from --seed, so anyone who uses that seed can have its coins"
UNPROVED_NOTE = "this scheme has no proved error rate: innocent models can score highly too"
_MAPPING_NOTE = (
    "the classes were paired by the owner; the p-value holds only if that pairing was the one "
    "tried, and was made without regard to the coins"
)


@dataclass(frozen=True)
class VerifyResult:
    match: bool
    log10_p: float | None
    """Rounded up. A suspect that is independent of the coins reaches p with chance at most p,
    all recipients and looks counted. None for a scheme with no proved error rate."""
    alpha: float
    queries: int
    recipient: str | None
    """Whose copy matches best. None if there is no match, or the owner's own copy does."""
    recipients: tuple[str, ...]
    """All whose copies match, the best first."""
    slots: int
    """How many copies share α."""
    scheme: str
    coins: int
    score: float | None
    score_name: str
    used_scores: bool
    mapping: ClassMap | None
    """For each of the suspect's classes, the marked model's. None if they are in the same order."""
    mapping_by: Literal["procedure", "owner"]
    suspect_classes: tuple[str, ...]
    """In the order of `mapping`, if the suspect answers by name."""
    reserve: bool
    """Whether the p-value is the reserve's."""
    stopped_early: bool
    decoys: int
    spread: Spread | None
    key_id: str
    suspect: str | None
    suspect_sha256: str | None
    notes: tuple[str, ...]


def verify(
    model: ModelLike,
    key: PathLike | Key,
    *,
    alpha: float = 1e-6,
    labels_only: bool = False,
    stop_early: bool = False,
    reserve: bool = False,
    decoys: DataLike | None = None,
    decoys_per_probe: int = 1,
    mapping: Sequence[int | None] | None = None,
    queries: int | None = None,
    ledger: PathLike | None = None,
    passphrase: str | None = None,
    scheme: str | Scheme | None = None,
    device: str = "auto",
) -> VerifyResult:
    """Test a suspect for the mark. An independent model matches with probability at most `alpha`.

    A match shows that the suspect depends on the coins of one of the key's copies. The test uses
    all probes but the reserve, as far as `queries` allows; with `stop_early`, only until there is a
    match; with `reserve`, only those. The suspect's classes are aligned by a fixed procedure,
    unless `mapping` gives the marked model's class for each. `scheme` is for a scheme of your own.
    """
    require_error_rate(alpha)
    key = open_key(key, passphrase)
    method = scheme_of_key(key.scheme, scheme)
    suspect = open_suspect(model, device, labels_only, queries, mapping)
    add_decoys(suspect, key, decoys, decoys_per_probe)
    plan = Plan(stop_early, reserve, probes_within(queries, suspect))
    with keeping_answers(suspect, key, ledger, "reserve" if reserve else "verify"):
        found = trace(method, key, suspect, [plan], key.slots, alpha)
    return describe(found, method, key, suspect, alpha)


def open_suspect(
    model: ModelLike,
    device: str,
    labels_only: bool,
    queries: int | None = None,
    mapping: Sequence[int | None] | None = None,
) -> Suspect:
    # A thief must not escape a verdict by dressing up the scores, or by changing the image size.
    opened = as_classifier(model, device, queries=queries)
    opened = replace(opened, accept_multi_label=True, resize=True, learn_names=True)
    if mapping is not None:
        return Suspect(opened, labels_only, checked_mapping(mapping))
    # A list of names could be ordered to suit the coins, so the procedure does without.
    spec = opened.spec.model_copy(update={"class_names": None})
    return Suspect(replace(opened, spec=spec), labels_only)


def add_decoys(suspect: Suspect, key: Key, decoys: DataLike | None, per_probe: int) -> None:
    require_at_least("--decoys-per-probe", per_probe, 1)
    if decoys is None:
        return
    if "images" not in key.arrays:
        raise InputError(f"the scheme {key.scheme} cannot use decoys")
    _, channels, height, width = key.arrays["images"].shape
    # Framed as the probes were, or they would stand out, and the key's own not be recognised.
    framing = framing_among(key.arrays)
    request = Request((channels, height, width), resize=True, labels=False, framing=framing)
    images = open_data(decoys, request).load(None, FOR_TRAINING)
    # The owner's training images are the natural decoys, and the reserve is among them.
    own = {image.tobytes() for each in key.arrays.values() if each.ndim == 4 for image in each}
    order = np.random.default_rng().permutation(len(images))
    images = images.subset(order[: (per_probe + 1) * len(own)])
    other = [image.tobytes() not in own for block in images.blocks() for image in to_levels(block)]
    suspect.decoys = Decoys(images.subset(np.flatnonzero(other)), per_probe)


def probes_within(queries: int | None, suspect: Suspect) -> int | None:
    if queries is None or suspect.decoys is None:
        return queries
    return max(queries // (1 + suspect.decoys.per_probe), queries - len(suspect.decoys.images))


@contextmanager
def keeping_answers(
    suspect: Suspect, key: Key, ledger: PathLike | None, test: str
) -> Iterator[None]:
    """An endpoint's answers outlast a broken run. By default they go when the test is over."""
    model = suspect.model
    if ledger is None and model.address is None:
        yield
        return
    name = digest(key.id, model.identity or "", test)[:8].hex()
    path = check_output(ledger or cache_folder() / f"verify-{name}.ledger", inputs=model.files)
    with open_ledger(path, model) as opened:
        opened.follow(model.meter.budget or 2**62, test, key.id)
        names = "images", f"{RESERVE}images"
        singles = [key.arrays[each] for each in names if each in key.arrays]

        def buy(images: Batch) -> Answers:
            # Or an old ledger could give a verdict on a model that is gone. It waits until now, so
            # that a test which is refused costs nothing.
            opened.check(block for each in singles for block in suspect.fitted(each).blocks())
            return opened.ask(images)

        suspect.buy = buy
        yield
        suspect.reused = opened.reused
    if ledger is None:
        path.unlink(missing_ok=True)


def describe(
    found: Trace, method: Scheme, key: Key, suspect: Suspect, alpha: float
) -> VerifyResult:
    match, finding = bool(found.matches), found.finding
    notes = [*(() if match else finding.excuses), *key_notes(found, key)]
    if suspect.mapping is not None:
        notes.append(_MAPPING_NOTE)
    if suspect.reused:
        notes.append(f"{suspect.reused:,} answers came from the ledger, and were not asked again")
    holders = [key.holder(slot) for slot in found.matches]
    return VerifyResult(
        match=match,
        log10_p=found.log10_p,
        alpha=alpha,
        queries=suspect.model.queries,
        recipient=holders[0] if match else None,
        recipients=tuple(each for each in holders if each is not None),
        slots=found.slots,
        scheme=key.scheme,
        coins=found.coins,
        score=found.score,
        score_name=method.score_name,
        used_scores=finding.used_scores,
        mapping=suspect.mapping or finding.mapping,
        mapping_by="procedure" if suspect.mapping is None else "owner",
        suspect_classes=tuple(suspect.names),
        reserve=finding.first_coin > 0,
        stopped_early=found.stopped_early,
        decoys=suspect.decoys_sent,
        spread=found.spread,
        key_id=key.id,
        suspect=_name_of(suspect.model),
        suspect_sha256=suspect.model.backend.sha256,
        notes=tuple(notes),
    )


def key_notes(found: Trace, key: Key) -> list[str]:
    return [UNPROVED_NOTE] if found.log10_p is None else [_SEEDED_NOTE] * key.seeded


def _name_of(model: Classifier) -> str | None:
    return model.address or (Path(model.files[-1]).name if model.files else None)
