"""Losses for training under Gaussian noise, each for the same time from the same weights.

    python benchmarks/noise_training.py MODEL DATA [--weights FILE] [--sigma 0.5] [--seconds 60]

`consistency` is what `harden --via weights` uses. The accuracy is certified on DATA's val split.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch.nn import functional

import certmark
from certmark.models.client import settled
from certmark.noise import parse_noise
from certmark.training.hyperparameters import Hyperparameters
from certmark.training.loop import Schedule, _optimizer
from certmark.training.trainable import Trainable

RATE, ATTACK_STEPS, SCHEDULE_STEPS = 0.02, 4, 1000


def usual(network, chosen, images, labels, progress):
    return chosen.loss(network(chosen.inputs(images)[1]), labels, progress)


def unit(gradient):
    return functional.normalize(gradient.flatten(-3), dim=-1).view(gradient.shape)


def on_copies(network, noisy):
    return network(noisy.flatten(0, 1)).log_softmax(1).unflatten(0, noisy.shape[:2])


def smoothmix(network, chosen, images, labels, progress, weight=5):
    """Jeong et al., 2021: confidence falls along the way to an adversarial image."""
    sigma, far = chosen.noise.sigma, images.clone()
    noise = sigma * torch.randn(2, *images.shape)
    network.eval()
    for _ in range(ATTACK_STEPS):
        smoothed = on_copies(network, far.requires_grad_() + noise).logsumexp(0)
        (gradient,) = torch.autograd.grad(functional.nll_loss(smoothed, labels), far)
        far = (far + 2 * sigma * unit(gradient)).detach().clamp(0, 1)
    network.train()
    beliefs, share = on_copies(network, images + noise), torch.rand(len(images), 1) / 2
    near = beliefs.detach().exp().mean(0)
    wanted = (1 - share) * near + share / near.shape[1]
    mixed = on_copies(network, images.lerp(far, share[..., None, None]) + noise)
    mixing = functional.kl_div(mixed.mean(0), wanted, reduction="none").sum(1)
    right = near.argmax(1) == labels
    ramp = min(1, progress / 0.3)
    return functional.nll_loss(beliefs.mean(0), labels) + weight * ramp * (mixing * right).mean()


def cat_rs(network, chosen, images, labels, progress, copies=4, reach=1.0):
    """Jeong, Kim and Shin, 2023: an image's hardest copies are left out, as many as it gets wrong.
    One that gets all right learns the worst noise near them. Its target here is the network's own
    mean answer, since a second network's would take time to train."""
    noisy = images + chosen.noise.sigma * torch.randn(copies, *images.shape)
    beliefs = on_copies(network, noisy)
    errors = -beliefs.gather(2, labels.expand(copies, -1)[..., None])[..., 0]
    share = (beliefs.argmax(2) == labels).float().mean(0)
    kept = (torch.rand(copies, len(images)) < share).sum(0).clamp_min(1)
    loss = (errors.sort(0).values * (torch.arange(copies)[:, None] < kept)).mean()
    if not (sure := kept == copies).any():
        return loss
    noisy, wanted = noisy[:, sure], beliefs.detach().exp().mean(0)[sure]

    def divergence(change):
        beliefs = on_copies(network, noisy + change)
        return functional.kl_div(beliefs, wanted.expand_as(beliefs), reduction="none").sum(2)

    change = torch.zeros_like(noisy)
    network.eval()
    for _ in range(ATTACK_STEPS):
        (gradient,) = torch.autograd.grad(divergence(change.requires_grad_()).sum(), change)
        change = (change + 2 * reach / ATTACK_STEPS * unit(gradient)).detach()
        change = change.flatten(0, 1).renorm(2, 0, reach).view_as(noisy)
    worst = divergence(change).amax(0).sum() / len(images)
    network.train()
    return loss + worst


def trained(model, images, loss, chosen, seconds):
    network, schedule = Trainable(model, images).train(), Schedule(SCHEDULE_STEPS, 64, RATE, 0.01)
    optimizer, labels = _optimizer(network, schedule), torch.from_numpy(images.labels)
    peaks, random = [each["lr"] for each in optimizer.param_groups], np.random.default_rng(0)
    start, steps = time.process_time(), 0
    torch.manual_seed(0)
    while (progress := (time.process_time() - start) / seconds) < 1:
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * schedule.rate_share(int(progress * SCHEDULE_STEPS))
        rows, steps = random.integers(len(images), size=schedule.batch_size), steps + 1
        optimizer.zero_grad()
        loss(network, chosen, network.tensor(images.batch(rows)), labels[rows], progress).backward()
        optimizer.step()
    return network.eval().result(), steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--weights")
    parser.add_argument("--sigma", type=float, default=0.5)
    parser.add_argument("--seconds", type=float, default=60)
    given = parser.parse_args()
    images = certmark.load_data(given.data, "train")
    model = certmark.load_model(given.model, weights=given.weights, input_shape=images.shape)
    model, noise = settled(model, images.batch(slice(64))), parse_noise(f"gaussian:{given.sigma}")
    chosen = Hyperparameters(None, RATE, noise, mirror=False, shifted=0)
    for name, loss in {"consistency": usual, "SmoothMix": smoothmix, "CAT-RS": cat_rs}.items():
        network, steps = trained(model, images, loss, chosen, given.seconds)
        how = {"radii": [given.sigma * each for each in (1, 2)], "limit": 1000, "draws": 1000}
        with TemporaryDirectory() as folder:
            out = Path(folder, "rows.jsonl")
            result = certmark.certify(
                network, given.data, noise=noise, split="val", out=out, seed=0, **how
            )
        shown = {each.radius: round(100 * each.accuracy, 1) for each in result.certified_accuracy}
        print(f"{name}: {steps} steps, {shown}", flush=True)


if __name__ == "__main__":
    main()
