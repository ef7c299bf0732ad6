"""The paper's baseline: a denoiser trained by estimating the black box's gradients with queries.

Zhang et al.'s ZO-AE-DS learns an autoencoder to shrink the space that the gradient is estimated in.
Here the random directions are smooth instead, at a quarter of the resolution.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from certmark.data.images import Images, Shape
from certmark.data.procedural import pictures_in_blocks
from certmark.distillation.denoising import as_model, train_denoiser
from certmark.distillation.job import Distillation, Spent
from certmark.distillation.paid_training import ask, train_on_queries
from certmark.errors import InputError
from certmark.models.architectures import Denoiser
from certmark.models.classifier import Classifier
from certmark.models.runtimes.denoised import behind_denoiser
from certmark.noise import Noise
from certmark.training.hyperparameters import Hyperparameters
from certmark.training.loop import Parts

_BATCH_SIZE = 16
_DIRECTIONS = 14
_STEP = 5e-3
_RATE = 1e-4
_PROCEDURAL_PIXELS = 2**24
_COST = _BATCH_SIZE * (_DIRECTIONS + 2)


class _Plan(str):
    """Ledgers file a plan under its `repr`, which for this one was that of a class now gone."""

    def __repr__(self) -> str:
        return self.replace(Hyperparameters.__name__, "Course", 1)


def denoiser_by_queries(job: Distillation, chosen: Hyperparameters) -> tuple[Classifier, Spent]:
    """First on pixel error, which is free; then for the black box's own clean answers."""
    assert chosen.noise is not None
    noise, group = chosen.noise, job.trainer.group
    if job.budget < _COST:
        raise InputError(f"the published method needs --queries {_COST} or more")
    group.require_same("images and options", (job.inputs[1:], chosen))
    images = job.real or _procedural(job.shape)
    free = replace(chosen, consistency=0, most_steps=3000)
    denoiser = train_denoiser(job, images, np.arange(len(images)), free, None, None)
    weights, spent = group.from_leader(lambda: _fine_tune(denoiser, job, images, noise, chosen))
    denoiser.load_state_dict(weights)
    job.trainer.finish(model := as_model(denoiser, job, noise))
    return behind_denoiser(model, job.box.model), spent


def _procedural(shape: Shape) -> Images:
    batches = max(1, min(150, _PROCEDURAL_PIXELS // (128 * int(np.prod(shape)))))
    random = torch.Generator().manual_seed(0)
    return Images.of(pictures_in_blocks(128 * batches, shape, random, 128).numpy())


def _fine_tune(
    denoiser: Denoiser, job: Distillation, images: Images, noise: Noise, chosen: Hyperparameters
) -> tuple[dict[str, Tensor], Spent]:
    box, optimizer = job.box, torch.optim.Adam(denoiser.parameters(), _RATE)
    parts: Parts = {"denoiser": denoiser, "adam": optimizer}
    channels, height, width = job.shape
    with job.paying("zeroth order", _Plan(chosen)) as (_, secret), torch.random.fork_rng([]):

        def take_step(_: float, random: torch.Generator) -> None:
            torch.default_generator.manual_seed(random.initial_seed() // 2)
            rows = torch.randint(len(images), (_BATCH_SIZE,), generator=random)
            clean = torch.from_numpy(images.batch(rows.numpy()))
            wanted = ask(box, clean)
            if wanted.ndim == 1:
                raise InputError("gradients cannot be estimated from bare labels; drop --method")
            noisy = noise.perturb(clean).clamp(*noise.useful_range or (-np.inf, np.inf))
            denoised = denoiser(noisy.to(job.trainer.device)).cpu()

            coarse = _BATCH_SIZE * _DIRECTIONS, channels, -(-height // 4), -(-width // 4)
            directions = functional.interpolate(
                torch.randn(coarse, generator=random), (height, width), mode="bilinear"
            ).unflatten(0, (_DIRECTIONS, _BATCH_SIZE))
            moves = torch.cat([0 * directions[:1], _STEP * directions])
            logits = ask(box, (denoised + moves).clamp(0, 1).flatten(0, 1))
            losses = -(
                logits.unflatten(0, (-1, _BATCH_SIZE)).log_softmax(2) * wanted.softmax(1)
            ).sum(2)
            slopes = (losses[1:] - losses[0]) / _STEP
            optimizer.zero_grad()
            denoised.backward((slopes[..., None, None, None] * directions).mean(0) / _BATCH_SIZE)
            optimizer.step()

        train_on_queries(box, parts, secret, _COST, take_step)
    weights = {name: tensor.cpu() for name, tensor in denoiser.state_dict().items()}
    return weights, job.spent
