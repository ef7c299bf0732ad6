"""Making a marked copy, with training or without, and measuring what it cost."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from certmark.data.images import Images, Indices, Shape
from certmark.data.loading import FOR_TESTING, DataSource
from certmark.data.sampling import limited
from certmark.errors import InputError
from certmark.models.accuracy import accuracy
from certmark.models.classifier import Classifier
from certmark.models.client import Client
from certmark.settings.watermark import MarkSettings, Querying
from certmark.training.trainer import Trainer
from certmark.watermark.cost import Costs, part_way
from certmark.watermark.in_weights import coins_carried, with_coins
from certmark.watermark.key import Arrays, Key
from certmark.watermark.outlook import IN_THE_FILE, outlook
from certmark.watermark.parts import has_patterns, has_weight_coins, shows_in_answers
from certmark.watermark.preparing import prepare, untrained_arrays
from certmark.watermark.scheme import USUAL_LOSS, Kind, Plan, Scheme
from certmark.watermark.schemes.unlearning import kinds_of, reserved_coins
from certmark.watermark.tracing import Evidence, Trace, trace, trace_weights
from certmark.watermark.tuning import allowed_errors
from certmark.watermark.verify import open_suspect

_MOST_IMAGES, _MOST_PIXELS = 2000, 2**24  # 111 photos, so that a copy takes seconds
_STRENGTHS = 1, 0.5, 0.25

_SHARES = 1, 0.9, 0.8, 0.7, 0.6, 0.45, 0.3
_FAINTEST = *_STRENGTHS, 0.1
LEARNT_PROBES, _FAINT_LOG10_P = 500, -6


@dataclass(frozen=True)
class Checked:
    """A finished copy, and what was found of it."""

    model: Classifier
    kind: Kind
    found: Trace
    """From its answers, or from its weights if those cannot show it."""
    failure: str | None
    figures: dict[str, Any]
    """Fields of `MarkResult`."""
    notes: tuple[str, ...]


def _weakness(found: Trace, needed: float, cure: str) -> str | None:
    if found.log10_p is None or found.log10_p <= needed:
        return None
    return f"the mark did not take (p = 1e{math.ceil(found.log10_p)}): {cure}"


def _strongest(traces: dict[Kind, Trace], key: Key) -> Kind:
    """Beside patterns, the learnt coins are read on the owner's images, as a URL's are not."""
    usual = (each for each in traces if each != "learnt" or not has_patterns(key.arrays))
    return min(usual, key=lambda each: traces[each].log10_p or 0)


class TrainedCopy:
    """One that is made with images, so that queries show its mark."""

    def __init__(
        self,
        method: Scheme,
        settings: MarkSettings,
        original: Classifier,
        source: DataSource,
        trainer: Trainer,
    ) -> None:
        self._method = method
        self._job, self._held_out = prepare(settings, original, source, trainer)
        self.depends_on = self._job.training
        self.shape: Shape | None = self._job.images.shape

    def select(self) -> Arrays:
        return self._method.select(self._job)

    def outlook(self, key: Key) -> str | None:
        return None

    def embed(self, key: Key) -> Classifier:
        return self._method.embed(self._job, key)

    def check(self, marked: Classifier, key: Key, needed: float) -> Checked:
        return self._checked(marked, key, needed, *self._cost(marked))

    def _checked(
        self, marked: Classifier, key: Key, needed: float, cost: float, answers: Indices
    ) -> Checked:
        job, traces = self._job, self._examine(marked, key)
        kind = _strongest(traces, key)
        found, figures = traces[kind], self._figures(answers)
        failure = _weakness(found, needed, "try more --steps")
        if cost > job.max_loss and (found.log10_p is not None or job.settings.max_loss is not None):
            failure = f"marking cost {cost:.2%}, more than --max-loss {job.max_loss:g} allows"
        if found.log10_p is None:
            figures["score_before"] = self._examine(job.model, key)[kind].score
        if has_weight_coins(key.arrays):
            traces["weights"] = trace_weights(key, marked, [key.slot])
            figures["weights_log10_p"] = traces["weights"].log10_p
        proved = ((name, each.log10_p) for name, each in traces.items())
        figures["evidence"] = tuple(Evidence(name, p) for name, p in proved if p is not None)
        notes = ("the data has no test split, so these images may have been trained on",)
        return Checked(marked, kind, found, failure, figures, notes * self._held_out.from_training)

    def _cost(self, model: Classifier) -> tuple[float, Indices]:
        """The accuracy lost on the reported images, or without labels that which is expected."""
        images, before = self._held_out.images, self._held_out.answers
        answers = Client(model).answers(images).labels
        if images.labels is None:
            assert before.logits is not None
            return Costs.of(before.logits).of_answers(answers), answers
        lost = int((before.labels == images.labels).sum() - (answers == images.labels).sum())
        return round(lost / len(images), 12), answers

    def _figures(self, answers: Indices) -> dict[str, Any]:
        held_out, labels = self._held_out, self._held_out.images.labels
        figures = {"images": len(answers), "reported_on": held_out.reported_on}
        figures["tuned_on"] = held_out.tuned_on
        if labels is None:
            return figures | {"agreement": accuracy(answers, held_out.answers.labels)}
        before, after = (accuracy(each, labels) for each in (held_out.answers.labels, answers))
        return figures | {"accuracy_before": before, "accuracy_after": after}

    def _examine(self, model: Classifier, key: Key, *, reserve: bool = False) -> dict[Kind, Trace]:
        """From labels, but for the learnt coins, which are about scores."""
        claims_labels = key.registration is not None and not has_weight_coins(key.arrays)
        traces, asking = {}, Querying(model, device=self._job.settings.device)
        for plan in self._method.plans(
            key.arrays, open_suspect(asking, True), Plan(reserve=reserve)
        ):
            learnt = plan.kind == "learnt"
            suspect = open_suspect(asking, labels_only=claims_labels or not learnt)
            if learnt:
                # Beside patterns they serve to find a distilled copy, on images of the task.
                own = self._job.images if has_patterns(key.arrays) else None
                plan = replace(plan, probes=LEARNT_PROBES, images=own)
            traces[plan.kind] = trace(self._method, key, suspect, plan, [key.slot])
        return traces


class DefaultCopy(TrainedCopy):
    """Of the default scheme, whose mark is made fainter when it costs too much."""

    def select(self) -> Arrays:
        if not shows_in_answers(arrays := super().select()):
            raise InputError(
                "the model has no layer that can carry a mark for queries; give --steps 0 to mark "
                "only its weights"
            )
        return arrays

    def outlook(self, key: Key) -> str:
        return outlook(key.arrays)

    def check(self, marked: Classifier, key: Key, needed: float) -> Checked:
        limit = self._job.max_loss
        for left, model in self._ever_fainter(marked, key):  # noqa: B007
            if (measured := self._cost(model))[0] <= limit:
                break
        checked = self._checked(model, key, needed, *measured)
        failure, figures = checked.failure, dict(checked.figures)
        flatters = (
            f"to keep to --max-loss on the reported images, {left}, so their figure flatters it a "
            "little"
        )
        notes = [flatters] * (model is not marked)
        shown = {each.kind: each.log10_p for each in figures["evidence"]}
        if failure and measured[0] <= limit:
            # Unless the training fell short, it is the limit on the loss that kept the mark faint.
            by_hand = self._job.settings.steps or self._job.settings.rate or "private" in shown
            if not by_hand or (model is not marked and self._took(marked, key, needed)):
                failure = f"within --max-loss {limit:g}, queries barely show the mark"
                if "weights" in shown:
                    notes.append(f"{failure}; its file does, and a larger loss would help")
                    failure = None
        notes += [
            f"the {each} coins came out faint in this model, so do not count on them"
            for each, log10_p in shown.items()
            if each in {"memorised", "learnt"} - {checked.kind} and log10_p > _FAINT_LOG10_P
        ]
        if any(reserved_coins(key.arrays, each) for each in kinds_of(key.arrays)):
            (reserved,) = self._examine(model, key, reserve=True).values()
            figures["reserve_log10_p"] = reserved.log10_p
        return replace(checked, failure=failure, figures=figures, notes=(*notes, *checked.notes))

    def _ever_fainter(self, marked: Classifier, key: Key) -> Iterator[tuple[str, Classifier]]:
        """Each with what is left of the mark, in words."""
        for share in _SHARES:
            yield f"the mark is {share:.0%} as strong", part_way(self._job.model, marked, share)
        for strength in _FAINTEST:
            yield "only the weights' coins are kept", with_coins(self._job.model, key, strength)

    def _took(self, model: Classifier, key: Key, needed: float) -> bool:
        traces = self._examine(model, key)
        return not _weakness(traces[_strongest(traces, key)], needed, "")


class UntrainedCopy:
    """Its coins are in the weights alone. It keeps what its start shows to queries."""

    depends_on: tuple[object, ...] = ()

    def __init__(
        self, settings: MarkSettings, start: Classifier, source: DataSource | None, sha256: str
    ) -> None:
        self._settings, self._start, self._sha256 = settings, start, sha256
        self._limit = USUAL_LOSS if settings.max_loss is None else settings.max_loss
        if settings.val_data is not None:
            source = start.open_data(settings.val_data)
        self._images = _sample_to_check(source, settings.split) if source else None
        self.shape, self._from_owners_copy = start.spec.input_shape, False
        self._strength, self._kept, self._before = 1.0, 0, 0
        if (images := self._images) is not None:
            client, self.shape = Client(start), images.shape
            self._wanted = answers = client.answers(images).labels
            if images.labels is not None:
                client.check_labels(images, answers)
                self._wanted = images.labels
            self._before = int((answers == self._wanted).sum())

    def select(self) -> Arrays:
        return untrained_arrays(self._start, self._settings)

    def outlook(self, key: Key) -> str:
        by_queries = (
            "Queries will show only that it is yours, and not whose copy it is"
            if self._from_owners_copy and shows_in_answers(key.arrays)
            else "Without training, it will not show at a URL, or in a model distilled from it"
        )
        return f"the mark will show {IN_THE_FILE}. {by_queries}"

    def embed(self, key: Key) -> Classifier:
        carried = None if key.model_sha256 == self._sha256 else coins_carried(self._start, key)
        self._from_owners_copy = carried is not None and bool(carried.any())
        for strength in _STRENGTHS:
            marked, self._strength = with_coins(self._start, key, strength, carried), strength
            if self._images is not None:
                self._kept = int(
                    (Client(marked).answers(self._images).labels == self._wanted).sum()
                )
            if self._within_limit():
                break
        return marked

    def _within_limit(self) -> bool:
        images = self._images
        return images is None or self._before - self._kept <= allowed_errors(self._limit, images)

    def check(self, marked: Classifier, key: Key, needed: float) -> Checked:
        found, notes = trace_weights(key, marked, [key.slot]), [self.outlook(key)]
        evidence = (Evidence("weights", found.log10_p or 0),)
        figures: dict[str, object] = {"weights_log10_p": found.log10_p, "evidence": evidence}
        cure = "the weights are too coarse to hold it, so mark the model in float32"
        failure = _weakness(found, needed, cure)
        if (images := self._images) is None:
            notes.append("give --data to measure the cost")
            return Checked(marked, "weights", found, failure, figures, tuple(notes))
        before, after = self._before / len(images), self._kept / len(images)
        figures |= {"images": len(images), "reported_on": f"a sample of {images.name}"}
        if images.labels is None:
            figures["agreement"] = after
        else:
            figures |= {"accuracy_before": before, "accuracy_after": after}
        if self._strength < 1:
            notes.append(
                f"to keep to --max-loss on these images, the mark is {self._strength:.0%} as strong"
            )
        cost = f"even a faint mark costs {before - after:.2%}, more than --max-loss {self._limit:g}"
        failure = failure or (None if self._within_limit() else cost)
        return Checked(marked, "weights", found, failure, figures, tuple(notes))


def _sample_to_check(source: DataSource, split: str | None) -> Images:
    images = source.load(split, FOR_TESTING)
    sample, _ = limited(images, min(_MOST_IMAGES, math.ceil(_MOST_PIXELS / images.dimension)))
    return sample.cached()
