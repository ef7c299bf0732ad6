"""`verify`: does a suspect depend on a key's coins, and on whose copy of them?"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from certmark.data.images import to_levels
from certmark.data.loading import FOR_TRAINING, open_data
from certmark.data.request import Request
from certmark.errors import CertmarkError, InputError
from certmark.files import PathLike, cache_folder, check_output, locked
from certmark.models.classifier import Classifier
from certmark.models.conventions import Convention, as_flags, convention_of
from certmark.models.loading import as_classifier
from certmark.models.runtimes.bare_weights import BareWeights
from certmark.randomness import derive_seed, digest
from certmark.settings import files_named, job
from certmark.settings.watermark import Querying, VerifySettings
from certmark.stats.signs import Spread
from certmark.watermark.alignment import ClassMap, checked_mapping
from certmark.watermark.key import Key
from certmark.watermark.key_file import open_key
from certmark.watermark.parts import Parts, framing_of, has_probes, has_weight_coins, single_probes
from certmark.watermark.reruns import Reruns
from certmark.watermark.scheme import Plan, Scheme
from certmark.watermark.schemes import scheme_of_key
from certmark.watermark.suspect import Suspect
from certmark.watermark.tracing import (
    WEIGHTS_SCORE_NAME,
    Evidence,
    Kind,
    Trace,
    trace,
    trace_weights,
)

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
    evidence: tuple[Evidence, ...]
    """Each kind that was tested. `log10_p` is the least of theirs."""
    alpha: float
    queries: int
    refused: int
    """Probes that the suspect would not answer. They have no weight."""
    recipient: str | None
    """Whose copy's coins match best. None if there is no match, or if the best have no name in the
    key, as the owner's own have none."""
    recipients: tuple[str, ...]
    """All whose copies' coins match: by the weights and then by the answers, the best first."""
    slots: int
    """How many sets of coins share α: the owner's and each name's, even if no copy was made."""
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
    convention: Convention
    """The pixel scale, mean, deviation and order of colours with which images were sent."""
    convention_by: Literal["given", "procedure"]
    server_crop: float | None
    """The share that a server was found to cut out of a picture. Probes were padded to suit."""
    reserve: bool
    """Whether the p-value is the reserve's."""
    stopped_early: bool
    decoys: int
    spread: Spread | None
    key_id: str
    suspect: str | None
    suspect_sha256: str | None
    notes: tuple[str, ...]


@job(VerifySettings)
def verify(settings: VerifySettings) -> VerifyResult:
    """Test a suspect for the mark. An independent model matches with probability at most `alpha`.

    A match shows that the suspect depends on the coins of one of the key's copies, and not how it
    came to. The test uses all probes but the reserve, as far as `queries` allows. The suspect's
    classes are aligned by a fixed procedure, unless there is a `mapping`. If it was given no
    preprocessing and does badly on the controls, the usual kinds are tried on those.

    A suspect whose weights can be seen is tested by those too, even if it cannot be run.
    """
    key = open_key(settings.key, settings.passphrase)
    method = scheme_of_key(key.scheme, settings.scheme)
    test = "reserve" if settings.reserve else "verify"
    suspect = open_suspect(
        settings, settings.labels_only, settings.mapping, key=key, queries_only=settings.asks_only
    )
    suspect.adapts = True
    plan = Plan(settings.stop_early, settings.reserve, add_decoys(suspect, settings, key, test))
    with keeping_answers(suspect, key, settings.ledger, test):
        return verdict(method, key, suspect, [plan], key.slots, settings.alpha)


def open_suspect(
    settings: Querying,
    labels_only: bool,
    mapping: Sequence[int | None] | None = None,
    *,
    key: Key | None = None,
    queries_only: bool = False,
) -> Suspect:
    """Its weights will be read if it shows them, and the `key` has coins there."""
    model, reads_weights = None, False
    if key and has_weight_coins(key.arrays):
        if not (queries_only or labels_only):
            model, reads_weights = _with_any_weights(settings)
        if not reads_weights:
            Parts.of(key.arrays)  # refuses a key that has no probes
    # A thief must not escape a verdict by dressing up the scores, or by changing the image size.
    opened = replace(model or as_classifier(settings.model, settings.device), resize=True)
    if mapping is None:  # a list of names could be ordered to suit the coins
        opened = replace(opened, spec=opened.spec.model_copy(update={"class_names": None}))
    paired = None if mapping is None else checked_mapping(mapping)
    private, queries = settings.send_private, settings.queries
    return Suspect(
        opened, labels_only, paired, private, queries=queries, reads_weights=reads_weights
    )


def _with_any_weights(settings: Querying) -> tuple[Classifier, bool]:
    from certmark.models.weight_tensors import shows_weights, tensors_in_file

    try:
        model = as_classifier(settings.model, settings.device)
    except InputError as obstacle:
        path = next(map(Path, files_named(settings.model)), None)
        with suppress(InputError):
            if path and tensors_in_file(path):
                return Classifier(BareWeights(path, obstacle), files=(path,)), True
        raise
    return model, shows_weights(model)


def add_decoys(suspect: Suspect, settings: Querying, key: Key, test: str) -> int | None:
    """Returns how many of the budget's queries are left for probes."""
    if settings.decoys is None:
        return settings.queries
    if not (singles := single_probes(key.arrays)):
        raise InputError(f"the scheme {key.scheme} cannot use decoys")
    (_, channels, height, width), per_probe = singles[0].shape, settings.decoys_per_probe
    # Framed as the probes were, or they would stand out, and the key's own not be recognised.
    framing = framing_of(key.arrays)
    request = Request((channels, height, width), resize=True, labels=False, framing=framing)
    images = open_data(settings.decoys, request).load(None, FOR_TRAINING)
    # The owner's training images are the natural decoys, and the reserve is among them.
    own = {image.tobytes() for each in key.arrays.values() if each.ndim == 4 for image in each}
    # A rerun sends the same ones: new company could change an answer, or single the probes out.
    order = np.random.default_rng(derive_seed(key.commitment, test)).permutation(len(images))
    images = images.subset(order[: (per_probe + 1) * len(own)])
    other = [image.tobytes() not in own for block in images.blocks() for image in to_levels(block)]
    suspect.decoys, suspect.decoys_per_probe = images.subset(np.flatnonzero(other)), per_probe
    queries = settings.queries
    return queries and max(queries // (1 + per_probe), queries - len(suspect.decoys))


@contextmanager
def keeping_answers(
    suspect: Suspect, key: Key, ledger: PathLike | None, test: str
) -> Iterator[None]:
    """An endpoint's answers outlast a broken run. By default they go when the test is over."""
    model = suspect.model
    if ledger is None and model.runtime.address is None:
        yield
        return
    name = digest(key.id, model.identity or "", test)[:8].hex()
    path = check_output(ledger or cache_folder() / f"verify-{name}.ledger", inputs=model.files)
    with locked(path, wait=True):  # also while it is deleted
        with suspect.client.keeping(path):
            suspect.client.follow(test, key.id)
            suspect.telling = single_probes(key.arrays)
            yield
        if ledger is None:
            path.unlink(missing_ok=True)


def verdict(
    method: Scheme,
    key: Key,
    suspect: Suspect,
    plans: Sequence[Plan],
    slots: range,
    alpha: float,
    tries: int = 1,
) -> VerifyResult:
    traces, notes = _gather(method, key, suspect, plans, slots, alpha, tries)
    model, found = suspect.model, traces.get("answers") or traces["weights"]
    best, finding = min(traces.values(), key=lambda each: each.log10_p or 0), found.finding
    # Weights first: copies that start from one trained mark all have the owner's answers.
    matches = list(dict.fromkeys(slot for each in traces.values() for slot in each.matches(alpha)))
    names = {slot: key.holders[slot].name for slot in matches if slot in key.holders}
    excuses = [excuse for each in traces.values() for excuse in each.finding.excuses]
    notes = [*(() if matches else excuses), *key_notes(found, key), *notes]
    for slot in filter(None, matches):
        if slot not in names:
            notes.append(f"slot {slot} matches, and has no name in this key; a later one may have")
        elif not key.holders[slot].issued:
            notes.append(f"this key records no finished copy for {names[slot]}")
    if suspect.refused:
        notes.append(f"the suspect refused {suspect.refused:,} probes, which were given no weight")
    if suspect.convention:
        notes.append(f"the controls showed that the suspect takes {as_flags(suspect.convention)}")
    if crop := suspect.server_crop:
        notes.append(f"the server keeps the central {crop:.1%} of a picture, so probes were padded")
    if suspect.untried and not matches:
        notes.append("--queries left no room to find out how the suspect takes its images")
    if suspect.client.reused:
        notes.append(
            f"{suspect.client.reused:,} answers came from the ledger, and were not asked again"
        )
    if suspect.mapping is not None:
        notes.append(_MAPPING_NOTE)
    return VerifyResult(
        match=bool(matches),
        log10_p=best.log10_p,
        evidence=tuple(
            Evidence(kind, e.log10_p) for kind, e in traces.items() if e.log10_p is not None
        ),
        alpha=alpha,
        queries=suspect.client.queries,
        refused=suspect.refused,
        recipient=names.get(matches[0]) if matches else None,
        recipients=tuple(names.values()),
        slots=len(slots),
        scheme=key.scheme,
        coins=found.coins,
        score=found.score,
        score_name=method.score_name if "answers" in traces else WEIGHTS_SCORE_NAME,
        used_scores=finding.used_scores,
        mapping=suspect.mapping or finding.mapping,
        mapping_by="procedure" if suspect.mapping is None else "owner",
        suspect_classes=tuple(suspect.names),
        convention=convention_of(model.spec) | suspect.convention,
        convention_by="procedure" if suspect.convention else "given",
        server_crop=suspect.server_crop,
        reserve="answers" in traces and best is found and finding.first_coin > 0,
        stopped_early=found.stopped_early,
        decoys=suspect.decoys_sent,
        spread=best.spread,
        key_id=key.id,
        suspect=model.runtime.address or (model.files[-1].name if model.files else None),
        suspect_sha256=model.runtime.sha256,
        notes=tuple(notes),
    )


def _gather(
    method: Scheme,
    key: Key,
    suspect: Suspect,
    plans: Sequence[Plan],
    slots: range,
    alpha: float,
    tries: int,
) -> tuple[dict[Kind, Trace], list[str]]:
    """The kinds share α equally. Which are tested is settled before any meets the coins."""
    model, traces = suspect.model, dict[Kind, Trace]()
    obstacle = model.runtime.obstacle
    asks = suspect.can_be_asked(key.arrays)
    tries *= asks + suspect.reads_weights
    if suspect.reads_weights:
        traces["weights"] = trace_weights(key, model, slots, tries)
    if not asks:
        return traces, [f"only the weights were read: {obstacle}"] * has_probes(key.arrays)
    reruns = Reruns(key, model.runtime.address)
    try:
        found = trace(method, key, suspect, plans, slots, alpha * reruns.share_of_next(), tries)
    except CertmarkError as error:
        if not (traces and traces["weights"].matches(alpha)):
            raise
        return traces, [f"only the weights were read: {error}"]
    traces["answers"], earlier = reruns.charge(found, alpha)
    return traces, [f"p allows for this machine's earlier tests of the URL: {earlier:,}"] * bool(
        earlier
    )


def key_notes(found: Trace, key: Key) -> list[str]:
    return [UNPROVED_NOTE] if found.log10_p is None else [_SEEDED_NOTE] * key.seeded
