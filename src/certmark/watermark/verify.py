"""`verify`: does a suspect depend on a key's coins, and on whose copy of them?"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from certmark.errors import CertmarkError, InputError
from certmark.files import cache_folder, check_output, locked
from certmark.models.classifier import Classifier
from certmark.models.conventions import Convention, as_flags, convention_of
from certmark.models.loading import ModelLike, as_classifier
from certmark.models.runtimes.bare_weights import BareWeights
from certmark.randomness import digest
from certmark.settings import files_named, job
from certmark.settings.watermark import Querying, VerifySettings
from certmark.stats.signs import Spread
from certmark.watermark.alignment import ClassMap, checked_mapping
from certmark.watermark.key import Key
from certmark.watermark.key_file import open_key
from certmark.watermark.parts import has_probes, has_weight_coins, require_answers, shows_in_answers
from certmark.watermark.planning import plan_of, telling_probes
from certmark.watermark.reruns import Reruns
from certmark.watermark.scheme import Plan, Scheme
from certmark.watermark.schemes import scheme_of_key
from certmark.watermark.suspect import Suspect
from certmark.watermark.tracing import (
    SCORE_NAMES,
    Evidence,
    Trace,
    trace_looks,
    trace_weights,
)
from certmark.watermark.transcript import Recorded

if TYPE_CHECKING:
    from certmark.exhibits.writing import Examiner
    from certmark.settings.claims import JudgeSettings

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
    """The log10 of the p-value, rounded up. It already allows for all the recipients and kinds of
    coin. None if the scheme has no proved error rate."""
    evidence: tuple[Evidence, ...]
    """Each `kind` of coin that was tested, with its `log10_p`. The smallest is the verdict's."""
    alpha: float
    queries: int
    refused: int
    """How many images the suspect would not answer. They count as no evidence either way."""
    recipient: str | None
    """The customer whose copy matches best. None if there is no match, or if the best match is the
    owner's own copy."""
    recipients: tuple[str, ...]
    """Every customer whose copy matches: first by the weights, and then by the answers."""
    slots: int
    """How many copies share α: the owner's, and one for each name in the key."""
    scheme: str
    coins: int
    score: float | None
    score_name: str
    used_scores: bool
    mapping: ClassMap | None
    """The marked model's class for each of the suspect's. None if they are in the same order."""
    mapping_by: Literal["procedure", "owner"]
    suspect_classes: tuple[str, ...]
    """The suspect's class names in the order of `mapping`, if it answers by name."""
    convention: Convention
    """The pixel scale, mean, deviation and order of colours with which images were sent."""
    convention_by: Literal["given", "procedure"]
    server_crop: float | None
    """The central share of a picture that a server was found to keep. The images were padded to
    suit it."""
    reserve: bool
    """Whether the p-value comes from the coins that were kept back."""
    stopped_early: bool
    decoys: int
    spread: Spread | None
    key_id: str
    suspect: str | None
    suspect_sha256: str | None
    notes: tuple[str, ...]
    time: str | None = field(default=None, compare=False)
    """When the test ended, in UTC."""
    exhibit: Path | None = None


@job(VerifySettings)
def verify(settings: VerifySettings) -> VerifyResult:
    """Test whether a suspect model carries the watermark of a key, and whose copy it comes from.

    A model that owes nothing to the watermark matches with probability at most `alpha`. An exact
    sign test takes the place of the t-test of Ren et al. (2026). A match shows that the suspect
    depends on the key's secret bits, and not how that came about.

    The suspect is asked about the key's test images, as many as `queries` allows. If it is a file
    or a module, its weights are tested too, even if it cannot be run. A URL is sent no private
    image unless you give `send_private`.

    With `exhibit`, the verdict, the answers and the report are written as one file, signed with
    `identity`, which `check_exhibit` checks.
    """
    examiner = examiner_of(settings)
    key = open_key(settings.key, settings.passphrase)
    method = scheme_of_key(key.scheme, settings.scheme)
    suspect = open_suspect(
        settings,
        settings.labels_only,
        settings.mapping,
        key=key,
        queries_only=settings.asks_only,
        recorded=bool(examiner),
    )
    suspect.adapts, plans = True, plans_of(settings, method, key, suspect)
    with keeping_answers(suspect, key, settings, _test_name(settings)):
        result = verdict(method, key, suspect, plans, key.slots, settings.alpha)
        if examiner is None:
            return result
        written = examiner.write(result, key, suspect, plans, white_box=method.white_box)
        return replace(result, exhibit=written)


def examiner_of(settings: "VerifySettings | JudgeSettings") -> "Examiner | None":
    if settings.exhibit is None:
        return None
    from certmark.exhibits.writing import Examiner  # it imports this file

    return Examiner.of(settings)


def _test_name(settings: VerifySettings) -> str:
    return "reserve" if settings.reserve else "verify"


def plans_of(settings: VerifySettings, method: Scheme, key: Key, suspect: Suspect) -> list[Plan]:
    if not suspect.can_be_asked(key.arrays):
        return []
    plan = plan_of(settings, key, suspect, _test_name(settings))
    plan = replace(plan, stop_early=settings.stop_early, reserve=settings.reserve)
    return method.plans(key.arrays, suspect, plan)


def open_suspect(
    settings: Querying,
    labels_only: bool,
    mapping: Sequence[int | None] | None = None,
    *,
    key: Key | None = None,
    queries_only: bool = False,
    recorded: bool = False,
) -> Suspect:
    """Its weights will be read if it shows them, and the `key` has coins there."""
    model, reads_weights = None, False
    if key and has_weight_coins(key.arrays):
        if not (queries_only or labels_only):
            model, reads_weights = with_any_weights(settings.model, settings.device)
        if not reads_weights:
            require_answers(key.arrays)
    # A thief must not escape a verdict by dressing up the scores, or by changing the image size.
    opened = replace(model or as_classifier(settings.model, settings.device), resize=True)
    if mapping is None:  # a list of names could be ordered to suit the coins
        opened = replace(opened, spec=opened.spec.model_copy(update={"class_names": None}))
    paired = None if mapping is None else checked_mapping(mapping)
    kind = partial(Recorded, secret=key.secret) if key and recorded else Suspect
    address = opened.runtime.address
    return kind(
        opened,
        labels_only,
        paired,
        settings.send_private,
        queries=settings.queries,
        reads_weights=reads_weights,
        reruns=Reruns.of(key, address) if key and address else Reruns(),
    )


def with_any_weights(given: ModelLike, device: str) -> tuple[Classifier, bool]:
    """The model, even if it cannot be run, and whether it shows its weights."""
    from certmark.models.weight_tensors import shows_weights, tensors_in_file

    try:
        model = as_classifier(given, device)
    except InputError as obstacle:
        path = next(map(Path, files_named(given)), None)
        with suppress(InputError):
            if path and tensors_in_file(path):
                return Classifier(BareWeights(path, obstacle), files=(path,)), True
        raise
    return model, shows_weights(model)


@contextmanager
def keeping_answers(suspect: Suspect, key: Key, settings: Querying, test: str) -> Iterator[None]:
    """An endpoint's answers outlast a broken run. By default they go when the test is over."""
    model, ledger, check = suspect.model, settings.ledger, settings.check
    if ledger is None and model.runtime.address is None:
        yield
        return
    # A ledger sends some old images again, which must not be private, or an earlier check's.
    apart = " public" * (not suspect.may_see_private) + f" check {check}" * (check > 1)
    name = digest(key.id, model.identity or "", test + apart)[:8].hex()
    path = check_output(ledger or cache_folder() / f"verify-{name}.ledger", inputs=model.files)
    with locked(path, wait=True):  # also while it is deleted
        with suspect.client.keeping(path, apart=apart):
            suspect.client.follow(test + apart, key.id)
            suspect.telling = telling_probes(key.arrays, suspect.may_see_private, check)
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
    done, notes = _gather(method, key, suspect, plans, slots, alpha, tries)
    model, traces = suspect.model, [each for _, each in done]
    ranked = sorted(done, key=lambda each: each[1].log10_p or 0)
    (best_plan, best), asked = ranked[0], [each for each in ranked if each[0].kind != "weights"]
    plan, found = (asked or ranked)[0]
    # Weights first: copies that start from one trained mark all have the owner's answers.
    in_order = traces[: suspect.reads_weights] + [each for _, each in asked]
    matches = list(dict.fromkeys(slot for each in in_order for slot in each.matches(alpha)))
    names = {slot: key.holders[slot].name for slot in matches if slot in key.holders}
    excuses = list(dict.fromkeys(excuse for each in traces for excuse in each.finding.excuses))
    least = {each.kind: its.log10_p for each, its in reversed(ranked)}
    if any(each.kind == "learnt" and each.images is None for each in plans):
        excuses.append("a distilled copy shows most on images of the task; give some as --images")
    if has_probes(key.arrays) and not suspect.may_see_private:
        excuses.append("the key's private probes were not sent; --send-private adds them")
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
            Evidence(kind, p)
            for kind in dict.fromkeys(each.kind for each, _ in done)
            if (p := least[kind]) is not None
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
        score_name=SCORE_NAMES.get(plan.kind, method.score_name),
        used_scores=suspect.gave_scores and any(each.finding.used_scores for each in traces),
        mapping=suspect.mapping or next(filter(None, (e.finding.mapping for e in traces)), None),
        mapping_by="procedure" if suspect.mapping is None else "owner",
        suspect_classes=tuple(suspect.names),
        convention=convention_of(model.spec) | suspect.convention,
        convention_by="procedure" if suspect.convention else "given",
        server_crop=suspect.server_crop,
        reserve=best_plan.reserve,
        stopped_early=any(each.stopped_early for each in traces),
        decoys=suspect.decoys_sent,
        spread=best.spread,
        key_id=key.id,
        suspect=suspect.name,
        suspect_sha256=model.runtime.sha256,
        notes=tuple(notes),
        time=datetime.now(UTC).isoformat(timespec="seconds"),
    )


def _gather(
    method: Scheme,
    key: Key,
    suspect: Suspect,
    plans: Sequence[Plan],
    slots: range,
    alpha: float,
    tries: int,
) -> tuple[list[tuple[Plan, Trace]], list[str]]:
    """The tests share α equally. Which are run is settled before any meets the coins."""
    model, done, notes = suspect.model, list[tuple[Plan, Trace]](), list[str]()
    tries *= len(plans) + suspect.reads_weights
    if suspect.reads_weights:
        done.append((Plan(kind="weights"), trace_weights(key, model, slots, tries)))
    if not plans and shows_in_answers(key.arrays):
        notes.append(f"only the weights were read: {model.runtime.obstacle}")
    reruns, asked = suspect.reruns, list[tuple[Plan, Trace]]()
    level, errors = alpha * reruns.share_of_next(), list[CertmarkError]()
    tests = [(each, method.looks(key.arrays, suspect, each)) for each in plans]
    for plan, looks in tests:
        try:
            found = trace_looks(key, plan, looks, slots, level, tries * plan.check**2)
        except CertmarkError as error:
            errors.append(error)
            notes.append(f"the {plan.kind} coins could not be tested: {error}")
            if isinstance(error, InputError):
                break
            continue  # a suspect may refuse one kind of probe, and not the next
        if stops := plan.stop_early and bool(found.matches(level)):
            found = replace(found, stopped_early=found.stopped_early or plan is not plans[-1])
        asked.append((plan, found))
        if stops:
            break
    charged = reruns.charge([found for _, found in asked], alpha)
    done += [(plan, found) for (plan, _), found in zip(asked, charged, strict=True)]
    if errors and not any(found.matches(alpha) for _, found in done):
        raise errors[0]
    if earlier := reruns.counted:
        notes.append(f"p allows for the earlier tests of the URL: {earlier:,}")
    return done, notes


def key_notes(found: Trace, key: Key) -> list[str]:
    return [UNPROVED_NOTE] if found.log10_p is None else [_SEEDED_NOTE] * key.seeded
