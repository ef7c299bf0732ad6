"""The queries that are made for a pretrained student: crops of photos, and steered pictures."""

import numpy as np
import pytest
import torch
from helpers import Counting
from PIL import Image
from torch import nn

import certmark
from certmark.data.images import Images
from certmark.distillation.crops import Crops
from certmark.distillation.steering import Steering
from certmark.distillation.transfer_set import QueryImages, held_out
from certmark.models.answers import Answers

BRIEF = {"epochs": 1, "allow_chance": True, "seed": 0}


def learnt():
    """Small, and passes for pretrained."""
    layers = nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(2)
    layers[1].weight.data += torch.rand(8)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 5)).eval()


def colours(images):
    return 20 * images.mean((2, 3)) - 10


def test_crops_favour_rare_classes_and_spare_held_out_photos():
    """Each photo is of one shade, which is its number."""
    photos = Images.of(np.arange(200, dtype=np.uint8).repeat(64).reshape(200, 1, 8, 8))
    labels = (np.arange(200) >= 180).astype(np.int64)
    crops = Crops(photos, (1, 4, 4), b"secret").propose(Answers(labels, None), 1000)
    parents = crops[:, 0, 0, 0]
    assert 0.45 < labels[parents].mean() < 0.55 and not held_out(200, 200)[parents].any()


def test_crops_for_a_small_model_have_detail_that_its_own_size_loses(tmp_path):
    """At the model's size these stripes are half a pixel wide, and blur into grey."""
    for number in range(24):
        stripes = (np.arange(48) // 2 % 2 * 255).astype(np.uint8)
        pixels = np.broadcast_to(stripes[:, None, None], (48, 48, 3)).copy()
        pixels[..., 1:] = np.roll([10 * number, 5], number)
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
    contrasts = []

    def box(images):
        down, across = (images[:, 0].diff(dim=at).abs().mean((1, 2)) for at in (1, 2))
        contrasts.extend((down - across).tolist())
        return colours(images)

    model = certmark.load_model(box, input_shape=(3, 12, 12))
    certmark.distil(model, images=tmp_path, arch=learnt(), queries=200, **BRIEF)
    assert max(contrasts[:24]) < 0.05 and np.mean(np.array(contrasts[24:]) > 0.08) > 0.1


def test_steered_pictures_are_more_clearly_of_their_class():
    tints = torch.rand(300, 3, 1, 1) * 0.3 + 0.35
    pixels = ((tints + 0.03 * torch.randn(300, 3, 16, 16)) * 255).byte()
    logits, rows = colours(pixels / 255), torch.arange(300)
    asked = QueryImages(Images.of(pixels.numpy()), (3, 16, 16), 300)
    steering = Steering(asked, lambda _: certmark.load_model(learnt()))
    made = steering.propose(rows, logits, rows[:40], torch.Generator())
    own = logits[:40].argmax(1, keepdim=True)
    before, after = (each.softmax(1).gather(1, own) for each in (logits[:40], colours(made / 255)))
    assert made.dtype == torch.uint8 and after.mean() > before.mean() + 0.15


@pytest.mark.parametrize("labels_only", [False, True])
def test_with_no_images_a_pretrained_student_steers_within_the_budget(labels_only, monkeypatch):
    steered, honest = [], Steering.propose

    def recording(*given):
        made = honest(*given)
        steered.extend(each.numpy().tobytes() for each in made)
        return made

    monkeypatch.setattr(Steering, "propose", recording)
    sent = []

    def answer(images):
        sent.extend((each * 255).round().byte().numpy().tobytes() for each in images)
        return colours(images).argmax(1) if labels_only else colours(images)

    box = Counting(answer)
    model = certmark.load_model(box, input_shape=(3, 16, 16))
    run = {"arch": learnt(), "queries": 700, **BRIEF}
    assert certmark.distil(model, **run, estimate=True).queries == 700 and box.sent == 0
    steered.clear()
    result = certmark.distil(model, **run)
    assert result.queries == box.sent <= 700 and len(set(steered) & set(sent)) > 30


@pytest.mark.parametrize("side", [32, 96])
@pytest.mark.parametrize("via", ["substitute", "denoiser"])
def test_a_job_on_photos_is_estimated_and_keeps_its_budget(side, via):
    photos = np.random.default_rng(0).integers(256, size=(24, 2, 2, 3), dtype=np.uint8)
    photos, box = photos.repeat(side // 2, 1).repeat(side // 2, 2), Counting(colours)
    run = {"images": photos, "arch": learnt(), "queries": 80, "via": via, **BRIEF}
    assert certmark.harden(box, "gaussian:0.25", **run, estimate=True).queries == 80
    assert certmark.harden(box, "gaussian:0.25", **run).queries == box.sent <= 80
