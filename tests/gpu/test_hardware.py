"""What no stand-in can show: a GPU's own rounding and memory."""

import numpy as np
import pytest
import torch
from helpers import half_space, task
from torch import nn

import certmark
from certmark.models.client import Client
from certmark.models.loading import as_classifier
from certmark.training import gradients

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_float32_keeps_more_than_ten_bits():
    module = nn.Sequential(nn.Conv2d(3, 64, 3), nn.Conv2d(64, 64, 3), nn.Flatten())
    module.append(nn.Linear(64 * 12 * 12, 10))
    images = torch.rand(256, 3, 16, 16)
    logits = Client(as_classifier(module, "cuda")).query(images.numpy()).logits
    exact = module.double()(images.double()).detach().numpy()
    assert np.abs(logits - exact).max() < 1e-4 * exact.std()


def test_a_batch_that_the_card_cannot_hold_is_taken_in_pieces():
    def take_room(_, inputs):
        torch.empty(len(inputs[0]), room // 100, dtype=torch.uint8, device="cuda")

    room, plane = torch.cuda.mem_get_info()[0], half_space([1, 1, 1, 1], 0.25)
    plane.register_forward_pre_hook(take_room)
    client = Client(as_classifier(plane, "cuda"))
    assert client.query(np.ones((1000, 1, 2, 2), np.float32)).labels.tolist() == [1] * 1000
    assert client.runtime.short_of_memory
    torch.cuda.empty_cache()


def test_training_learns_in_mixed_precision(monkeypatch):
    if not gradients.has_bfloat16(torch.device("cuda")):
        pytest.skip("the card has no bfloat16")
    plans, honest = [], gradients.Gradients.compute
    monkeypatch.setattr(gradients, "_WORTH_MIXING", 0)
    monkeypatch.setattr(
        gradients.Gradients,
        "compute",
        lambda plan, *rest: plans.append(plan) or honest(plan, *rest),
    )
    model = certmark.train("small-cnn", task(1000), epochs=8, device="cuda", seed=0).model
    assert plans[-1].mixed and certmark.inspect(model, task(200, seed=1)).accuracy > 0.9
