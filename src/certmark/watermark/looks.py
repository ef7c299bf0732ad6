"""The test of the private coins: which probes are sent when, and what is made of the answers.

Nothing here is given the coins. Each look weighs all the answers afresh, since probes share coins.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from certmark.data.images import Indices
from certmark.data.labels import MOST_CLASSES
from certmark.errors import InputError
from certmark.models.accuracy import near_chance
from certmark.models.answers import REFUSED
from certmark.watermark.adapting import MOST_CONTROLS
from certmark.watermark.alignment import align, translate, unmoved
from certmark.watermark.evidence import label_margins, weigh
from certmark.watermark.parts import Parts
from certmark.watermark.scheme import Finding, Plan, staged
from certmark.watermark.suspect import Levels, Suspect

_FIRST_SINGLES = 48
_FIRST_CONTROLS = 24
_BROAD_LOOKS = 3
_LEAST_EXPLAINED = 0.5
_MOST_ALIASES = 3


class _Stage(NamedTuple):
    """How many probes of each kind have been sent by one look."""

    singles: int
    controls: int
    broad: int


def take_looks(parts: Parts, suspect: Suspect, plan: Plan) -> Iterator[Finding]:
    first_coin = sum(parts.coins[:2]) if plan.reserve else 0
    parts, kinds = _in_use(parts, plan)
    stages = staged(_stages(kinds, plan), plan, sum)
    suspect.planned += sum(stages[-1][0])
    return _send(stages, kinds, parts, suspect, first_coin)


def private_sizes(parts: Parts, plan: Plan) -> list[int]:
    return [sum(each) for each in _stages(_in_use(parts, plan)[1], plan)]


def _in_use(parts: Parts, plan: Plan) -> tuple[Parts, list[Levels]]:
    if plan.reserve and parts.reserve:
        parts = replace(parts, single=parts.reserve, broad=None)
    probes = parts.single
    return parts, [probes.images, probes.controls, (parts.broad or probes.first(0, 0)).images]


def _send(
    stages: list[tuple[_Stage, float]],
    kinds: list[Levels],
    parts: Parts,
    suspect: Suspect,
    first_coin: int,
) -> Iterator[Finding]:
    kind_sent = np.empty(0, np.int64)
    if suspect.adapts and (first := min(stages[0][0].controls, MOST_CONTROLS)):
        suspect.adapt(parts.single.controls[:first], parts.single.control_labels[:first])
        kind_sent = np.ones(first, np.int64)
    for stage, share in stages:
        new = [kinds[kind][(kind_sent == kind).sum() : end] for kind, end in enumerate(stage)]
        suspect.ask(np.concatenate(new))
        kind_sent = np.append(kind_sent, np.repeat(range(3), list(map(len, new))))
        shown = replace(
            parts,
            single=parts.single.first(stage.singles, stage.controls),
            broad=parts.broad.subset(slice(stage.broad)) if parts.broad and stage.broad else None,
        )
        yield replace(_finding(suspect, kind_sent, shown), share=share, first_coin=first_coin)


def _stages(kinds: list[Levels], plan: Plan) -> list[_Stage]:
    """Single coins come first, doubling: they need the fewest queries."""
    whole = _Stage(*map(len, kinds))
    stages, singles, controls = [], _FIRST_SINGLES, _FIRST_CONTROLS
    while singles < whole.singles:
        stages.append(_Stage(singles, min(controls, whole.controls), 0))
        singles, controls = 2 * singles, 3 * controls
    halvings = range(_BROAD_LOOKS - 1, -1, -1) if whole.broad else ()
    for broad in 0, *(whole.broad >> times for times in halvings):
        stages.append(_Stage(whole.singles, whole.controls, broad))
    return [e for e in stages if e.singles >= plan.fewest_coins or e.broad or e == whole]


def _finding(suspect: Suspect, kinds: Indices, parts: Parts) -> Finding:
    probes, offsets, names = parts.single, parts.broad, parts.class_names
    answers = suspect.latest(len(kinds))[kinds.argsort(kind="stable")]
    ours, count, controls = int(probes.classes[0]), probes.coins, len(probes.controls)
    pairs = [np.c_[probes.own, probes.rival], np.c_[probes.control_labels, probes.control_labels]]
    pairs += [offsets.pairs] if offsets else []
    answered = answers.labels != REFUSED
    seen, possible = answers.labels[answered], np.concatenate(pairs)[answered]
    theirs = len(suspect.names) or suspect.model.classes
    mapping, explained = None, len(seen)
    if suspect.mapping is None:
        width = max(min(theirs or 0, MOST_CLASSES), int(answers.labels.max()) + 1)
        mapping = align(seen, possible, unmoved(width, ours, suspect.names, names))
        answers = translate(answers, mapping, ours)
        explained = (answers.labels[answered, None] == possible).any(1).sum()
    elif max(each or 0 for each in suspect.mapping) >= ours:
        raise InputError(f"--mapping must name the marked model's classes, 0 to {ours - 1}")
    single, easy = answers[:count], answers[count : count + controls]

    excuses = []
    if theirs not in (None, ours) and not suspect.names:
        excuses.append(
            f"the suspect has {theirs} classes and the marked model {ours}: the private "
            "coins refer to those, so they show nothing of a model that was moved to other classes"
        )
    if (used := len(np.unique(seen))) > _MOST_ALIASES * ours:
        excuses.append(
            f"the suspect gave {used} different labels for {ours} classes; if several stand for "
            "one class, too few answers show which, and --mapping is needed"
        )
    named, given = np.where(easy.labels < 0, ours, easy.labels), easy.labels != REFUSED
    complaint = near_chance(named[given], probes.control_labels[given], ours)
    if complaint or explained < _LEAST_EXPLAINED * len(seen):
        how = f"on easy images {complaint}" if complaint else "the answers look like chance"
        excuses.append(f"the preprocessing or the class order may be wrong: {how}")
    guesses = label_margins(single.labels, probes.rival, probes.own)
    return Finding(
        statistics=tuple(weigh(single, probes, answers[count + controls :], offsets)),
        guesses=np.where(answered[:count], guesses, np.nan),
        used_scores=answers.logits is not None,
        excuses=tuple(excuses),
        mapping=None if mapping == tuple(range(len(mapping or ()))) else mapping,
    )
