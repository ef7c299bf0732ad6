"""Attacks by a thief who tunes them: each is as hard as it can be within five points of accuracy.

They train by AdamW, which suits pretrained models where the toolbox's SGD can ruin them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from certmark.attacks.fine_tuning import stolen, with_last_layer
from certmark.attacks.pruning import prune
from certmark.attacks.results import BEARABLE_LOSS
from certmark.attacks.thief import Surrogate, Thief
from certmark.data.images import Images, Indices
from certmark.data.sampling import limited
from certmark.models.classifier import Classifier
from certmark.process_group import ALONE
from certmark.progress import log
from certmark.training.augment import shift_and_mirror
from certmark.training.features import Features, linear_probe
from certmark.training.gradients import Gradients
from certmark.training.loop import Forward, Schedule, steps_for
from certmark.training.trainable import Trainable
from certmark.watermark.tuning import measured_accuracy

BATCH_SIZE, ADAMW_RATE = 32, 1e-4
_EPOCHS = 3
_RATES = 3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5
_FIRST_RATE = 0.005  # of the weights' usual size
_SHRINKS = 2.0, 1.0, 0.5, 0.25, 0.1  # natural logarithms
_PRUNED = 0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1
_MOST_PROBED, _MOST_PIXELS = 1000, 2**25
_FORGED, _FORGED_PER_STEP = 32, 4
_ADVERSARIAL_STEP, _INVERSION_STEPS = 4 / 255, 20

Loss = Callable[[Tensor, Tensor], Tensor]


def trained(
    thief: Thief,
    model: Classifier,
    images: Images,
    rate: float,
    *,
    steps: int | None = None,
    batch_size: int = BATCH_SIZE,
    targets: Tensor | None = None,
    loss: Loss = functional.cross_entropy,
    forged: tuple[Tensor, Tensor] | None = None,
    shrink: float = 0,
    stage: str = "",
) -> Classifier:
    """All layers. A few `forged` images, with their probabilities, join each batch. Weight decay
    alone would `shrink` the weights by so much."""
    network = Trainable(model, images)
    wanted = torch.from_numpy(images.required_labels("attack")) if targets is None else targets

    def objective(forward: Forward, rows: Indices, _: float) -> Tensor:
        inputs = shift_and_mirror(network.tensor(images.batch(rows)), mirror=False)
        if forged is None:
            return loss(forward(inputs), wanted[rows].to(network.device))
        count = math.ceil(len(rows) * _FORGED_PER_STEP / batch_size)
        chosen = torch.randint(len(forged[0]), (count,))
        extra, theirs = forged[0][chosen], forged[1][chosen]
        logits = forward(torch.cat([inputs, extra]))
        errors = loss(logits[: len(rows)], wanted[rows].to(network.device))
        return errors + functional.cross_entropy(logits[len(rows) :], theirs) / 2

    steps = steps or steps_for(_EPOCHS, len(images), batch_size)
    matrices, others = ([e for e in network.parameters() if (e.ndim > 1) == at] for at in (1, 0))
    decay = max(0.01, shrink / (rate * steps / 2))
    groups = [{"params": matrices, "weight_decay": decay}, {"params": others, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, rate, fused=True)
    rows, schedule = np.arange(len(images)), Schedule(steps, batch_size, rate)
    depends_on = stage, rate, shrink
    thief.trainer.fit(
        network, objective, rows, schedule, "Attacking", *depends_on, optimizer=optimizer
    )
    return network.result()


def with_new_head(model: Classifier, images: Images, targets: Tensor, classes: int) -> Classifier:
    """Its last layer is replaced by one that is fitted to the `targets`, on some of the images."""
    some, rows = limited(images, _MOST_PROBED)
    network = Trainable(model, some)
    head = linear_probe(Features(network, some).of(some)[0], targets[rows], max(2, classes))
    return with_last_layer(model, network, some, head)


def _hardest(
    thief: Thief, attempt: Callable[[float], Classifier], levels: Sequence[float], first: int = 0
) -> tuple[Classifier, float]:
    """The hardest of the `levels` that keeps the accuracy, or else the gentlest. The search goes
    either way from the `first`."""
    test = limited(thief.test, max(100, _MOST_PIXELS // thief.test.dimension))[0]
    floor = measured_accuracy(thief.model, test) - BEARABLE_LOSS

    def tried(level: float) -> tuple[Classifier, bool]:
        model = attempt(level)
        return model, measured_accuracy(model, test) >= floor

    (model, kept), at = tried(levels[first]), first
    while kept and at > 0 and (harder := tried(levels[at - 1]))[1]:
        model, at = harder[0], at - 1
    while not kept and at + 1 < len(levels):
        model, kept = tried(levels[(at := at + 1)])
    return model, levels[at]


def _at_hardest_rate(thief: Thief, attempt: Callable[[float], Classifier]) -> Surrogate:
    """No attack that does more than fine-tuning bears a higher rate."""
    if "rate" not in thief.learnt:
        fine_tune(thief)
    return Surrogate(_hardest(thief, attempt, _RATES[_RATES.index(thief.learnt["rate"]) :])[0])


def fine_tune(thief: Thief) -> Surrogate:
    sizes = [float(each.detach().std()) for each in stolen(thief).parameters() if each.ndim > 1]
    first = int(np.abs(np.log(np.array(_RATES) / (_FIRST_RATE * np.median(sizes)))).argmin())
    attempt = partial(trained, thief, thief.model, thief.labelled)
    model, thief.learnt["rate"] = _hardest(thief, attempt, _RATES, first)
    log.info("The hardest rate that keeps the accuracy is %g", thief.learnt["rate"])
    return Surrogate(model)


def fine_tune_gently(thief: Thief) -> Surrogate:
    """At the usual rate for a pretrained model."""
    return Surrogate(trained(thief, thief.model, thief.labelled, ADAMW_RATE))


def regularise(thief: Thief) -> Surrogate:
    if "rate" not in thief.learnt:
        fine_tune(thief)
    rate = thief.learnt["rate"] / 2  # which leaves some of the accuracy for the decay to spend

    def attempt(shrink: float) -> Classifier:
        return trained(thief, thief.model, thief.labelled, rate, shrink=shrink)

    return Surrogate(_hardest(thief, attempt, _SHRINKS, len(_SHRINKS) // 2)[0])


def prune_hardest(thief: Thief) -> Surrogate:
    return Surrogate(
        _hardest(thief, lambda e: prune(thief, e).model, _PRUNED, len(_PRUNED) // 2)[0]
    )


def seam(thief: Thief) -> Surrogate:
    """Zhu et al., 2023: an epoch on wrong labels makes it forget, and clean images restore it."""
    images, classes = thief.labelled, thief.model.classes or 2
    steps = np.random.default_rng(thief.seed).integers(1, classes, len(images))
    wrong = replace(images, labels=(images.required_labels("attack") + steps) % classes)

    def attempt(rate: float) -> Classifier:
        once = steps_for(1, len(images), BATCH_SIZE)
        forgetful = trained(thief, thief.model, wrong, rate, steps=once, stage="-forget")
        return trained(thief, forgetful, images, rate)

    return _at_hardest_rate(thief, attempt)


def wrk(thief: Thief) -> Surrogate:
    """A new last layer; then training with adversarial images under random labels."""
    images, classes = thief.labelled, thief.model.classes or 2
    labels, network = torch.from_numpy(images.required_labels("attack")), stolen(thief)
    some, rows = limited(images, _FORGED)
    own = labels[rows].to(network.device)
    start = network.tensor(some.batch())
    change = _optimised(network, start, lambda out, at: -functional.cross_entropy(out, own[at]), 2)
    random = torch.from_numpy(np.random.default_rng(thief.seed).integers(classes, size=len(own)))
    forged = change, functional.one_hot(random, classes).float().to(network.device)
    model = with_new_head(thief.model, images, labels, classes)
    return _at_hardest_rate(thief, partial(trained, thief, model, images, forged=forged))


def dehydra(thief: Thief) -> Surrogate:
    """Lu et al., 2024: images are inverted from each class, and the model unlearns them."""
    network, classes = stolen(thief), thief.model.classes or 2
    generator = torch.Generator().manual_seed(thief.seed or 0)
    start = 0.5 + 0.1 * torch.randn(_FORGED, *thief.labelled.shape, generator=generator)
    wanted = (torch.arange(_FORGED) % classes).to(network.device)
    inverted = _optimised(
        network,
        start.to(network.device),
        lambda out, at: functional.cross_entropy(out, wanted[at]),
        _INVERSION_STEPS,
    )
    forged = inverted, inverted.new_full((_FORGED, classes), 1 / classes)
    return _at_hardest_rate(
        thief, partial(trained, thief, thief.model, thief.labelled, forged=forged)
    )


def _optimised(
    network: Trainable, images: Tensor, loss: Callable[[Tensor, Indices], Tensor], steps: int
) -> Tensor:
    """By the gradient's signs."""
    images, rows = images.clone().requires_grad_(), np.arange(len(images))
    gradients = Gradients(
        network.requires_grad_(False),
        lambda forward, at, _: loss(forward(images[at]), at),
        rows,
        ALONE,
        update_statistics=False,
    )
    for step in range(steps):
        images.grad = None
        gradients.compute(rows, step, 0)
        assert images.grad is not None
        images.data.sub_(_ADVERSARIAL_STEP * images.grad.sign()).clamp_(0, 1)
    return images.detach()
