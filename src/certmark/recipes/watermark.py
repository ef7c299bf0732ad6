"""The tables and figures of Ren et al., on watermarking by unlearning."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from certmark.recipes import watermark_claims as claims
from certmark.recipes import watermark_numbers as paper
from certmark.recipes.datasets import Data
from certmark.recipes.lab import SEED, Figures
from certmark.recipes.recipe import Plot, Recipe, Row
from certmark.recipes.scales import Scale
from certmark.recipes.training_jobs import Trained
from certmark.recipes.watermark_jobs import DEFAULT, Attacked, ChangedInputs, Marked
from certmark.watermark.schemes import SCHEMES
from certmark.watermark.schemes.published import Published

Printed = Mapping[str, str]

_PUBLISHED = Published.name
_EPOCHS = 40  # the paper gives none for marking; its ablations end here
_WIDEST_TAU = 0.45  # beyond it, the paper's share and twice as many more would be the whole class
_QUALITIES = 90, 80, 70, 60, 50, 30, 10
_BLURS = 0.5, 0.75, 1, 1.5, 2


def _owner(scale: Scale, data: str = paper.SETS[0], network: str = paper.NETWORKS[0]) -> Trained:
    return Trained(scale.watermark_sets[data], scale.owners[network], scale.epochs)


def _marked(
    scale: Scale, owner: Trained, scheme: str, epochs: float = _EPOCHS, seed: int = SEED
) -> Marked:
    if scheme == DEFAULT:
        return Marked(owner, scheme, None, scale.max_loss, seed)
    return Marked(owner, scheme, max(1, round(scale.mark_steps * epochs / _EPOCHS)), None, seed)


def _compared(scale: Scale) -> tuple[str, ...]:
    return paper.NETWORKS[: scale.compared_owners]


def _accuracies(scale: Scale) -> Iterator[Row]:
    for (data, network), numbers in paper.TABLE_1.items():
        yield Row({"data": data, "network": network}, [_owner(scale, data, network)], numbers)


def _sweep(setting: str, numbers: Mapping[float, Printed], scale: Scale) -> Iterator[Row]:
    owner = _owner(scale)
    for value, printed in numbers.items():
        scheme = _PUBLISHED
        if value != getattr(Published, setting):  # or else the other tables' model serves
            scheme += f",{setting}={value}" + ",ring=1" * (setting == "tau" and value > _WIDEST_TAU)
        labels = {"scheme": _PUBLISHED, "setting": setting, "value": value}
        yield Row(labels, [_marked(scale, owner, scheme)], printed)
    labels = {"scheme": DEFAULT, "setting": setting, "value": None}
    yield Row(labels, [_marked(scale, owner, DEFAULT)])


def _both_sweeps(scale: Scale) -> Iterator[Row]:
    yield from _sweep("ring", paper.TABLE_2, scale)
    yield from _sweep("tau", paper.TABLE_3, scale)


def _every_model(scale: Scale) -> Iterator[Row]:
    for (data, network), numbers in paper.TABLE_4.items():
        owner = _owner(scale, data, network)
        for scheme in _PUBLISHED, *[DEFAULT] * (network in _compared(scale)):
            for key in range(scale.keys):
                labels = {"data": data, "network": network, "scheme": scheme, "key": key}
                job = _marked(scale, owner, scheme, seed=SEED + key)
                yield Row(labels, [job], numbers if scheme == _PUBLISHED else {})


def _every_scheme(scale: Scale) -> Iterator[Row]:
    for data, network in paper.TABLE_4:
        wanted = data in paper.SETS[: scale.baseline_sets] and network in _compared(scale)
        for scheme in _PUBLISHED, *[DEFAULT] * wanted, *paper.TABLE_5:
            cells = {_PUBLISHED: paper.TABLE_4, **paper.TABLE_5}.get(scheme, {})
            jobs = [_marked(scale, _owner(scale, data, network), scheme)] * wanted
            labels = {"data": data, "network": network, "scheme": scheme}
            yield Row(labels, jobs, cells.get((data, network), {}))


def _unmarked(figures: Sequence[Figures]) -> Figures:
    return dict(figures[0]["unmarked"])


def _ablation(step: str, numbers: Mapping[int, Printed], scale: Scale) -> Iterator[Row]:
    owner, ablated = _owner(scale), f"{_PUBLISHED},{step}=0"
    for epochs, printed in numbers.items():
        job = _marked(scale, owner, ablated if epochs else _PUBLISHED, epochs or _EPOCHS)
        row = Row({"scheme": claims.ABLATED, "epochs": epochs}, [job], printed)
        yield row if epochs else replace(row, read=_unmarked)
    yield Row({"scheme": _PUBLISHED, "epochs": _EPOCHS}, [_marked(scale, owner, _PUBLISHED)])
    yield Row({"scheme": DEFAULT, "epochs": None}, [_marked(scale, owner, DEFAULT)])


def _victims(
    scale: Scale, owners: Mapping[str, Trained], baselines: Iterable[str], *, weights: bool
) -> Iterator[tuple[dict[str, str], Marked]]:
    """A scheme that reads the suspect's `weights` is tried only where the thief keeps them."""
    rivals = [each for each in baselines if weights or not SCHEMES[each].white_box]
    for name, owner in owners.items():
        for scheme in _PUBLISHED, DEFAULT, *rivals:
            yield {"model": name, "scheme": scheme}, _marked(scale, owner, scheme)


def _owners_of(scale: Scale, sets: Iterable[str]) -> dict[str, Trained]:
    return {f"{d}, {n}": _owner(scale, d, n) for d in sets for n in _compared(scale)}


def _changed_inputs(change: str, strengths: Sequence[float], scale: Scale) -> Iterator[Row]:
    owners = _owners_of(scale, paper.SETS[: scale.attacked_sets])
    for labels, marked in _victims(scale, owners, scale.baselines, weights=False):
        yield Row({**labels, "attack": claims.UNTOUCHED, "strength": None}, [marked])
        for strength in strengths:
            job = ChangedInputs(marked, change, strength, scale.attack_test_images)
            yield Row({**labels, "attack": change, "strength": strength}, [job])


def _before_and_after(labels: dict[str, str], jobs: Sequence[Attacked]) -> Iterator[Row]:
    yield Row({**labels, "attack": claims.UNTOUCHED}, [jobs[0].marked])
    for job in jobs:
        yield Row({**labels, "attack": job.attack}, [job])


def _changed_weights(attacks: Sequence[str], scale: Scale) -> Iterator[Row]:
    owners = _owners_of(scale, paper.SETS[: scale.attacked_sets])
    for labels, marked in _victims(scale, owners, scale.retrained_baselines, weights=True):
        yield from _before_and_after(labels, [Attacked(marked, each) for each in attacks])


def _extraction(scale: Scale) -> Iterator[Row]:
    def shared(data: Data) -> Trained:
        return Trained(replace(data, spare=True), scale.extraction[0], scale.epochs)

    sets = paper.SETS[: scale.attacked_sets]
    owners = {name: shared(scale.watermark_sets[name]) for name in sets}
    for labels, marked in _victims(scale, owners, scale.retrained_baselines, weights=False):
        job = Attacked(marked, "extract-soft-across", scale.extraction[1], scale.extraction_epochs)
        yield from _before_and_after(labels, [job])


def _transfer(scale: Scale) -> Iterator[Row]:
    owners = _owners_of(scale, ["CIFAR-100"])
    for labels, marked in _victims(scale, owners, scale.retrained_baselines, weights=True):
        yield from _before_and_after(labels, [Attacked(marked, "transfer", outside=scale.cifar10)])


_EVIDENCE = (
    ' The paper\'s "effectiveness" is ambiguous. For its scheme, `published`, `gap` is the '
    "accuracy on the recovered images less that on the forgotten ones, and `t` is its statistic, "
    "with each set split in three; it accuses above 3.75. `unlearning` is certmark's default, with "
    "a proved p-value from labels alone. A baseline's `score` is its trigger accuracy, or its "
    "share of bits."
)
_NO_PLOT = " The paper's plot is not available."
_MARKING = "accuracy", "loss", "forgotten", "gap", "t", "t unmarked", "log10_p"
_AFTER = "accuracy", "gap", "t", "t unmarked", "log10_p", "score"
_MEASURES = "gap", "log10_p", "score", "accuracy"
_BY_STRENGTH = Plot("strength", _MEASURES, lines="scheme", panels="model")
_BY_ATTACK = Plot("attack", _MEASURES, lines="scheme", panels="model")

RECIPES = (
    Recipe(
        "watermark-table-1",
        "Accuracy of the unmarked models",
        "Test accuracy, for three data sets and three networks.",
        _accuracies,
        ("accuracy",),
        claims.ACCURACIES,
    ),
    Recipe(
        "watermark-table-2",
        "The ratio of left-out to forgotten images",
        "A tenth of one CIFAR-10 class is forgotten, and `ring` times as many are left out."
        + _EVIDENCE,
        partial(_sweep, "ring", paper.TABLE_2),
        _MARKING,
        claims.RATIO,
    ),
    Recipe(
        "watermark-table-3",
        "The threshold τ",
        "The images of one CIFAR-10 class within τ of an anchor are forgotten. Twice as many are "
        f"left out, or above τ = {_WIDEST_TAU} as many." + _EVIDENCE,
        partial(_sweep, "tau", paper.TABLE_3),
        _MARKING,
        claims.TAU,
    ),
    Recipe(
        "watermark-table-4",
        "Three data sets by three networks",
        "The test accuracy that marking loses, and the evidence that it leaves." + _EVIDENCE,
        _every_model,
        ("accuracy", "loss", "gap", "t", "t unmarked", "log10_p"),
        claims.EVERY_MODEL,
    ),
    Recipe(
        "watermark-table-5",
        "The baselines",
        "The same for each baseline, all embedded by fine-tuning." + _EVIDENCE,
        _every_scheme,
        ("accuracy", "loss", "gap", "t", "log10_p", "score"),
        claims.BASELINES,
    ),
    Recipe(
        "watermark-table-6",
        "The weight β",
        "β weighs forgetting against recovering, on CIFAR-10." + _EVIDENCE,
        partial(_sweep, "beta", paper.TABLE_6),
        _MARKING,
        claims.BETA,
    ),
    Recipe(
        "watermark-table-7",
        "Without the selection of similar images",
        "As many images of the class are forgotten, chosen at random." + _EVIDENCE,
        partial(_ablation, "similar", paper.TABLE_7),
        _MARKING,
        (claims.step_is_needed("Forgetting random images leaves little mark", "0.166 to 0.222"),),
    ),
    Recipe(
        "watermark-table-8",
        "Without forgetting",
        "The chosen images are only left out of the training." + _EVIDENCE,
        partial(_ablation, "forget", paper.TABLE_8),
        _MARKING,
        (claims.step_is_needed("Recovering alone leaves little mark", "0.1 to 0.2"),),
    ),
    Recipe(
        "watermark-table-9",
        "Without recovering",
        "The model is only trained to forget." + _EVIDENCE,
        partial(_ablation, "recover", paper.TABLE_9),
        _MARKING,
        claims.RECOVERY,
    ),
    Recipe(
        "watermark-figure-3",
        "The trends over the left-out ratio and τ",
        "Tables 2 and 3, drawn." + _NO_PLOT + _EVIDENCE,
        _both_sweeps,
        _MARKING,
        claims.TREND,
        Plot("value", ("gap", "accuracy"), lines="scheme", panels="setting"),
    ),
    Recipe(
        "watermark-figure-4",
        "JPEG compression",
        "The evidence at seven JPEG qualities. The paper does not list its own."
        + _NO_PLOT
        + _EVIDENCE,
        partial(_changed_inputs, "jpeg", _QUALITIES),
        _AFTER,
        claims.JPEG,
        _BY_STRENGTH,
    ),
    Recipe(
        "watermark-figure-5",
        "Gaussian blur",
        "The evidence after blurs of five σ, in a window of 5 pixels. The paper varies the window, "
        "and does not list its sizes." + _NO_PLOT + _EVIDENCE,
        partial(_changed_inputs, "blur", _BLURS),
        _AFTER,
        claims.BLUR,
        _BY_STRENGTH,
    ),
    Recipe(
        "watermark-figure-6",
        "Fine-tuning",
        "The evidence after 5 epochs of SGD on a third of the training images, at a rate of 0.001 "
        "and at ten times that. The paper gives no rate." + _NO_PLOT + _EVIDENCE,
        partial(_changed_weights, ("fine-tune", "fine-tune-10x")),
        _AFTER,
        claims.FINE_TUNING,
        _BY_ATTACK,
    ),
    Recipe(
        "watermark-figure-7",
        "Fine-pruning",
        "The evidence after the last layer's least active inputs are dropped, and 10 epochs of "
        "fine-tuning at 0.001." + _NO_PLOT + _EVIDENCE,
        partial(_changed_weights, ("fine-prune",)),
        _AFTER,
        claims.FINE_PRUNING,
        _BY_ATTACK,
    ),
    Recipe(
        "watermark-figure-8",
        "Retraining in another architecture",
        "The evidence in a new network that learnt the marked model's scores. The owner trains on "
        "60% of the training images and the thief asks about the rest, so the thief never sees a "
        "forgotten image; the paper's thief has parts of the training set." + _NO_PLOT + _EVIDENCE,
        _extraction,
        _AFTER,
        claims.EXTRACTION,
        _BY_ATTACK,
    ),
    Recipe(
        "watermark-figure-9",
        "Transfer learning",
        "The evidence, from answers alone, after a CIFAR-100 model gets a new last layer and is "
        "trained for CIFAR-10. The paper does not say how it reads the old classes from such a "
        "model; it may have put the old layer back." + _NO_PLOT + _EVIDENCE,
        _transfer,
        _AFTER,
        claims.TRANSFER,
        _BY_ATTACK,
    ),
)
