"""`verify`: does a suspect depend on a key's coins, and on whose copy of them?"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from certmark.data.images import to_levels
from certmark.data.loading import FOR_TRAINING, open_data
from certmark.data.request import Request
from certmark.errors import InputError
from certmark.files import PathLike, cache_folder, check_output, locked
from certmark.models.conventions import Convention, as_flags, convention_of
from certmark.models.loading import as_classifier
from certmark.randomness import derive_seed, digest
from certmark.settings import job
from certmark.settings.watermark import Querying, VerifySettings
from certmark.stats.signs import Spread
from certmark.watermark.alignment import ClassMap, checked_mapping
from certmark.watermark.key import Key
from certmark.watermark.key_file import open_key
from certmark.watermark.parts import framing_of, single_probes
from certmark.watermark.reruns import Reruns
from certmark.watermark.scheme import Plan, Scheme
from certmark.watermark.schemes import scheme_of_key
from certmark.watermark.suspect import Suspect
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
    refused: int
    """Probes that the suspect would not answer. They have no weight."""
    recipient: str | None
    """Whose copy's coins match best. None if there is no match, or if the best have no name in the
    key, as the owner's own have none."""
    recipients: tuple[str, ...]
    """All whose copies' coins match, the best first."""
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
    """
    key = open_key(settings.key, settings.passphrase)
    method = scheme_of_key(key.scheme, settings.scheme)
    test = "reserve" if settings.reserve else "verify"
    suspect = open_suspect(settings, settings.labels_only, settings.mapping, adapts=True)
    probes = add_decoys(suspect, settings, key, test)
    plan = Plan(settings.stop_early, settings.reserve, probes)
    with keeping_answers(suspect, key, settings.ledger, test):
        return verdict(method, key, suspect, [plan], key.slots, settings.alpha)


def open_suspect(
    settings: Querying,
    labels_only: bool,
    mapping: Sequence[int | None] | None = None,
    *,
    adapts: bool = False,
) -> Suspect:
    # A thief must not escape a verdict by dressing up the scores, or by changing the image size.
    opened = replace(as_classifier(settings.model, settings.device), resize=True)
    if mapping is None:  # a list of names could be ordered to suit the coins
        opened = replace(opened, spec=opened.spec.model_copy(update={"class_names": None}))
    paired = None if mapping is None else checked_mapping(mapping)
    return Suspect(
        opened, labels_only, paired, settings.send_private, queries=settings.queries, adapts=adapts
    )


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
    model = suspect.model
    reruns = Reruns(key, model.runtime.address)
    found = trace(method, key, suspect, plans, slots, alpha * reruns.share_of_next(), tries)
    found, earlier = reruns.charge(found, alpha)
    matches, finding = found.matches(alpha), found.finding
    names = {slot: key.holders[slot].name for slot in matches if slot in key.holders}
    notes = [*(() if matches else finding.excuses), *key_notes(found, key)]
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
    if earlier:
        notes.append(f"p allows for this machine's earlier tests of the URL: {earlier:,}")
    if suspect.client.reused:
        notes.append(
            f"{suspect.client.reused:,} answers came from the ledger, and were not asked again"
        )
    if suspect.mapping is not None:
        notes.append(_MAPPING_NOTE)
    return VerifyResult(
        match=bool(matches),
        log10_p=found.log10_p,
        alpha=alpha,
        queries=suspect.client.queries,
        refused=suspect.refused,
        recipient=names.get(matches[0]) if matches else None,
        recipients=tuple(names.values()),
        slots=len(slots),
        scheme=key.scheme,
        coins=found.coins,
        score=found.score,
        score_name=method.score_name,
        used_scores=finding.used_scores,
        mapping=suspect.mapping or finding.mapping,
        mapping_by="procedure" if suspect.mapping is None else "owner",
        suspect_classes=tuple(suspect.names),
        convention=convention_of(model.spec) | suspect.convention,
        convention_by="procedure" if suspect.convention else "given",
        server_crop=suspect.server_crop,
        reserve=finding.first_coin > 0,
        stopped_early=found.stopped_early,
        decoys=suspect.decoys_sent,
        spread=found.spread,
        key_id=key.id,
        suspect=model.runtime.address or (model.files[-1].name if model.files else None),
        suspect_sha256=model.runtime.sha256,
        notes=tuple(notes),
    )


def key_notes(found: Trace, key: Key) -> list[str]:
    return [UNPROVED_NOTE] if found.log10_p is None else [_SEEDED_NOTE] * key.seeded
