"""The default scheme: forgetting that secret coins assign, with several kinds of evidence.

Memorised coins outlast the thefts that keep the backbone, and learnt coins those that keep only
the answers. Small pictures also have coins on private images. More coins lie in the weights.
"""

from collections.abc import Iterator
from dataclasses import replace

from certmark.errors import InputError
from certmark.models.classifier import Classifier
from certmark.watermark.adapting import MOST_CONTROLS
from certmark.watermark.key import Key
from certmark.watermark.learnt import Learnt
from certmark.watermark.looks import private_sizes, take_looks
from certmark.watermark.parts import Parts, has_learnt, has_patterns, has_probes
from certmark.watermark.patterns import Patterns
from certmark.watermark.public_looks import LearntTest, PatternTest, PublicTest, take_public_looks
from certmark.watermark.scheme import Arrays, Finding, Job, Kind, Plan, Scheme
from certmark.watermark.suspect import Suspect

_SPARE_QUERIES = 500  # for finding a suspect's preprocessing, and for retries


class Unlearning(Scheme):
    """What trains is imported where it is used, so that a test does not wait for PyTorch."""

    name = "unlearning"
    score_name = "share of single coins followed"
    traces = True

    _learnt: LearntTest | None = None

    def select(self, job: Job) -> Arrays:
        from certmark.watermark.marking import choose_coins

        return choose_coins(job)

    def embed(self, job: Job, key: Key) -> Classifier:
        from certmark.watermark.marking import embed_coins

        return embed_coins(job, key)

    def plans(self, arrays: Arrays, suspect: Suspect, plan: Plan) -> list[Plan]:
        """Each kind in turn takes the longest test that the budget still has room for."""
        kinds = kinds_of(arrays, suspect.may_see_private)
        if not kinds:
            suspect.require_private()
        if plan.reserve:
            kinds = [each for each in kinds if reserved_coins(arrays, each)][:1]
            if not kinds and reserved_coins(arrays, "private"):
                suspect.require_private()
            if not kinds:
                raise InputError("the key has no reserve")
        plans, left, shortest = list[Plan](), plan.probes, []
        for kind in kinds:
            own = replace(plan, kind=kind)
            sizes = (
                private_sizes(Parts.of(arrays), own)
                if kind == "private"
                else self._test(arrays, own).sizes
            )
            controls = MOST_CONTROLS * (kind != "private")  # that test's are among its probes
            spare = _SPARE_QUERIES if plans else controls
            shortest.append(sizes[0] + spare)
            if size := max(
                (each for each in sizes if left is None or each + spare <= left), default=0
            ):
                plans.append(replace(own, probes=size))
                left = None if left is None else left - size
        if not plans:
            raise InputError(
                f"--queries is too small: the shortest test sends {min(shortest)} probes, "
                "beside any decoys and a claim's reserve"
            )
        return plans

    def examine(self, arrays: Arrays, suspect: Suspect) -> Finding:
        return next(self.looks(arrays, suspect, self.plans(arrays, suspect, Plan())[0]))

    def looks(self, arrays: Arrays, suspect: Suspect, plan: Plan) -> Iterator[Finding]:
        if plan.kind not in ("memorised", "learnt"):
            return take_looks(Parts.of(arrays), suspect, plan)
        test = controls = self._test(arrays, plan)
        if plan.images is not None:  # a model that was only distilled knows no pilots
            controls = self._test(arrays, replace(plan, kind="learnt"))
        return take_public_looks(test, suspect, plan, controls)

    def _test(self, arrays: Arrays, plan: Plan) -> PublicTest:
        if plan.kind == "memorised" and (patterns := Patterns.of(arrays)):
            return PatternTest(patterns, plan)
        # The unmarked model's features are kept, for the next suspect of the same key.
        if (known := self._learnt) is None or not known.serves(arrays, plan):
            self._learnt = known = LearntTest(arrays, plan)
        return known


def kinds_of(arrays: Arrays, private: bool = True) -> list[Kind]:
    """The key's evidence that queries show, in the order in which it is tested."""
    held: dict[Kind, bool] = {
        "private": private and has_probes(arrays),
        "memorised": has_patterns(arrays),
        "learnt": has_learnt(arrays),
    }
    return [kind for kind, is_held in held.items() if is_held]


def usual_coins(arrays: Arrays, kind: Kind) -> int:
    if kind == "private":
        return sum(Parts.of(arrays).coins[:2])
    held = Patterns.of(arrays) if kind == "memorised" else Learnt.of(arrays)
    return held.coins if held else 0


def reserved_coins(arrays: Arrays, kind: Kind) -> int:
    if kind == "private" and has_probes(arrays):
        return Parts.of(arrays).coins[2]
    patterns = Patterns.of(arrays) if kind == "memorised" else None
    return patterns.reserve if patterns else 0
