"""The default scheme's test: which probes are sent when, and what is made of the answers so far.

Nothing here is given the coins. Each look weighs all the answers afresh, since probes share coins.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from certmark.data.images import Indices
from certmark.data.labels import MOST_CLASSES
from certmark.errors import InputError
from certmark.models.accuracy import near_chance
from certmark.watermark.alignment import Sighting, align, translate, unmoved
from certmark.watermark.evidence import leanings, weigh
from certmark.watermark.field import Field
from certmark.watermark.probes import RESERVE, Probes
from certmark.watermark.scheme import Arrays, Finding, Plan
from certmark.watermark.suspect import Suspect

_FIRST_SINGLES = 48
_FIRST_CONTROLS = 24
_FIELD_LOOKS = 3
_LEAST_EXPLAINED = 0.5
_MOST_ALIASES = 3


@dataclass(frozen=True)
class _Stage:
    """How many probes of each kind have been sent by one look."""

    singles: int
    controls: int
    broad: int

    @property
    def size(self) -> int:
        return self.singles + self.controls + self.broad


def take_looks(arrays: Arrays, suspect: Suspect, plan: Plan) -> Iterator[Finding]:
    """A plan that cannot be followed is refused at once, before the first look is asked for."""
    probes, field, first_coin = Probes.among(arrays), Field.among(arrays), 0
    if plan.reserve:
        if f"{RESERVE}images" not in arrays:
            raise InputError("the key has no reserve")
        first_coin = len(probes.own) + (field.coins if field else 0)
        probes, field = Probes.among(arrays, RESERVE), None
    names = json.loads(arrays["class_names"].tobytes()) if "class_names" in arrays else []
    whole = _Stage(len(probes.own), len(probes.controls), len(field.images) if field else 0)
    stages = _stages(whole, plan)
    return _send(stages, probes, field, names, suspect, first_coin)


def _send(
    stages: list[_Stage],
    probes: Probes,
    field: Field | None,
    names: list[str],
    suspect: Suspect,
    first_coin: int,
) -> Iterator[Finding]:
    kinds = [probes.images, probes.controls, field.images if field else probes.images[:0]]
    kind_sent = np.empty(0, np.int64)
    for stage in stages:
        wanted = stage.singles, stage.controls, stage.broad
        new = [kinds[kind][(kind_sent == kind).sum() : end] for kind, end in enumerate(wanted)]
        suspect.ask(np.concatenate(new))
        kind_sent = np.append(kind_sent, np.repeat(range(3), list(map(len, new))))
        part = field.first(stage.broad) if field and stage.broad else None
        # Half of α is kept for the last look, where a worn mark needs it.
        share = 1 if len(stages) == 1 else 0.5 if stage is stages[-1] else 0.5 / (len(stages) - 1)
        shown = probes.first(stage.singles, stage.controls)
        yield _finding(suspect, kind_sent, shown, part, names, share, first_coin)


def _stages(whole: _Stage, plan: Plan) -> list[_Stage]:
    """Single coins come first, doubling: they need the fewest queries."""
    stages, singles, controls = [], _FIRST_SINGLES, _FIRST_CONTROLS
    while singles < whole.singles:
        stages.append(_Stage(singles, min(controls, whole.controls), 0))
        singles, controls = 2 * singles, 3 * controls
    halvings = range(_FIELD_LOOKS - 1, -1, -1) if whole.broad else ()
    for broad in 0, *(whole.broad >> times for times in halvings):
        stages.append(_Stage(whole.singles, whole.controls, broad))
    stages = [e for e in stages if e.singles >= plan.fewest_coins or e.broad or e == whole]
    affordable = [each for each in stages if plan.probes is None or each.size <= plan.probes]
    if not affordable:
        raise InputError(
            f"--queries is too small: the shortest test sends {stages[0].size} probes, "
            "beside any decoys and a claim's reserve"
        )
    return affordable if plan.stop_early else affordable[-1:]


def _finding(
    suspect: Suspect,
    kinds: Indices,
    probes: Probes,
    field: Field | None,
    names: list[str],
    share: float,
    first_coin: int,
) -> Finding:
    answers = suspect.latest(len(kinds))[kinds.argsort(kind="stable")]
    ours, count, controls = int(probes.classes[0]), len(probes.own), len(probes.controls)
    pairs = [np.c_[probes.own, probes.rival], np.c_[probes.control_labels, probes.control_labels]]
    seen = Sighting(answers.labels, np.concatenate([*pairs, *([field.pairs] if field else [])]))
    theirs = len(suspect.names) or suspect.model.classes
    mapping, explained = None, 1.0
    if suspect.mapping is None:
        width = max(min(theirs or 0, MOST_CLASSES), int(answers.labels.max()) + 1)
        mapping = align(seen, unmoved(width, ours, suspect.names, names))
        answers, explained = translate(answers, mapping, ours), seen.share_explained(mapping)
    elif max(each or 0 for each in suspect.mapping) >= ours:
        raise InputError(f"--mapping must name the marked model's classes, 0 to {ours - 1}")
    single, easy = answers[:count], answers[count : count + controls]

    excuses = []
    if theirs not in (None, ours) and not suspect.names:
        excuses.append(
            f"the suspect has {theirs} classes and the marked model {ours}: the coins refer to "
            "those, so nothing can be shown about a model that was moved to other classes"
        )
    if (used := len(np.unique(seen.labels))) > _MOST_ALIASES * ours:
        excuses.append(
            f"the suspect gave {used} different labels for {ours} classes; if several stand for "
            "one class, too few answers show which, and --mapping is needed"
        )
    named = np.where(easy.labels < 0, ours, easy.labels)
    complaint = near_chance(named, probes.control_labels, ours)
    if complaint or explained < _LEAST_EXPLAINED:
        how = f"on easy images {complaint}" if complaint else "the answers look like chance"
        excuses.append(f"the preprocessing or the class order may be wrong: {how}")
    return Finding(
        statistics=tuple(weigh(single, probes, answers[count + controls :], field)),
        guesses=leanings(single.labels, probes.rival, probes.own).astype(np.int64),
        used_scores=answers.logits is not None,
        excuses=tuple(excuses),
        mapping=None if mapping == tuple(range(len(mapping or ()))) else mapping,
        share=share,
        first_coin=first_coin,
    )
