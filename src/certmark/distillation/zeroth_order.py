"""The paper's baseline: a denoiser trained by estimating the black box's gradients with queries.

Zhang et al.'s ZO-AE-DS learns an autoencoder to shrink the space that the gradient is estimated in.
Here the random directions are smooth instead, at a quarter of the resolution.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from certmark.data.images import Images
from certmark.data.procedural import pictures_in_blocks
from certmark.distillation.denoising import as_model, train_denoiser
from certmark.distillation.ledger import open_ledger
from certmark.distillation.paid_training import Parts, ask, train_on_queries
from certmark.distillation.setup import Setup
from certmark.distillation.student import Spent
from certmark.errors import InputError
from certmark.models.architectures import Denoiser
from certmark.models.classifier import Classifier
from certmark.models.denoised import behind_denoiser
from certmark.noise import Noise
from certmark.team import current_team
from certmark.training.course import Course

_BATCH_SIZE = 16
_DIRECTIONS = 14
_STEP = 5e-3
_RATE = 1e-4
_PROCEDURAL_PIXELS = 2**24
_COST = _BATCH_SIZE * (_DIRECTIONS + 2)


def denoiser_by_queries(setup: Setup, course: Course) -> tuple[Classifier, Spent]:
    """First on pixel error, which is free; then for the black box's own clean answers."""
    assert course.noise is not None
    noise, order, team = course.noise, setup.order, current_team()
    if order.budget < _COST:
        raise InputError(f"the published method needs --queries {_COST} or more")
    team.require_same("images and options", (setup.job[1:], course))
    images = order.real or _procedural(setup)
    free = replace(course, consistency=0, most_steps=3000)
    denoiser, checkpoint = train_denoiser(setup, images, np.arange(len(images)), free, None, None)
    weights, spent = team.from_leader(lambda: _fine_tune(denoiser, setup, images, noise, course))
    denoiser.load_state_dict(weights)
    model = as_model(denoiser, setup, noise)
    checkpoint.discard()
    return behind_denoiser(model, order.box), spent


def _procedural(setup: Setup) -> Images:
    shape, random = setup.order.shape, torch.Generator().manual_seed(0)
    batches = max(1, min(150, _PROCEDURAL_PIXELS // (128 * int(np.prod(shape)))))
    return Images.of(pictures_in_blocks(128 * batches, shape, random, 128).numpy())


def _fine_tune(
    denoiser: Denoiser, setup: Setup, images: Images, noise: Noise, course: Course
) -> tuple[dict[str, Tensor], Spent]:
    order, optimizer = setup.order, torch.optim.Adam(denoiser.parameters(), _RATE)
    parts: Parts = {"denoiser": denoiser, "adam": optimizer}
    channels, height, width = order.shape
    with open_ledger(order.ledger, order.box) as ledger, torch.random.fork_rng(devices=[]):
        secret = order.begin(ledger, "zeroth order", course)

        def take_step(_: float, random: torch.Generator) -> None:
            torch.default_generator.manual_seed(random.initial_seed() // 2)
            rows = torch.randint(len(images), (_BATCH_SIZE,), generator=random)
            clean = torch.from_numpy(images.batch(rows.numpy()))
            wanted = ask(ledger, order, clean)
            if wanted.ndim == 1:
                raise InputError("gradients cannot be estimated from bare labels; drop --method")
            noisy = noise.perturb(clean).clamp(*noise.useful_range or (-np.inf, np.inf))
            denoised = denoiser(noisy.to(order.device)).cpu()

            coarse = _BATCH_SIZE * _DIRECTIONS, channels, -(-height // 4), -(-width // 4)
            directions = functional.interpolate(
                torch.randn(coarse, generator=random), (height, width), mode="bilinear"
            ).unflatten(0, (_DIRECTIONS, _BATCH_SIZE))
            moves = torch.cat([0 * directions[:1], _STEP * directions])
            logits = ask(ledger, order, (denoised + moves).clamp(0, 1).flatten(0, 1))
            losses = -(
                logits.unflatten(0, (-1, _BATCH_SIZE)).log_softmax(2) * wanted.softmax(1)
            ).sum(2)
            slopes = (losses[1:] - losses[0]) / _STEP
            optimizer.zero_grad()
            denoised.backward((slopes[..., None, None, None] * directions).mean(0) / _BATCH_SIZE)
            optimizer.step()

        train_on_queries(ledger, parts, secret, ledger.budget // _COST, take_step)
    weights = {name: tensor.cpu() for name, tensor in denoiser.state_dict().items()}
    return weights, Spent(order.box.queries, ledger.reused, order.ledger)
