import numpy as np
import pytest
import torch
from torch import nn

from certmark.process_group import ALONE
from certmark.training import gradients
from certmark.training.trainable import Learner

ROWS = np.arange(64)


def planned(*middle, side=16, update_statistics=True):
    """Its activations take about 64 bytes for each pixel of each image."""
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 16, 1), *middle, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    network = Learner(nn.Sequential(*layers, nn.Linear(16, 3)), torch.device("cpu"))
    images, labels = torch.rand(64, 1, side, side), torch.arange(64) % 3

    def objective(forward, rows, _):
        outputs = forward(images[rows])
        assert outputs.dtype == torch.float32
        return nn.functional.cross_entropy(outputs, labels[rows])

    how = {"update_statistics": update_statistics}
    return network, gradients.Gradients(network, objective, ROWS, ALONE, **how)


def slopes(network, plan):
    plan.compute(ROWS, 0, 0)
    return torch.cat([each.grad.flatten() for each in network.parameters()])


class ThroughNumPy(nn.Module):
    def forward(self, features):
        return features / float(features.detach().numpy().max())


class FarFromZero(nn.Module):
    def forward(self, features):
        return features + 1000 - 1000


@pytest.fixture
def native(monkeypatch):
    monkeypatch.setattr(gradients, "has_bfloat16", lambda _: True)
    monkeypatch.setattr(gradients, "_FLOPS_PER_BYTE", 0)


def test_only_large_steps_are_in_mixed_precision(native):
    assert not planned()[1].mixed
    network, plan = planned(side=64)
    assert plan.mixed
    rounded, plan.mixed = slopes(network, plan), False
    exact = slopes(network, plan)
    assert rounded.dtype == torch.float32
    assert 0 < (rounded - exact).norm() < 0.2 * exact.norm()


@pytest.mark.parametrize(("layer", "mixed"), [(nn.Identity, True), (ThroughNumPy, False)])
def test_a_frozen_network_shares_the_precision_and_can_forbid_it(native, layer, mixed):
    network, types = Learner(nn.Conv2d(1, 16, 1), torch.device("cpu")), []
    frozen, images = nn.Sequential(nn.Conv2d(16, 16, 1), layer()), torch.rand(64, 1, 64, 64)
    frozen.register_forward_hook(lambda _, __, outputs: types.append(outputs.dtype))

    def objective(forward, rows, _):
        return forward(forward(images[rows]), frozen).square().mean()

    plan = gradients.Gradients(network, objective, ROWS, ALONE, update_statistics=False)
    assert slopes(network, plan).any()
    assert plan.mixed == mixed == (types[-1] == torch.bfloat16)


def test_a_cpu_mixes_only_for_networks_that_are_mostly_arithmetic(monkeypatch):
    monkeypatch.setattr(gradients, "has_bfloat16", lambda _: True)
    assert planned(nn.Conv2d(16, 16, 5, padding=2), side=40)[1].mixed
    assert not planned(nn.Conv2d(16, 16, 5, padding=2, groups=16), side=40)[1].mixed


def test_bfloat16_is_never_emulated(monkeypatch):
    monkeypatch.setattr(gradients, "has_bfloat16", lambda _: False)
    assert not planned(side=64)[1].mixed


@pytest.mark.parametrize("layer", [ThroughNumPy, FarFromZero])
def test_a_module_that_cannot_take_bfloat16_trains_in_float32(native, layer):
    network, plan = planned(layer(), side=64)
    assert not plan.mixed and slopes(network, plan).isfinite().all()


def test_pieces_fit_the_room_and_give_the_same_gradients(monkeypatch):
    whole = planned()
    monkeypatch.setattr(gradients, "_CPU_ROOM", 200_000)
    cut = planned()
    assert (whole[1].pieces, cut[1].pieces) == (1, 8)
    assert torch.allclose(slopes(*whole), slopes(*cut), atol=1e-5)


def test_batch_statistics_get_enough_images_and_planning_leaves_them_alone(monkeypatch):
    monkeypatch.setattr(gradients, "_CPU_ROOM", 200_000)
    assert planned(norm := nn.BatchNorm2d(16))[1].pieces == 4
    assert norm.num_batches_tracked == 0 and norm.training
    assert planned(nn.BatchNorm2d(16), update_statistics=False)[1].pieces == 16
    monkeypatch.setattr(gradients, "_CPU_ROOM", 2000)
    assert planned(nn.BatchNorm2d(16))[1].pieces == 16
