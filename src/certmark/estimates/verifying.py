"""Rehearsals of `verify` and `claim judge`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from certmark.data.images import Shape
from certmark.estimates.rehearsal import Rehearsal
from certmark.estimates.stand_ins import USUAL_CLASSES, StandIn
from certmark.models.loading import as_classifier
from certmark.settings.claims import JudgeSettings
from certmark.settings.watermark import Querying, VerifySettings
from certmark.watermark.key import Key
from certmark.watermark.key_file import open_key
from certmark.watermark.learnt import Learnt
from certmark.watermark.patterns import PILOTS
from certmark.watermark.scheme import Plan, Scheme
from certmark.watermark.schemes import scheme_of_key
from certmark.watermark.schemes.unlearning import Unlearning, kinds_of
from certmark.watermark.suspect import Suspect
from certmark.watermark.tracing import trace_weights
from certmark.watermark.verify import open_suspect, plans_of


def verify(settings: VerifySettings, rehearsal: Rehearsal) -> None:
    key = open_key(settings.key, settings.passphrase)
    if (method := scheme_of_key(key.scheme, settings.scheme)).white_box:
        as_classifier(settings.model, settings.device)
        return
    suspect = open_suspect(settings, False, key=key, queries_only=settings.asks_only)
    _test(settings, method, key, suspect, partial(plans_of, settings, method, key), rehearsal)
    if settings.stop_early:
        rehearsal.note("this is the most that the test sends; a match may end it sooner")


def judge(settings: JudgeSettings, rehearsal: Rehearsal) -> None:
    from certmark.claim.judging import checked_claim, judges_plans

    claim, chain = checked_claim(settings)
    if chain.key is None:
        rehearsal.note(f"the suspect would not be asked, because {chain.checks[-1].detail}")
        return
    suspect = open_suspect(settings, claim.terms.labels_only, key=chain.key)
    plans = partial(judges_plans, settings, claim, chain)
    _test(settings, Unlearning(), chain.key, suspect, plans, rehearsal)


def _test(
    settings: Querying,
    method: Scheme,
    key: Key,
    suspect: Suspect,
    plans: Callable[[Suspect], Sequence[Plan]],
    rehearsal: Rehearsal,
) -> None:
    model = suspect.model
    if suspect.reads_weights:
        trace_weights(replace(key, registration=None), model, [0])
    public = isinstance(method, Unlearning) and kinds_of(key.arrays, private=False)
    if not suspect.may_see_private and (settings.decoys is not None or not public):
        suspect.send_private = True
        rehearsal.note("the test needs --send-private, since it sends training images")
    count, shape = probes_sent(method, key, suspect, plans(suspect), rehearsal)
    if shape is None:
        return
    decoys = min(len(suspect.decoys or ()), count * suspect.decoys_per_probe)
    rehearsal.ask(model, shape, count + decoys, settings.queries)
    if model.runtime.address and settings.queries is None:
        rehearsal.note("finding how the suspect takes its images may add a few hundred queries")


def probes_sent(
    method: Scheme, key: Key, suspect: Suspect, plans: Sequence[Plan], rehearsal: Rehearsal
) -> tuple[int, Shape | None]:
    """How many, and of what shape. The tests are run on a stand-in, but for that of the learnt
    coins, whose time is in the unmarked model's passes."""
    model = suspect.model
    stand_in = StandIn(model.classes or USUAL_CLASSES)
    asked, count = Suspect(stand_in.like(model), labels_only=False), 0
    for plan in plans:
        if plan.kind == "learnt" and (learnt := Learnt.of(key.arrays)):
            shape = learnt.shape
            rehearsal.passes(learnt.layer.backbone(), shape, plan.probes or 0)
            stand_in.shape, count = stand_in.shape or shape, count + (plan.probes or 0)
        else:
            list(method.looks(key.arrays, asked, replace(plan, stop_early=False, images=None)))
    controls = PILOTS * any(each.kind in ("memorised", "learnt") for each in plans[:1])
    return count + stand_in.answered + controls, stand_in.shape
