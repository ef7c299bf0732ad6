"""Making a marked copy, with training or without, and measuring what it cost."""

import math
from dataclasses import dataclass
from typing import Any

from certmark.data.images import Images, Shape
from certmark.data.loading import FOR_TESTING, DataSource
from certmark.data.sampling import limited
from certmark.models.classifier import Classifier
from certmark.models.client import Client
from certmark.settings.watermark import MarkSettings, Querying
from certmark.training.trainer import Trainer
from certmark.watermark.in_weights import coins_carried, with_coins
from certmark.watermark.key import Arrays, Key
from certmark.watermark.parts import has_probes, has_weight_coins, single_probes
from certmark.watermark.preparing import prepare, untrained_arrays
from certmark.watermark.scheme import USUAL_LOSS, Plan, Scheme
from certmark.watermark.tracing import WEIGHTS_SCORE_NAME, Trace, trace, trace_weights
from certmark.watermark.tuning import allowed_errors, count_right
from certmark.watermark.verify import open_suspect

_MOST_IMAGES, _MOST_PIXELS = 2000, 2**24  # 111 photos, so that a copy takes seconds
_STRENGTHS = 1, 0.5, 0.25

_IN_THE_FILE = "in a copy's file, even one that was tuned, pruned, quantised or given other classes"


@dataclass(frozen=True)
class Checked:
    """What was found of a finished copy."""

    found: Trace
    """From its labels, or from its weights if it was not trained."""
    too_costly: str | None
    figures: dict[str, Any]
    """Fields of `MarkResult`."""
    notes: tuple[str, ...]


class TrainedCopy:
    to_strengthen = "try more --steps"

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
        self.depends_on, self.score_name = self._job.training, method.score_name
        self.shape: Shape | None = self._job.images.shape

    def select(self) -> Arrays:
        return self._method.select(self._job)

    def outlook(self, key: Key) -> str | None:
        if not has_weight_coins(key.arrays):
            return None
        extraction = "" if self._method.caveats(key.arrays) else ", or was distilled from one"
        return (
            f"the mark will show {_IN_THE_FILE}; and in the answers of one that keeps its classes, "
            f"and was tuned gently or pruned{extraction}"
        )

    def embed(self, key: Key) -> Classifier:
        return self._method.embed(self._job, key)

    def check(self, marked: Classifier, key: Key) -> Checked:
        job, held_out, method = self._job, self._held_out, self._method

        def examine(model: Classifier, *, reserve: bool = False) -> Trace:
            suspect = open_suspect(Querying(model, device=job.settings.device), labels_only=True)
            return trace(method, key, suspect, [Plan(reserve=reserve)], [key.slot], 1)

        report, found, too_costly = held_out.images, examine(marked), None
        right, proved = count_right(marked, report), found.log10_p is not None
        limit = job.max_loss if proved or job.settings.max_loss is not None else 1
        if round(held_out.accuracy * len(report)) - right > allowed_errors(limit, report):
            too_costly = (
                f"marking took accuracy from {held_out.accuracy:.2%} to {right / len(report):.2%}, "
                f"more than --max-loss {limit:g} allows: {method.to_cost_less(job, key.arrays)}"
            )
        figures: dict[str, object] = {
            "accuracy_before": held_out.accuracy,
            "accuracy_after": right / len(report),
            "images": len(report),
            "reported_on": held_out.reported_on,
            "tuned_on": held_out.tuned_on,
            "score_before": None if proved else examine(job.model).score,
        }
        if single_probes(key.arrays)[1:]:
            figures["reserve_log10_p"] = examine(marked, reserve=True).log10_p
        if has_weight_coins(key.arrays):
            figures["weights_log10_p"] = trace_weights(key, marked, [key.slot]).log10_p
        seen = "the data has no test split, so these images may have been trained on"
        notes = *method.caveats(key.arrays), *[seen] * held_out.from_training
        return Checked(found, too_costly, figures, notes)


class UntrainedCopy:
    """Its coins are in the weights alone. It keeps what its start shows to queries."""

    to_strengthen = "the weights are too coarse to hold it, so mark the model in float32"
    score_name = WEIGHTS_SCORE_NAME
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
            "queries will show only that it is yours, and not whose copy it is"
            if self._from_owners_copy and has_probes(key.arrays)
            else "without training, it will not show at a URL, or in a model distilled from it"
        )
        return f"the mark will show {_IN_THE_FILE}; {by_queries}"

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

    def check(self, marked: Classifier, key: Key) -> Checked:
        found, notes = trace_weights(key, marked, [key.slot]), [self.outlook(key)]
        figures: dict[str, object] = {"weights_log10_p": found.log10_p}
        if (images := self._images) is None:
            return Checked(found, None, figures, (*notes, "give --data to measure the cost"))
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
        return Checked(found, None if self._within_limit() else cost, figures, tuple(notes))


def _sample_to_check(source: DataSource, split: str | None) -> Images:
    images = source.load(split, FOR_TESTING)
    sample, _ = limited(images, min(_MOST_IMAGES, math.ceil(_MOST_PIXELS / images.dimension)))
    return sample.cached()
