"""The jobs of the paper on watermarking."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from certmark.attacks import inputs
from certmark.attacks.attack import attack
from certmark.attacks.fine_tuning import EPOCHS
from certmark.attacks.results import Outcome
from certmark.attacks.thief import Surrogate
from certmark.errors import InputError, RunError
from certmark.models.client import settled
from certmark.models.inspection import inspect
from certmark.models.loading import ModelLike, as_classifier
from certmark.recipes.datasets import Data
from certmark.recipes.lab import Figures, Job, Lab, Passes
from certmark.recipes.training_jobs import Trained
from certmark.watermark.mark import MarkResult, mark
from certmark.watermark.scheme import Arrays, Finding
from certmark.watermark.schemes.ptynet import PtyNet
from certmark.watermark.schemes.published import Published
from certmark.watermark.suspect import Suspect
from certmark.watermark.verify import VerifyResult, verify

DEFAULT = "unlearning"

# These are results: the settings do not suit this model. Any other error stops the recipe.
_REFUSALS = "no model was written", "would be forgotten", "near chance"

# For estimates of time only.
_BATCH_SIZE = 64
_USUAL_STEPS = 6000  # the default scheme's, with its other training
_PROBES = 5000


@dataclass(frozen=True)
class _Gauge(Published):
    """The published test, which also notes the two accuracies behind its t."""

    seen: Figures = field(default_factory=dict)

    def examine(self, arrays: Arrays, suspect: Suspect) -> Finding:
        forgotten, recovered = (
            float(np.mean(suspect.ask(arrays[name]).labels == arrays["label"][0]))
            for name in ("forgotten", "recovered")
        )
        self.seen.update(
            gap=recovered - forgotten, count=len(arrays["forgotten"]), label=int(arrays["label"][0])
        )
        return super().examine(arrays, suspect)


def _evidence(found: VerifyResult | Outcome, gauge: _Gauge | None) -> Figures:
    if gauge:
        return {"gap": gauge.seen["gap"], "t": found.score}
    return {"score": found.score} if found.log10_p is None else {"log10_p": found.log10_p}


@dataclass(frozen=True)
class Marked(Job):
    owner: Trained
    scheme: str
    steps: int | None
    max_loss: float | None
    seed: int

    def key(self, lab: Lab) -> Path:
        return lab.folder(self) / "owner.key"

    def gauge(self) -> _Gauge | None:
        return _Gauge() if self.scheme.startswith(Published.name) else None

    def examine(self, lab: Lab, suspect: ModelLike, gauge: _Gauge | None) -> Figures:
        found = verify(suspect, self.key(lab), labels_only=True, scheme=gauge, device=lab.device)
        return _evidence(found, gauge)

    def with_weights(self, lab: Lab) -> ModelLike:
        """PTYNet's file is a graph, which no thief could train, so its key makes it again."""
        return self._mark(lab, None).model if self.scheme == PtyNet.name else lab.model(self)

    def _mark(self, lab: Lab, out: Path | None) -> MarkResult:
        return mark(
            lab.model(self.owner),
            lab.open(self.owner.data).splits,
            key=self.key(lab),
            out=out,
            overwrite=True,
            scheme=self.scheme,
            steps=self.steps,
            max_loss=self.max_loss,
            seed=self.seed,
            device=lab.device,
        )

    def run(self, lab: Lab) -> Figures:
        images, gauge = lab.open(self.owner.data), self.gauge()
        try:
            result = self._mark(lab, lab.model(self))
        except (InputError, RunError) as error:
            if not any(words in str(error) for words in _REFUSALS):
                raise
            return {"refused": str(error).partition(";")[0]}
        before = self.examine(lab, lab.model(self.owner), gauge)
        assert result.accuracy_before is not None and result.accuracy_after is not None
        figures = self.examine(lab, result.model, gauge) | {
            "accuracy": result.accuracy_after,
            "loss": result.accuracy_before - result.accuracy_after,
            "t unmarked": before.get("t"),
            "unmarked": before | {"accuracy": result.accuracy_before},
        }
        if gauge:
            members = np.count_nonzero(images.train.labels == gauge.seen["label"])
            figures["forgotten"] = gauge.seen["count"] / members
        return figures

    def passes(self, lab: Lab) -> Iterator[Passes]:
        images = lab.open(self.owner.data)
        training = 3 * _BATCH_SIZE * (self.steps or _USUAL_STEPS)
        measuring = len(images.train) + 2 * len(images.test)
        yield Passes(self.owner.arch, self.owner.data, training + measuring)


@dataclass(frozen=True)
class ChangedInputs(Job):
    marked: Marked
    change: str
    """`jpeg`, whose strength is its quality, or `blur`, whose strength is σ in pixels."""
    strength: float
    images: int | None

    def run(self, lab: Lab) -> Figures:
        change = partial(inputs.blur, sigma=self.strength)
        if self.change == "jpeg":
            change = partial(inputs.jpeg, quality=round(self.strength))
        test = lab.open(self.marked.owner.data).test
        model = as_classifier(lab.model(self.marked), lab.device)
        model = settled(
            model, test.batch(slice(2))
        )  # `served` must know what kind of answers it gives
        suspect = Surrogate(model, change).served()
        accuracy = inspect(suspect, test, limit=self.images, device=lab.device).accuracy
        return self.marked.examine(lab, suspect, self.marked.gauge()) | {"accuracy": accuracy}

    def passes(self, lab: Lab) -> Iterator[Passes]:
        owner = self.marked.owner
        yield Passes(owner.arch, owner.data, _PROBES + len(lab.open(owner.data).test))


@dataclass(frozen=True)
class Attacked(Job):
    marked: Marked
    attack: str
    arch: str | None = None
    epochs: int = EPOCHS
    """Of extraction into `arch`."""
    outside: Data | None = None

    def run(self, lab: Lab) -> Figures:
        images, gauge = lab.open(self.marked.owner.data), self.marked.gauge()
        out = lab.folder(self) / "attack.json"
        out.unlink(missing_ok=True)  # a finished attack would not be shown to the gauge again
        (outcome,) = attack(
            self.marked.with_weights(lab),
            self.marked.key(lab),
            images.splits,
            attacks=[self.attack],
            out=out,
            images=images.spare if self.arch else None,
            outside=lab.open(self.outside).train if self.outside else None,
            arch=self.arch,
            epochs=self.epochs,
            scheme=gauge,
            **lab.options,
        ).attacks
        if outcome.accuracy is None:
            raise RunError(f"{self.attack}: {outcome.note}")
        return _evidence(outcome, gauge) | {"accuracy": outcome.accuracy}

    def passes(self, lab: Lab) -> Iterator[Passes]:
        owner, images = self.marked.owner, lab.open(self.marked.owner.data)
        taught = len(images.spare or ()) if self.arch else len(images.train) / 3
        epochs = self.epochs * (2 if self.attack == "fine-prune" else 1)
        yield Passes(self.arch or owner.arch, owner.data, 3 * epochs * taught + _PROBES)
