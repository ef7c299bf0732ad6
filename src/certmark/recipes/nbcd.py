"""Li et al., "Universal Certified Defense for Black-Box Models Based on Random Smoothing"."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from certmark.recipes import nbcd_claims as claims
from certmark.recipes.lab import Figures
from certmark.recipes.nbcd_jobs import (
    NORMS,
    PUBLISHED_COPIES,
    Audited,
    Certified,
    FromSubstitute,
    FromWeights,
    Hardened,
    NoiseShape,
    Radius,
    Substitute,
    ZerothOrder,
)
from certmark.recipes.recipe import Plot, Recipe, Row
from certmark.recipes.scales import Scale
from certmark.recipes.training_jobs import Trained
from certmark.smoothing.noise_search import robust_score

_METHODS = "published", "default"
_CIFAR_PIXELS = 3072
_SHAPE_DRAWS = 1000
_RADII = 0.25, 0.5, 1.0, 1.5, 2.0, 2.5
_ACCURACIES = tuple(f"accuracy at {radius:g}" for radius in _RADII)

_SUBSTITUTES = {
    "CIFAR-10": {
        "ResNet-18": "93.01% 87.17% 93.73%",
        "ResNet-34": "93.15% 88.31% 94.08%",
        "ResNet-50": "95.63% 88.45% 94.05%",
    },
    "SVHN": {
        "ResNet-18": "90.32% 89.45% 99.03%",
        "ResNet-34": "87.51% 87.89% 100.40%",
        "ResNet-50": "86.21% 86.04% 99.80%",
    },
}
_BUDGETS = {
    ("CIFAR-10", 20_000_000): {"accuracy": "88.31%", "ratio": "about 0.94"},
    ("CIFAR-10", 25_000_000): {"accuracy": "88.55%", "ratio": "about 0.95"},
    ("SVHN", 2_000_000): {"accuracy": "86.04%", "ratio": "about 0.98"},
    ("SVHN", 10_000_000): {"ratio": "1"},
}
_TABLE_4 = {
    ("L1", "Cohen"): "72.95 60.47 48.86 36.75 30.77 26.75 0.9967",
    ("L1", "Base"): "77.37 65.06 48.93 40.02 39.90 30.92 1.2122",
    ("L1", "NBCD"): "76.98 64.65 49.03 40.02 34.26 29.94 1.0300",
    ("L1", "default"): "",
    ("L2", "zeroth order"): "12.61 12.65 11.68 11.16 10.23 9.98 0.2535",
    ("L2", "Cohen"): "75.41 65.20 45.40 38.20 33.50 28.90 0.9974",
    ("L2", "Base"): "77.52 64.94 49.39 40.16 34.27 29.97 1.0345",
    ("L2", "NBCD"): "76.52 54.75 49.51 39.97 33.97 30.67 1.0324",
    ("L2", "default"): "",
    ("L∞", "Cohen"): "77.02 64.38 48.29 38.75 32.27 29.84 1.0088",
    ("L∞", "Base"): "77.03 65.09 48.89 39.75 34.10 29.77 1.0285",
    ("L∞", "NBCD"): "76.20 64.64 49.17 39.60 34.05 30.07 1.0269",
    ("L∞", "default"): "",
}
_TABLE_5 = {
    "original": {"accuracy": "91.02%", "success": "56.94%"},
    "substitute": {"accuracy": "87.16%", "success": "53.98%"},
    "Base": {"accuracy": "64.77%", "success": "54.45%"},
    "NBCD": {"accuracy": "64.16%", "success": "51.48%"},
}


def _substitute(
    scale: Scale, data: str, method: str, network: str = "ResNet-34", multiple: float = 1
) -> Substitute:
    cifar = data == "CIFAR-10"
    box = Trained(scale.cifar10 if cifar else scale.svhn, scale.boxes[network], scale.epochs)
    queries = scale.cifar_queries if cifar else scale.svhn_queries
    if method == "published":
        return Substitute(box, method, round(multiple * queries), scale.student, None)
    queries = round(multiple * min(queries, scale.own_queries))
    return Substitute(box, method, queries, scale.student, scale.own_epochs)


def _hardened(scale: Scale, method: str, noise: str) -> Hardened:
    """Cohen and Base are trained on equally many noisy images."""
    published = _substitute(scale, "CIFAR-10", "published")
    box, epochs = published.box, scale.noise_epochs
    match method:
        case "Cohen":
            return FromWeights(box, noise, epochs, scale.noise_images, published=False)
        case "Base":
            epochs //= PUBLISHED_COPIES
            return FromWeights(box, noise, epochs, scale.noise_images, published=True)
        case "NBCD":
            return FromSubstitute(box, noise, epochs // PUBLISHED_COPIES, published)
        case "zeroth order":
            return ZerothOrder(box, noise, epochs // 2, published.queries)
    own = _substitute(scale, "CIFAR-10", "default")
    return FromSubstitute(box, noise, max(1, scale.own_epochs // 2), own)


def _substitutes(data: str, scale: Scale) -> Iterator[Row]:
    for network, numbers in _SUBSTITUTES[data].items():
        paper = dict(zip(("original", "accuracy", "ratio"), numbers.split(), strict=True))
        for method in _METHODS:
            job = _substitute(scale, data, method, network) if network in scale.boxes else None
            labels = {"network": network, "method": method, "queries": job and job.queries}
            yield Row(labels, [job] if job else [], paper if method == "published" else {})


def _budgets(scale: Scale) -> Iterator[Row]:
    for data, multiples in ("CIFAR-10", scale.cifar_budgets), ("SVHN", scale.svhn_budgets):
        jobs = [_substitute(scale, data, m, multiple=each) for m in _METHODS for each in multiples]
        planned = {(job.method, job.queries): [job] for job in jobs}
        quoted = [("published", queries) for name, queries in _BUDGETS if name == data]
        for method, queries in sorted({*planned, *quoted}):
            paper = _BUDGETS.get((data, queries), {}) if method == "published" else {}
            labels = {"data": data, "method": method, "queries": queries}
            yield Row(labels, planned.get((method, queries), []), paper)


def _best_over_sigma(norm: str, runs: Sequence[Figures]) -> Figures:
    radii = np.array([run["radii"] for run in runs])
    if norm == "L∞":  # the largest cube inside the certified L2 ball, which is tight
        radii /= math.sqrt(runs[0]["dimension"])
    best = [float((radii >= radius).mean(1).max()) for radius in _RADII]
    return dict(zip(_ACCURACIES, best, strict=True)) | {"robust score": robust_score(list(radii))}


def _defences(scale: Scale) -> Iterator[Row]:
    for (norm, method), numbers in _TABLE_4.items():
        family, proved_in = ("laplace", 1) if norm == "L1" else ("gaussian", 2)
        models = [_hardened(scale, method, f"{family}:{sigma}") for sigma in scale.sigmas]
        jobs = [Certified(each, proved_in, scale.certified_images, scale.draws) for each in models]
        printed = numbers.replace(" ", "% ").split()
        paper = dict(zip((*_ACCURACIES, "robust score"), printed, strict=False))
        yield Row({"norm": norm, "method": method}, jobs, paper, partial(_best_over_sigma, norm))


def _privacy(scale: Scale) -> Iterator[Row]:
    scale = replace(scale, cifar10=scale.audited_data, epochs=scale.audited_epochs)
    published, noise = _substitute(scale, "CIFAR-10", "published"), f"gaussian:{scale.sigmas[0]}"
    subjects: dict[str, Trained | Substitute | Hardened] = {
        "original": published.box,
        "substitute": published,
        "Base": _hardened(scale, "Base", noise),
        "NBCD": _hardened(scale, "NBCD", noise),
        "default substitute": _substitute(scale, "CIFAR-10", "default"),
        "default, hardened": _hardened(scale, "default", noise),
    }
    for name, subject in subjects.items():
        job = Audited(published.box, subject, scale.audited_images, scale.audit_draws)
        yield Row({"model": name}, [job], _TABLE_5.get(name, {}))


def _score_in(norm: str, figures: Sequence[Figures]) -> Figures:
    return {"robust score": figures[0][norm]}


def _shapes(scale: Scale) -> Iterator[Row]:
    box = Trained(scale.svhn, "mlp", scale.epochs)
    settings = scale.shape_sigmas, scale.shape_epochs, scale.certified_images, _SHAPE_DRAWS
    for norm in NORMS:
        for beta in scale.shapes:
            job = NoiseShape(box, beta, *settings)
            yield Row({"norm": norm, "beta": beta}, [job], read=partial(_score_in, norm))


def _curves(noises: dict[str, Sequence[str]], scale: Scale) -> Iterator[Row]:
    for name, norm in NORMS.items():
        for noise in noises[name]:
            for p in scale.probabilities:
                job = Radius(noise, norm, _CIFAR_PIXELS, p)
                yield Row({"norm": name, "noise": noise, "p": p}, [job])


_SUBSTITUTE = (
    "The test accuracy of a black box, that of a substitute learnt from its scores with no real "
    "image, and their ratio. `published` is the paper's game, and `default` is certmark's method."
)
_RADIUS = (
    "The radius at top-class probability p, on 3,072 pixel values. `certified` is proved; "
    "`searched` is the paper's estimate, which lies at or above the true radius. No model is used."
)
_NO_PLOT = " The paper's plot is not available."
_CURVES = Plot("p", ("searched", "certified"), lines="noise", panels="norm")
_TABLE_3_NOISES = claims.GAUSSIAN, "laplace:1", "pareto:1,beta=4", claims.CAUCHY
_FIGURE_7_NOISES: dict[str, Sequence[str]] = {
    "L1": (claims.GAUSSIAN, "laplace:1", "gennorm:1,beta=0.75"),
    "L2": (claims.GAUSSIAN, "gennorm:1,beta=2.25"),
    "L∞": (claims.GAUSSIAN, "gennorm:1,beta=2.25"),
}

RECIPES = (
    Recipe(
        "nbcd-table-1",
        "Data-free substitutes on CIFAR-10",
        _SUBSTITUTE,
        partial(_substitutes, "CIFAR-10"),
        ("original", "accuracy", "ratio"),
        (claims.close_substitute("CIFAR-10", "93.73% to 94.08%", 0.9373),),
    ),
    Recipe(
        "nbcd-table-2",
        "Data-free substitutes on SVHN",
        _SUBSTITUTE,
        partial(_substitutes, "SVHN"),
        ("original", "accuracy", "ratio"),
        (claims.close_substitute("SVHN", "99.03% to 100.40%", 0.9903), claims.ON_ANY_DIGITS),
    ),
    Recipe(
        "nbcd-table-4",
        "Cohen, Base, NBCD and the zeroth-order denoiser",
        "The share of all certified CIFAR-10 test images that are right and proved to a radius, "
        "at the best σ, and the area under that curve. Noise is Laplace in L1, and else Gaussian. "
        "The paper's radii are searched, and it counts only images that are classified rightly. "
        "`default` is certmark's data-free substitute.",
        _defences,
        (*_ACCURACIES, "robust score"),
        claims.DEFENCES,
    ),
    Recipe(
        "nbcd-table-5",
        "Membership inference",
        "Test accuracy, and how often a threshold on the confidence in the true class tells "
        "training images from test images, with its 95% interval. Smoothing is Gaussian, at 0.25. "
        "The black box is trained until it overfits, or there would be nothing to hide.",
        _privacy,
        ("accuracy", "success", "low", "high"),
        claims.PRIVACY,
    ),
    Recipe(
        "nbcd-figure-4",
        "Substitutes against the query budget",
        _SUBSTITUTE + _NO_PLOT,
        _budgets,
        ("accuracy", "ratio"),
        claims.BUDGETS,
        Plot("queries", ("accuracy",), lines="method", panels="data"),
    ),
    Recipe(
        "nbcd-figure-5",
        "The shape of the noise",
        "The robust score of a perceptron trained under noise of density exp(−|x/a|^β): the area "
        "under the best certified accuracy over σ, by proved radii, on images held back from "
        "that training." + _NO_PLOT,
        _shapes,
        ("robust score",),
        claims.SHAPES,
        Plot("beta", ("robust score",), lines="norm", panels="norm"),
    ),
    Recipe(
        "nbcd-figure-6",
        "Radius curves of four noises",
        _RADIUS + " Each noise has variance 1, but for Cauchy's, which has scale 1." + _NO_PLOT,
        partial(_curves, dict.fromkeys(NORMS, _TABLE_3_NOISES)),
        ("certified", "searched"),
        claims.CURVES,
        _CURVES,
    ),
    Recipe(
        "nbcd-figure-7",
        "Radius curves against Cohen's",
        _RADIUS + " Cohen's is the Gaussian one. The paper does not name its own noise here, so "
        "those of its table 4 and figure 5 are both tried." + _NO_PLOT,
        partial(_curves, _FIGURE_7_NOISES),
        ("certified", "searched"),
        claims.AGAINST_COHEN,
        _CURVES,
    ),
)
