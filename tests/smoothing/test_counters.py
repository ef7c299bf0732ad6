"""The device's inner loop, on CUDA where there is one and else on the CPU."""

import numpy as np
import pytest
import torch
from helpers import half_space
from oracles import noise_and_reference
from scipy.stats import binomtest, norm
from torch import nn

from certmark import RunError
from certmark.devices import choose_device
from certmark.models.canaries import fixed_canaries
from certmark.models.client import Client
from certmark.models.loading import as_classifier
from certmark.noise import parse_noise, sampler_for
from certmark.noise.grid import GridSampler
from certmark.noise.on_device import DeviceNoise
from certmark.smoothing.counters import Chunk, DeviceCounter

SHAPE = 1, 2, 2
IMAGE = np.full(SHAPE, 128, np.uint8)
SAMPLER = GridSampler(parse_noise("gaussian:0.25"))


def counter_for(module, sampler=SAMPLER):
    client = Client(as_classifier(module, "auto"))
    client.query(fixed_canaries(SHAPE)[:4])
    return DeviceCounter(client, sampler, SHAPE)


@pytest.mark.parametrize("levels", [-100.5, 0.5, 40.5, 180.5])
@pytest.mark.parametrize("image", [IMAGE, np.full(SHAPE, 128.3 / 255, np.float32)])
def test_votes_have_the_ideal_probability(levels, image):
    votes = counter_for(half_space([1, 0, 0, 0], levels / 255)).count(
        [Chunk(image, seed, 200_000) for seed in range(5)]
    )
    assert [each.total() for each in votes] == [200_000] * 5
    ideal = norm.cdf((levels + 0.3 * (image.dtype != np.uint8)) / 255 / 0.25)
    assert binomtest(sum(each[1] for each in votes), 1_000_000, ideal).pvalue > 1e-4


class Cramped(nn.Module):
    def __init__(self, room):
        super().__init__()
        self.plane, self.room = half_space([1, 1, 1, 1], 0.1), room

    def forward(self, images):
        images -= 0.01
        if len(images) > self.room:
            raise torch.OutOfMemoryError
        return self.plane(images)


def test_running_out_of_memory_shrinks_the_batch_and_keeps_the_votes():
    chunks = [Chunk(IMAGE, 1, 700), Chunk(IMAGE, 2, 300)]
    cramped = counter_for(Cramped(100))
    assert cramped.count(chunks) == counter_for(Cramped(10**6)).count(chunks)
    assert cramped._client.runtime.batch_size(IMAGE.size) == 62


def test_splitting_noise_refuses_a_batch_that_shrinks():
    counter = counter_for(Cramped(100), sampler_for(parse_noise("splitting:0.5")))
    for _ in range(2):  # also when it shrank before the votes began
        with pytest.raises(RunError, match="could tip a vote"):
            counter.count([Chunk(IMAGE, 0, 400)])


@pytest.mark.parametrize("name", ["gaussian:0.25", "laplace:0.01", "uniform:0.5", "cauchy:10"])
def test_off_the_grid_every_pixel_is_the_exact_rounded_sum(name):
    sampler, device = sampler_for(parse_noise(name)), choose_device("auto")
    image = np.random.default_rng(0).random((3, 5, 7), np.float32)
    levels = (
        (DeviceNoise(sampler, device).draw(image, 7, 2000) * 255).round().double().cpu().numpy()
    )
    bits = torch.empty(levels.shape, dtype=torch.int64, device=device)
    bits.random_(-(2**63), None, generator=torch.Generator(device).manual_seed(7))
    chance = bits.cpu().numpy() * 2.0**-64 + 0.5
    lowest, highest = sampler.limits or (-np.inf, np.inf)
    below, above = (sampler.noise.cdf((levels + each) / 255 - image) for each in (-0.5, 0.5))
    assert ((below <= chance + 1e-12) | (levels == lowest)).all()
    assert ((chance < above + 1e-12) | (levels == highest)).all()


def test_nan_on_the_device_is_never_a_vote():
    plane = half_space([1, 1, 1, 1], 0.1)
    plane.register_forward_hook(lambda _, inputs, scores: scores.log() if len(scores) > 9 else None)
    with pytest.raises(RunError, match="NaN"):
        counter_for(plane).count([Chunk(IMAGE, 1, 100)])


def test_the_device_and_the_host_give_the_model_the_same_bits():
    noisy = counter_for(half_space([1, 1, 1, 1], 0)).noisy(Chunk(IMAGE, 0, 5000)).cpu().numpy()
    assert noisy.tobytes() == (np.rint(noisy * 255).astype(np.int16) / np.float32(255)).tobytes()


@pytest.mark.parametrize("name", ["laplace", "uniform", "gennorm,beta=0.75", "cauchy", "triangle"])
def test_every_noise_has_its_ideal_probability_on_the_device(name):
    noise, ideal = noise_and_reference(name, 0.25)
    counter = counter_for(half_space([1, 0, 0, 0], 70.5 / 255), sampler_for(noise))
    (votes,) = counter.count([Chunk(IMAGE, 0, 200_000)])
    assert binomtest(votes[1], 200_000, float(ideal.cdf(70.5 / 255))).pvalue > 1e-4


def test_the_device_cuts_far_tails_and_splits_as_the_host_does():
    plane, host = half_space([1, 1, 1, 1], 0), np.empty((3000, *SHAPE), np.float32)
    heavy, splitting = (sampler_for(parse_noise(name)) for name in ("cauchy:10", "splitting:0.5"))
    heavy.fill(host, IMAGE, 0)
    noisy = counter_for(plane, heavy).noisy(Chunk(IMAGE, 0, 3000)).cpu().numpy()
    assert (noisy.min(), noisy.max()) == (host.min(), host.max())
    splitting.fill(host[:99], IMAGE, 0, first=300)
    noisy = counter_for(plane, splitting).noisy(Chunk(IMAGE, 1, 99, first=300)).cpu().numpy()
    assert noisy.tobytes() == host[:99].tobytes()
