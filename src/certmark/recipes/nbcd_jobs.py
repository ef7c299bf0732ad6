"""The jobs of the paper on certifying black boxes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from certmark.attacks.membership import audit_privacy
from certmark.distillation.distil import distil
from certmark.models.inspection import inspect
from certmark.recipes.lab import SEED, Figures, Job, Lab, Passes
from certmark.recipes.training_jobs import Trained
from certmark.smoothing.certify import certify
from certmark.smoothing.harden import harden
from certmark.smoothing.noise_search import tune_noise
from certmark.smoothing.radius import radius

NORMS = {"L1": 1.0, "L2": 2.0, "L∞": float("inf")}
PUBLISHED_COPIES = 8
"""Noisy copies of each image in a step of the paper's training rule."""

# For estimates of time only.
_GENERATOR_COST = 6  # in passes through `cnn`
_SCOUTING_COST = 20  # in passes through `small-cnn`
_DRAWS_USED = 0.5
_GENERATED_IMAGES = 5000


@dataclass(frozen=True)
class Substitute(Job):
    """With no real image."""

    box: Trained
    method: str
    queries: int
    arch: str
    epochs: int | None

    def options(self, lab: Lab) -> dict[str, Any]:
        """With these, hardening reuses this job's answers and sends no query."""
        return {
            "method": self.method,
            "queries": self.queries,
            "arch": self.arch,
            "ledger": lab.folder(self) / "answers.ledger",
        }

    def run(self, lab: Lab) -> Figures:
        model = distil(
            lab.model(self.box),
            out=lab.model(self),
            epochs=self.epochs,
            allow_chance=True,
            **lab.options,
            **self.options(lab),
        ).model
        accuracy = inspect(model, lab.open(self.box.data).test, device=lab.device).accuracy
        assert accuracy is not None
        original = lab.figures(self.box)["accuracy"]
        return {"original": original, "accuracy": accuracy, "ratio": accuracy / original}

    def passes(self, lab: Lab) -> Iterator[Passes]:
        data = self.box.data
        yield Passes(self.box.arch, data, self.queries)
        yield Passes(self.arch, data, 3 * (self.epochs or 1) * self.queries)
        if self.method == "published":
            yield Passes("cnn", data, _GENERATOR_COST * self.queries)
        else:
            yield Passes("small-cnn", data, _SCOUTING_COST * self.queries)


@dataclass(frozen=True)
class Hardened(Job):
    box: Trained
    noise: str
    epochs: int

    def harden(self, lab: Lab, **route: Any) -> Figures:
        harden(
            lab.model(self.box),
            self.noise,
            out=lab.model(self),
            epochs=self.epochs,
            allow_chance=True,
            mirror=self.box.data.mirror,
            **lab.options,
            **route,
        )
        return {}

    @property
    def arch(self) -> str:
        return self.box.arch


@dataclass(frozen=True)
class FromWeights(Hardened):
    images: int | None
    published: bool
    """The paper's training rule, or else Cohen et al.'s plain training under noise."""

    def run(self, lab: Lab) -> Figures:
        opened = lab.open(self.box.data)
        data = opened.splits | {"train": opened.train.subset(slice(self.images))}
        rule = {"method": "published"} if self.published else {"consistency": 0}
        return self.harden(lab, via="weights", data=data, **rule)

    def passes(self, lab: Lab) -> Iterator[Passes]:
        images = self.images or len(lab.open(self.box.data).train)
        copies = PUBLISHED_COPIES if self.published else 1
        yield Passes(self.arch, self.box.data, 3 * copies * self.epochs * images)


@dataclass(frozen=True)
class FromSubstitute(Hardened):
    substitute: Substitute

    @property
    def arch(self) -> str:
        return self.substitute.arch

    def run(self, lab: Lab) -> Figures:
        return self.harden(lab, **self.substitute.options(lab))

    def passes(self, lab: Lab) -> Iterator[Passes]:
        noisy = 2 * self.substitute.queries
        if self.substitute.method == "published":
            noisy = PUBLISHED_COPIES * _GENERATED_IMAGES
        yield Passes(self.arch, self.box.data, 3 * self.epochs * noisy)


@dataclass(frozen=True)
class ZerothOrder(Hardened):
    queries: int

    def run(self, lab: Lab) -> Figures:
        return self.harden(lab, via="denoiser", method="published", queries=self.queries)

    def passes(self, lab: Lab) -> Iterator[Passes]:
        yield Passes(self.arch, self.box.data, self.queries)
        yield Passes("cnn", self.box.data, 3 * self.epochs * _GENERATED_IMAGES)


@dataclass(frozen=True)
class Certified(Job):
    hardened: Hardened
    norm: float
    images: int
    draws: int

    def run(self, lab: Lab) -> Figures:
        box, test = self.hardened.box, lab.open(self.hardened.box.data).test
        rows = certify(
            lab.model(self.hardened),
            test,
            base=lab.model(box) if isinstance(self.hardened, ZerothOrder) else None,
            out=lab.folder(self) / "certificates.jsonl",
            norm=self.norm,
            draws=self.draws,
            limit=self.images,
            **lab.options,
        ).certificates
        radii = [row.radius * (row.prediction == row.label) for row in rows]
        return {"radii": radii, "dimension": test.dimension}

    def passes(self, lab: Lab) -> Iterator[Passes]:
        arch = "cnn" if isinstance(self.hardened, ZerothOrder) else self.hardened.arch
        yield Passes(arch, self.hardened.box.data, _DRAWS_USED * self.images * self.draws)


@dataclass(frozen=True)
class Audited(Job):
    box: Trained
    subject: Trained | Substitute | Hardened
    images: int
    draws: int

    def run(self, lab: Lab) -> Figures:
        model = lab.model(self.subject)
        audit = audit_privacy(
            lab.model(self.box),
            lab.open(self.box.data).splits,
            substitute=model if isinstance(self.subject, Substitute) else None,
            hardened=[model] if isinstance(self.subject, Hardened) else [],
            draws=self.draws,
            limit=self.images,
            **lab.options,
        ).models[-1]
        success = next(each.success for each in audit.attacks if each.signal == "confidence")
        low, high = success.interval
        return {"accuracy": audit.accuracy, "success": success.value, "low": low, "high": high}

    def passes(self, lab: Lab) -> Iterator[Passes]:
        draws = self.draws if isinstance(self.subject, Hardened) else 1
        yield Passes(self.subject.arch, self.box.data, 2 * self.images * draws)


@dataclass(frozen=True)
class NoiseShape(Job):
    """Its robust score in each norm."""

    box: Trained
    beta: float
    sigmas: tuple[float, ...]
    epochs: int
    images: int
    draws: int

    def run(self, lab: Lab) -> Figures:
        def score(norm: float) -> float:
            (shape,) = tune_noise(
                lab.model(self.box),
                {"train": lab.open(self.box.data).train},
                norm=norm,
                out=lab.folder(self) / "trials.json",
                shapes=[self.beta],
                sigmas=self.sigmas,
                via="weights",
                epochs=self.epochs,
                draws=self.draws,
                limit=self.images,
                **lab.options,
            ).shapes
            return float(shape.robust_score)

        return {name: score(norm) for name, norm in NORMS.items()}

    def passes(self, lab: Lab) -> Iterator[Passes]:
        training = 6 * self.epochs * len(lab.open(self.box.data).train)
        images = len(self.sigmas) * (training + self.images * self.draws)
        yield Passes(self.box.arch, self.box.data, images)


@dataclass(frozen=True)
class Radius(Job):
    noise: str
    norm: float
    dimension: int
    p: float

    def run(self, lab: Lab) -> Figures:
        exact = self.noise.startswith("gaussian")
        found = radius(
            self.noise, norm=self.norm, dim=self.dimension, p=self.p, search=not exact, seed=SEED
        )
        return {"certified": found.certified, "searched": found.searched or found.certified}
