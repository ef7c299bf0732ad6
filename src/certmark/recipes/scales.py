"""How large the recipes are. What the papers leave open, such as epochs, is certmark's choice."""
# ruff: noqa: RUF009

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from certmark.recipes.datasets import Data

BASELINES = "adi", "uchida", "zhang-content", "zhang-noise", "zhang-unrelated", "ptynet"


def _setting(meaning: str) -> Any:
    return field(metadata={"meaning": meaning})


@dataclass(frozen=True)
class Scale:
    """A mapping leads from the paper's network to the one used. Those it lacks are not run."""

    cifar10: Data = _setting("CIFAR-10")
    cifar100: Data = _setting("CIFAR-100")
    tiny_imagenet: Data = _setting("Tiny ImageNet")
    svhn: Data = _setting("SVHN")
    epochs: int = _setting("epochs for an unmarked model")

    owners: Mapping[str, str] = _setting("the owner's networks")
    mark_steps: int = _setting("steps that stand for 40 epochs of marking")
    max_loss: float = _setting("the accuracy that the default scheme may give up")
    keys: int = _setting("keys for each model in table 4")
    baselines: tuple[str, ...] = _setting("baselines")
    retrained_baselines: tuple[str, ...] = _setting("baselines under attacks that train")
    compared_owners: int = _setting("networks under attack, or given other schemes")
    baseline_sets: int = _setting("data sets in table 5")
    attacked_sets: int = _setting("data sets under attack")
    extraction: tuple[str, str] = _setting("the network extracted from, and the thief's")
    extraction_epochs: int = _setting("epochs of extraction")
    attack_test_images: int | None = _setting("test images for the accuracy after changed inputs")

    boxes: Mapping[str, str] = _setting("the black boxes")
    student: str = _setting("the substitute's network")
    cifar_queries: int = _setting("queries for CIFAR-10")
    svhn_queries: int = _setting("queries for SVHN")
    own_queries: int = _setting("the most queries for certmark's method")
    own_epochs: int = _setting("epochs for certmark's substitute")
    cifar_budgets: tuple[float, ...] = _setting("multiples of the CIFAR-10 budget")
    svhn_budgets: tuple[float, ...] = _setting("multiples of the SVHN budget")
    sigmas: tuple[float, ...] = _setting("σ")
    noise_epochs: int = _setting("noisy copies of each training image")
    noise_images: int | None = _setting("real images for training under noise")
    certified_images: int = _setting("certified images")
    draws: int = _setting("draws for a certificate")
    shapes: tuple[float, ...] = _setting("β")
    shape_sigmas: tuple[float, ...] = _setting("σ for each β")
    shape_epochs: int = _setting("epochs for each noise")
    audited_data: Data = _setting("the audited black box's data")
    audited_epochs: int = _setting("epochs for the audited black box")
    audited_images: int = _setting("members, and as many others")
    audit_draws: int = _setting("votes shown to the attacker")
    probabilities: tuple[float, ...] = _setting("top-class probabilities")

    @property
    def networks(self) -> set[str]:
        return {*self.owners.values(), *self.boxes.values()}

    @property
    def watermark_sets(self) -> dict[str, Data]:
        return {
            "CIFAR-10": self.cifar10,
            "CIFAR-100": self.cifar100,
            "Tiny ImageNet": self.tiny_imagenet,
        }


MEANINGS: dict[str, str] = {each.name: each.metadata["meaning"] for each in fields(Scale)}

PAPER = Scale(
    cifar10=Data("cifar10"),
    cifar100=Data("cifar100"),
    tiny_imagenet=Data("tiny-imagenet"),
    svhn=Data("svhn"),
    epochs=100,
    owners={
        "ResNet-18": "resnet18",
        "DenseNet-121": "densenet121",
        "WideResNet-34": "wide-resnet34",
    },
    mark_steps=31_240,
    max_loss=0.02,
    keys=3,
    baselines=BASELINES,
    retrained_baselines=BASELINES,
    compared_owners=3,
    baseline_sets=3,
    attacked_sets=2,
    extraction=("wide-resnet34", "densenet121"),
    extraction_epochs=100,
    attack_test_images=None,
    boxes={"ResNet-18": "resnet18", "ResNet-34": "resnet34", "ResNet-50": "resnet50"},
    student="resnet18",
    cifar_queries=20_000_000,
    svhn_queries=2_000_000,
    own_queries=500_000,
    own_epochs=20,
    cifar_budgets=(0.25, 0.5, 1, 1.25),
    svhn_budgets=(0.25, 0.5, 1, 5),
    sigmas=(0.25, 0.5, 0.75, 1),
    noise_epochs=96,
    noise_images=None,
    certified_images=500,
    draws=4000,
    shapes=(0.5, 0.75, 1, 1.25, 1.5, 1.75, 2, 2.25, 2.5, 3, 4),
    shape_sigmas=(0.25, 0.5, 0.75, 1),
    shape_epochs=20,
    audited_data=Data("cifar10"),
    audited_epochs=100,
    audited_images=10_000,
    audit_draws=100,
    probabilities=(0.55, 0.65, 0.75, 0.85, 0.95),
)

CPU = replace(
    PAPER,
    cifar10=Data("cifar10", test=5000, spare=True),
    cifar100=Data("cifar100", classes=25),
    tiny_imagenet=Data("tiny-imagenet", classes=25, side=32),
    svhn=Data("mnist", train=10_000, test=2000),
    epochs=6,
    owners={"ResNet-18": "small-cnn", "DenseNet-121": "lenet", "WideResNet-34": "mlp"},
    mark_steps=600,
    keys=1,
    retrained_baselines=("adi", "zhang-content"),
    compared_owners=1,
    baseline_sets=1,
    attacked_sets=1,
    extraction=("small-cnn", "lenet"),
    extraction_epochs=6,
    attack_test_images=1000,
    boxes={"ResNet-34": "small-cnn"},
    student="small-cnn",
    cifar_queries=400_000,
    own_queries=30_000,
    own_epochs=8,
    cifar_budgets=(0.25, 1),
    svhn_budgets=(0.25, 1),
    sigmas=(0.25, 0.75),
    noise_epochs=8,
    noise_images=8000,
    certified_images=200,
    draws=1000,
    shapes=(0.75, 1, 2, 2.25),
    shape_epochs=2,
    audited_data=Data("cifar10", train=4000, test=4000),  # so few that a small network overfits
    audited_epochs=60,
    audited_images=4000,
    audit_draws=20,
)

SCALES = {"cpu": CPU, "paper": PAPER}


def for_trial(scale: Scale) -> Scale:
    """The same code on next to nothing.

    Marking and hardening refuse a model that is at chance, as a large one is after a few steps.
    So a perceptron stands in for every network, on a task that it learns at once.
    """
    sets: dict[str, Any] = {
        name: replace(data, classes=2, train=1000, test=200, side=8)
        for name, data in vars(scale).items()
        if isinstance(data, Data)
    }
    return replace(
        scale,
        **sets,
        epochs=5,
        owners=dict.fromkeys(scale.owners, "mlp"),
        mark_steps=40,
        max_loss=0.2,
        keys=1,
        extraction=("mlp", "mlp"),
        extraction_epochs=1,
        boxes=dict.fromkeys(scale.boxes, "mlp"),
        student="mlp",
        cifar_queries=2100,
        svhn_queries=2100,
        own_queries=200,
        own_epochs=1,
        cifar_budgets=(1,),
        svhn_budgets=(1,),
        sigmas=scale.sigmas[:1],
        noise_epochs=8,
        noise_images=128,
        certified_images=10,
        draws=100,
        shapes=(1, 2),
        shape_sigmas=scale.shape_sigmas[:1],
        shape_epochs=1,
        audited_epochs=5,
        audited_images=200,
        audit_draws=2,
        probabilities=scale.probabilities[-1:],
    )
