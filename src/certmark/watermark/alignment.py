"""Which of the marked model's classes each of a suspect's stands for.

It is worked out from the answers and from what the key fixed before the coins, so it is as
independent of the coins as the suspect is.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from certmark.data.images import Indices
from certmark.data.labels import MOST_CLASSES
from certmark.data.synonyms import name_key
from certmark.errors import InputError
from certmark.models.answers import REFUSED, Answers

ClassMap = tuple[int | None, ...]
"""For each of the suspect's classes, ours, or None."""

_NOBODY = -2
_CONTROL_VOTES = 4
_UNMOVED_VOTES = 1.5  # two classes change places for a control, but not for a stray probe


def unmoved(count: int, classes: int, theirs: Sequence[str], ours: Sequence[str]) -> ClassMap:
    """What holds if nothing was moved: the same name if it answers by name, else the number."""
    if not theirs:
        return tuple(number if number < classes else None for number in range(count))
    places = {str(number): number for number in range(classes)}
    places |= {name_key(name): place for place, name in enumerate(ours)}
    return tuple(places.get(name_key(name)) for name in theirs)


def align(labels: Indices, pairs: Indices, expected: ClassMap) -> ClassMap:
    """The one-to-one pairing that explains the most answers. Spare classes join their likest.

    `pairs` has the two classes that each image may be of, or a control's one class twice.
    """
    votes: Counter[tuple[int, int]] = Counter()
    for label, (first, second) in zip(labels.tolist(), pairs.tolist(), strict=True):
        for own in {first, second}:
            votes[label, own] += _CONTROL_VOTES if first == second else 1
    if not votes:
        return expected
    ours = np.unique(pairs)
    asked_about = set(ours.tolist())
    kept = [(at, own) for at, own in enumerate(expected) if own is not None and own in asked_about]
    theirs = np.unique([*labels, *(number for number, _ in kept)])
    table = np.zeros((len(theirs), len(ours)), np.float32)
    for (row, column), count in [*votes.items(), *((pair, _UNMOVED_VOTES) for pair in kept)]:
        table[theirs.searchsorted(row), ours.searchsorted(column)] += count

    chosen = table.argmax(1)
    rows, columns = linear_sum_assignment(table, maximize=True)
    supported = table[rows, columns] > 0
    chosen[rows[supported]] = columns[supported]
    found = dict(zip(theirs.tolist(), ours[chosen].tolist(), strict=True))
    return tuple(found.get(number, own) for number, own in enumerate(expected))


def checked_mapping(mapping: Sequence[int | None]) -> ClassMap:
    for each in mapping:
        if each is not None and not (each == int(each) and 0 <= each < MOST_CLASSES):
            raise InputError(f"--mapping takes class numbers from 0, not {each}")
    return tuple(None if each is None else int(each) for each in mapping)


def translate(answers: Answers, mapping: ClassMap, classes: int) -> Answers:
    """The answers in our classes. One of ours that the suspect lacks gets its lowest score."""
    # The last entry is the one that the label REFUSED picks.
    lookup, logits = np.array([*(_NOBODY if e is None else e for e in mapping), REFUSED]), None
    if answers.logits is not None:
        logits = answers.logits.min(1, keepdims=True).repeat(classes, 1)
        for column, own in zip(answers.logits.T, mapping, strict=False):
            if own is not None:
                np.maximum(logits[:, own], column, out=logits[:, own])
    return Answers(lookup[answers.labels], logits)
