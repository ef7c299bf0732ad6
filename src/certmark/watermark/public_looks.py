"""The tests that send no private image: of the memorised coins, and of the learnt ones.

Nothing here is given the coins. Each look weighs all the answers afresh.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from certmark.data.images import Images, Indices, to_levels
from certmark.data.views import Views
from certmark.errors import InputError
from certmark.models.answers import REFUSED
from certmark.models.last_layer import Table
from certmark.randomness import derive_seed, digest
from certmark.watermark import learnt, patterns
from certmark.watermark.adapting import MOST_CONTROLS
from certmark.watermark.alignment import unmoved
from certmark.watermark.key import Arrays
from certmark.watermark.learnt import PROBES, Learnt
from certmark.watermark.parts import Parts, class_names_of, has_probes
from certmark.watermark.patterns import Patterns
from certmark.watermark.scheme import Finding, Plan, staged
from certmark.watermark.suspect import Levels, Suspect

_FIRST_PATTERNS = 48
_CONTRASTS = 1, 0.65, 0.85  # of each view: a model that was tuned hard overreacts to the patterns
VIEWS = len(_CONTRASTS)
_LEARNT_STAGES = 4
_AT_ONCE = 256
_FEWEST_PICTURES = 50
_LEAST_RIGHT = 0.8  # chance alone can pair half of the pilots, or of a copy's answers on drawings


@dataclass(frozen=True)
class PatternTest:
    """Every pattern is sent once, in doubling stages, and then all again in other views."""

    patterns: Patterns
    plan: Plan

    @cached_property
    def _coins(self) -> Indices:
        own = self.patterns
        start, count = (own.coins, own.reserve) if self.plan.reserve else (0, own.coins)
        return own.pilots + start + np.arange(count)

    @property
    def sizes(self) -> list[int]:
        pilots, coins = self.patterns.pilots, len(self._coins)
        doubling = (_FIRST_PATTERNS << each for each in range(coins.bit_length()))
        first = [pilots + each for each in doubling if self.plan.fewest_coins <= each < coins]
        return first + [(1 + view) * (pilots + coins) for view in range(VIEWS)]

    @cached_property
    def _asked(self) -> Indices:
        return np.tile(np.append(np.arange(self.patterns.pilots), self._coins), VIEWS)

    def probes(self, start: int, end: int) -> Levels:
        seed = derive_seed(self.patterns.cycles.tobytes(), self.plan.check, self.plan.reserve)
        jitter = np.random.default_rng(seed).uniform(-1, 1, (len(self._asked), 3))
        contrasts = np.repeat(_CONTRASTS, len(jitter) // VIEWS)[start:end]
        # Half of the range that was trained on, which leaves the rest for a thief's own changes.
        return to_levels(
            self.patterns.draw(self._asked[start:end], jitter[start:end] / 2, contrasts)
        )

    def controls(self) -> tuple[Levels, Indices]:
        pilots = self.patterns.pilots
        return self.probes(0, pilots), self.patterns.targets[:pilots, 0]

    def finding(self, suspect: Suspect, sent: int) -> Finding:
        coins = self._coins[: sent - self.patterns.pilots]
        answers, asked = suspect.latest(sent), self._asked[:sent]
        statistics = self.patterns.weigh(answers, asked, coins)
        answered = np.isin(coins, asked[answers.labels != REFUSED])
        return Finding(
            statistics=tuple(statistics),
            guesses=np.where(answered, np.sign(statistics[-1]), np.nan),
            used_scores=answers.logits is not None,
            first_coin=patterns.FIRST_COIN + int(coins[0]) - self.patterns.pilots,
        )


@dataclass(frozen=True)
class LearntTest:
    arrays: Arrays
    plan: Plan

    def serves(self, arrays: Arrays, plan: Plan) -> bool:
        ours, theirs = ((e.check, e.images and e.images.fingerprint) for e in (self.plan, plan))
        return arrays is self.arrays and ours == theirs

    @cached_property
    def _learnt(self) -> Learnt:
        held = Learnt.of(self.arrays)
        assert held is not None
        return held

    @cached_property
    def _views(self) -> Images:
        pictures = self.plan.images or Images.of(self._learnt.pictures)
        if self.plan.images is not None and len(pictures) < _FEWEST_PICTURES:
            raise InputError(f"--images needs at least {_FEWEST_PICTURES} images that may be sent")
        seed = digest(self._learnt.projection.tobytes())
        return Images.of(Views(pictures, self._learnt.shape, PROBES, seed, self.plan.check))

    @property
    def sizes(self) -> list[int]:
        return [len(self._views) >> each for each in reversed(range(_LEARNT_STAGES))]

    def probes(self, start: int, end: int) -> Levels:
        return self._views.pixels[np.arange(start, end)]

    @cached_property
    def _known(self) -> list[Table]:
        return []

    def _features(self, count: int) -> Table:
        """The unmarked model's, on the first probes."""
        if (done := sum(map(len, self._known))) < count:
            self._known.append(self._learnt.layer.features(self._views.subset(slice(done, count))))
        return np.concatenate(self._known)[:count]

    def controls(self) -> tuple[Levels, Indices]:
        """The probes that the unmarked model is surest of."""
        logits = self._learnt.layer.logits(self._features(self.sizes[0]))
        ranked = np.sort(logits)
        surest = np.argsort(ranked[:, -2] - ranked[:, -1], kind="stable")[:MOST_CONTROLS]
        return self._views.pixels[surest], logits[surest].argmax(1)

    def finding(self, suspect: Suspect, sent: int) -> Finding:
        own, features, answers = self._learnt, self._features(sent), suspect.latest(sent)
        count = max(answers.width, int(answers.labels.max()) + 1)
        classes = unmoved(count, len(own.codes), suspect.names, class_names_of(self.arrays))
        parts = Parts.of(self.arrays) if has_probes(self.arrays) else None
        # A key with broad coins has no other offsets, so those are looked for on these probes.
        if parts and (broad := parts.broad):
            components = broad.components(self._views.subset(slice(sent)), features)
            compared = replace(own, codes=broad.codes).compare(answers, features, classes)
            basis = broad.basis.reshape(broad.coins, -1)
            statistics = [basis @ each.follows(components).ravel() for each in compared]
            statistics = statistics or [np.zeros(broad.coins)]
            first_coin = parts.single.coins
        else:
            statistics, first_coin = own.weigh(answers, features, classes), learnt.FIRST_COIN
        return Finding(
            statistics=tuple(statistics),
            guesses=np.sign(statistics[-1]),
            used_scores=answers.logits is not None,
            first_coin=first_coin,
        )


PublicTest = PatternTest | LearntTest


def take_public_looks(
    test: PublicTest, suspect: Suspect, plan: Plan, controls: PublicTest
) -> Iterator[Finding]:
    stages = staged(test.sizes, plan, lambda size: size)
    suspect.planned += stages[-1][0]

    def send() -> Iterator[Finding]:
        if suspect.adapts:
            suspect.adapt(*controls.controls(), public=True, least_right=_LEAST_RIGHT)
        sent = 0
        for size, share in stages:
            for start in range(sent, size, _AT_ONCE):
                suspect.ask(test.probes(start, min(size, start + _AT_ONCE)), public=True)
            sent = size
            yield replace(test.finding(suspect, size), share=share)

    return send()
