"""Any student, the pretrained one, and the defaults that follow the job."""

import copy
import hashlib
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import Counting, task
from safetensors.torch import save
from scipy.stats import norm
from services import on_loopback
from torch import nn

import certmark
from certmark import InputError, RunError
from certmark.data.images import Images
from certmark.data.standard import Published, StandardSet
from certmark.distillation.job import Distillation
from certmark.distillation.student import temperature_for
from certmark.distillation.transfer_set import TransferSet
from certmark.distillation.warm_start import warm_started
from certmark.models import pretrained, storage
from certmark.models.answers import Answers
from certmark.models.client import settled
from certmark.models.rescale import Rescale
from certmark.settings.training import DistilSettings
from certmark.training import trainer
from certmark.training.fine_tuning import SHRINKS, shrunk

IMAGES = task(300)[0]
PHOTOS = np.random.default_rng(0).integers(256, size=(40, 4, 4, 3), dtype=np.uint8)
PHOTOS = PHOTOS.repeat(8, 1).repeat(8, 2)
BRIEF = {"epochs": 1, "allow_chance": True, "seed": 0}
STEM = torch.randn(64, 3, 7, 7, generator=torch.Generator().manual_seed(0)) / 10


def colours(images):
    return 20 * images.mean((2, 3))


def serve(monkeypatch, weights):
    resnet = replace(pretrained.BACKBONES[pretrained.RESNET], weights=weights)
    monkeypatch.setitem(pretrained.BACKBONES, pretrained.RESNET, resnet)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves a file that has only the first layer's weights."""
    content, asked = save({"conv1.weight": STEM}), []
    file = Published("model.safetensors", len(content), hashlib.sha256(content).hexdigest())
    monkeypatch.setenv("CERTMARK_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("CERTMARK_DATA_MIRROR", raising=False)
    monkeypatch.setenv("no_proxy", "*")
    with on_loopback(lambda *request: asked.append(request) or content) as url:
        serve(monkeypatch, StandardSet(url.rstrip("/"), (file,)))
        yield asked


def test_photos_get_the_pretrained_student_whose_file_needs_no_download(hub, tmp_path):
    run = {"images": PHOTOS, "queries": 64, "rate": 1e-9, **BRIEF}
    result = certmark.distil(colours, out=tmp_path / "s.safetensors", **run)
    Distillation.of(DistilSettings(colours, images=PHOTOS))
    assert len(hub) == 1
    (tmp_path / "cache" / "imagenet-resnet18" / "model.safetensors").unlink()
    alone = certmark.load_model(result.out)
    assert alone.card.architecture == "imagenet-resnet18:48" and alone.card.substitute_for
    assert torch.allclose(alone.module[2].weight, STEM, atol=1e-5) and len(hub) == 1
    batch = PHOTOS[:4].transpose(0, 3, 1, 2).astype(np.float32) / 255
    assert np.allclose(alone.query(batch).logits, result.model.query(batch).logits, atol=1e-4)


def test_weights_with_another_hash_stop_the_job_before_any_query(hub, monkeypatch):
    served = pretrained.BACKBONES[pretrained.RESNET].weights
    serve(monkeypatch, replace(served, files=(replace(served.files[0], sha256="0" * 64),)))
    box = Counting(colours)
    with pytest.raises(RunError, match=r"SHA256.*--arch cnn, which needs no download"):
        certmark.harden(box, "gaussian:0.25", images=PHOTOS)
    assert box.sent == 0
    certmark.distil(box, images=PHOTOS, arch="cnn", queries=64, **BRIEF)
    certmark.distil(lambda x: 20 * x[:, 0, 0, ::12], images=PHOTOS[..., 0], queries=64, **BRIEF)
    assert len(hub) == 1


@pytest.mark.parametrize(
    ("arch", "cause"),
    [
        ("resnet19", "unknown architecture.*timm:NAME"),
        ("imagenet-resnet18:9", "side is from 32"),
        ("imagenet-resnet18:²", "side is from 32"),
        (lambda images: images, "needs a PyTorch model"),
        (nn.Linear(5, 4), "cannot learn 1×12×12"),
    ],
)
def test_a_student_that_cannot_serve_is_refused_before_any_query(owner, arch, cause):
    box = Counting(owner.module)
    with pytest.raises(InputError, match=cause):
        certmark.distil(box, images=IMAGES, arch=arch)
    assert box.sent == 0


def test_a_last_layer_that_cannot_be_replaced_is_refused_after_one_round(owner):
    box, student = Counting(owner.module), nn.Sequential(nn.Conv2d(1, 7, 12), nn.Flatten())
    with pytest.raises(InputError, match="7 classes and the black box has 4"):
        certmark.distil(box, images=IMAGES, arch=student, queries=5000)
    assert box.sent <= len(IMAGES)


def test_a_new_student_from_code_is_the_same_in_every_run(owner):
    settings = DistilSettings(model=owner.module, images=IMAGES, arch=owner.code)
    assert Distillation.of(settings).arch == Distillation.of(settings).arch


@pytest.mark.parametrize("side", [100, 128, 160, 224, 256, 299, 384])
def test_shrunk_images_fill_the_transformers_patches(side):
    rescale, images = Rescale((3, side, side), (3, 112, 112)), torch.zeros(1, 3, side, side)
    assert [rescale(shrunk(images, each)).shape[2] for each in SHRINKS] == [64, 96, 112]


def backbone(channels=1, classes=7):
    layers = nn.Conv2d(channels, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(3)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(144, classes))


@pytest.mark.parametrize("room", [70_000_000, 100], ids=["header", "tensor"])
def test_any_module_learns_the_black_boxs_classes_and_its_file_stands_alone(
    owner, data, room, tmp_path, monkeypatch
):
    monkeypatch.setattr(storage, "_ROOM_FOR_GRAPHS", room)
    module = backbone(channels=3)
    before = copy.deepcopy(module.state_dict())
    student = certmark.load_model(module, input_shape=(3, 20, 20), mean=(0.4, 0.5, 0.6))
    run = {"data": data, "queries": 900, "epochs": 6, "seed": 0, "out": tmp_path / "h.safetensors"}
    result = certmark.harden(owner.module, "gaussian:0.1", arch=student, **run)
    alone = certmark.load_model(result.out)
    assert alone.classes == 4 and alone.card.substitute_for and alone.noise == "gaussian:0.1"
    assert certmark.inspect(result.out, data).accuracy > 0.9
    assert all(tensor.equal(before[name]) for name, tensor in module.state_dict().items())


def test_a_module_from_the_command_line_is_estimated_and_trained(owner, data, cli, tmp_path):
    words = "distil", owner.code, "--weights", owner.weights, "--arch", owner.code, "--data", data
    words += "--queries=900", "--epochs=5", "--json"
    assert cli(*words, "--estimate").json["queries"] == 900
    assert cli(*words, "--out", tmp_path / "s.safetensors").json["accuracy"] > 0.9


def test_a_trained_student_is_tuned_gently_and_sees_large_images_small_first(monkeypatch):
    schedules, sides, fit = [], [], trainer.fit
    monkeypatch.setattr(trainer, "fit", lambda *a, **k: schedules.append(a[3]) or fit(*a, **k))
    large = PHOTOS.repeat(7, 1).repeat(7, 2)[:, :112, :112]
    for learnt in False, True:
        module = backbone(channels=3)
        module[1].weight.data += learnt * torch.rand(16)
        module[1].register_forward_pre_hook(
            lambda part, x: sides.append(x[0].shape[2]) if part.training else None
        )
        sides.clear()
        certmark.distil(colours, images=large, arch=module, queries=64, **BRIEF | {"epochs": 3})
        assert (sides[-3:] if learnt else [*set(sides)]) == ([31, 47, 55] if learnt else [55])
    assert schedules[1].rate <= schedules[0].rate / 10


def test_a_student_keeps_a_last_layer_that_knows_the_classes_and_else_gets_one(owner):
    pixels, labels = task(200)
    images, rows = Images.of(pixels[:, None], labels), np.arange(200)
    many = nn.Sequential(nn.Flatten(), nn.Linear(144, 100))
    many[1].bias.data = -many[1].weight.data.sum(1) / 2
    theirs = replace(images, labels=certmark.load_model(many).query(images.batch()).labels)
    unsure = replace(theirs, labels=np.where(rows % 2, theirs.labels, rows // 2))
    for answered, listed in (theirs, rows), (unsure, rows.repeat(8)):
        kept = warm_started(settled_model(many, images), answered, listed, None, 1)
        assert kept.module[1].weight.equal(many[1].weight)
    renumbered = replace(images, labels=(labels + 1) % 4)
    fitted = warm_started(settled_model(owner.module, images), renumbered, rows, None, 1)
    assert np.mean(fitted.query(images.batch()).labels == renumbered.labels) > 0.95


def settled_model(module, images):
    return settled(certmark.load_model(module), images.batch())


def test_the_filter_is_wieners():
    """For independent pixels it only scales them, by the signal's share of the variance."""
    clean, rescale = torch.randn(64, 1, 32, 32), Rescale((1, 32, 32), (3, 16, 16))
    rescale.fit(clean, clean + 2 * torch.randn_like(clean))
    expected = torch.zeros(3, 1, 5, 5)
    expected[:, :, 2, 2] = 1 / (1 + 2**2)
    assert torch.allclose(rescale.filter, expected, atol=0.015)


def test_top_five_of_a_thousand_classes_are_learnt():
    """Fifty of the classes occur. At the usual temperature the other 950 would swamp them."""
    patterns = torch.randn(1000, 144, generator=torch.Generator().manual_seed(0)).sign()
    shown = torch.arange(2000) % 50 * 20
    pixels = (0.5 + 0.2 * patterns[shown] + 0.1 * torch.randn(2000, 144)).clamp(0, 1)

    def top_five(images):
        values, classes = ((images.flatten(1) - 0.5) @ patterns.T / 4).softmax(1).topk(5)
        return [
            dict(zip(*row, strict=True))
            for row in zip(classes.tolist(), values.tolist(), strict=True)
        ]

    box = certmark.load_model(top_five, classes=[f"kind {each}" for each in range(1000)])
    images = pixels.reshape(-1, 1, 12, 12)
    result = certmark.harden(box, "gaussian:0.1", images=images, queries=2000, epochs=5, seed=0)
    assert result.model.classes == 1000 and result.agreement > 0.9


def test_the_temperature_falls_with_the_classes():
    few, many = np.zeros((1, 10), np.float32), np.zeros((1, 1000), np.float32)
    few[0, 0] = many[0, 0] = 10
    assert temperature_for(few, 3) == 3
    assert temperature_for(many, 3) == 1.25  # at 1.5, the top class has 44%; at 1, 96%


@pytest.mark.parametrize(
    ("real", "favour", "share"), [(1000, 0, 1 / 2), (1000, 4, 4 / 5), (40, 4, 1 / 6)]
)
def test_the_users_images_get_their_share_of_the_training(real, favour, share):
    labels = np.arange(2000) % 2
    images = Images.of(np.zeros((2000, 1, 2, 2), np.uint8), labels)
    rows = TransferSet(images, Answers(labels, None), real, 2, b"").rows(favour)
    assert np.mean(rows < real) == pytest.approx(share, abs=0.02)


def test_large_images_get_fewer_queries():
    box = certmark.load_model(colours, input_shape=(3, 224, 224))
    assert Distillation.of(DistilSettings(box, arch="cnn")).budget == 5000


@pytest.mark.parametrize(
    ("asked", "family", "sigma"),
    [
        ({"radius": 0.5}, "gaussian", 0.25),
        ({"radius": 2 / 255, "norm": math.inf}, "gaussian", 12 / 255),
        ({"radius": 1, "norm": 1}, "uniform", 1 / (2 * math.sqrt(3) * (norm.cdf(2) - 0.5))),
    ],
)
def test_the_noise_follows_from_the_radius(own_file, asked, family, sigma):
    result = certmark.harden(own_file, images=IMAGES, queries=64, **asked, **BRIEF)
    name, size = result.model.noise.split(":")
    assert (name, float(size)) == (family, pytest.approx(sigma, rel=0.01))
    assert result.noise in result.notes[0]


@pytest.mark.parametrize(
    "asked",
    [{}, {"noise": "gaussian:1", "radius": 1}, {"radius": 1e9}, {"radius": 1, "norm": 0.5}],
)
def test_a_noise_or_a_radius_that_some_noise_suits_is_needed(own_file, asked):
    with pytest.raises(InputError, match=r"--radius|--norm"):
        certmark.harden(own_file, **asked)
