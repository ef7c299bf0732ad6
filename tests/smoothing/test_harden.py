import copy

import numpy as np
import pytest
import torch
from helpers import Counting, task
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import prune

import certmark
from certmark import InputError

NOISE = "gaussian:0.5"


def certified(model, data, **settings):
    result = certmark.certify(model, data, radii=[0.25], draws=1000, limit=150, seed=0, **settings)
    return result.certified_accuracy[0].accuracy, result


@pytest.fixture(scope="module")
def brittle(owner):
    """Right on clean images, and lost as soon as a pixel leaves the range that it knows."""
    return lambda x: (
        owner.module(x) + 99 * torch.eye(4)[0] * (x.flatten(1).max(1).values > 1.3)[:, None]
    )


def test_a_substitute_certifies_what_its_black_box_cannot(brittle, data, tmp_path):
    box = Counting(brittle)
    result = certmark.harden(
        box, NOISE, images=data, queries=900, epochs=15, out=tmp_path / "h.safetensors", seed=0
    )
    assert box.sent == result.queries == 900
    share, run = certified(result.out, data)
    assert share > 0.8 and certified(brittle, data, noise=NOISE)[0] < 0.4
    assert run.classifier.noise == NOISE and "nothing about the black box" in run.notes[0]


def test_hardened_weights_load_in_the_users_class_and_also_run_alone(owner, data, tmp_path):
    out = tmp_path / "h.safetensors"
    certmark.harden(owner.module, NOISE, via="weights", data=data, epochs=10, out=out, seed=0)
    type(owner.module)().load_state_dict(load_file(out))
    share, alone = certified(out, data)
    _, with_code = certified(certmark.load_model(owner.code, weights=out), data, device="cpu")
    assert share > 0.8 and share > certified(owner.module, data, noise=NOISE)[0]
    assert [row.radius for row in alone.certificates] == [r.radius for r in with_code.certificates]
    assert alone.classifier.sha256 == with_code.classifier.sha256


@pytest.mark.parametrize("via", ["weights", "substitute"])
def test_accuracy_near_chance_stops_hardening(owner, via, tmp_path):
    images, labels = task(3000)
    with pytest.raises(InputError, match="near chance"):
        certmark.harden(
            owner.module,
            NOISE,
            via=via,
            data=(images, labels[::-1]),
            out=tmp_path / "h.safetensors",
        )
    assert not (tmp_path / "h.safetensors").exists()


def test_a_substitute_at_chance_is_an_error_and_no_file(owner, cli, tmp_path):
    np.savez(tmp_path / "few.npz", x=task(64)[0])
    words = "harden", owner.code, "--weights", owner.weights, "--images", tmp_path / "few.npz"
    words += "--noise=gaussian:0.5", "--queries=64", "--epochs=1", "--rate=1e-9", "--seed=0"
    run = cli(*words, "--out", out := tmp_path / "h.safetensors")
    assert run.status == 3 and "guessing would nearly match" in run.err and not out.exists()
    assert cli(*words, "--out", out, "--allow-chance").status == 0


def test_a_pretrained_backbone_with_a_fresh_head_is_hardened(owner, data):
    module = copy.deepcopy(owner.module)
    nn.init.zeros_(module.head.weight)
    assert (
        certmark.harden(module, "gaussian:0.1", via="weights", data=data, epochs=8).accuracy > 0.9
    )


def test_a_module_whose_train_returns_nothing_or_that_is_pruned_is_hardened(owner, data):
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)

    module = Frozen(copy.deepcopy(owner.module))
    prune.l1_unstructured(module[0].hidden, "weight", 0.2)
    assert (
        certmark.harden(module, "gaussian:0.1", via="weights", data=data, epochs=1).accuracy > 0.9
    )


@pytest.mark.parametrize("via", ["substitute", "weights", "denoiser"])
def test_the_datas_class_names_and_the_models_crop_stay_with_the_hardened_model(owner, via):
    images, labels = task(400)
    names = "ant", "bee", "cat", "dog"
    model = certmark.load_model(owner.module, input_shape=(1, 12, 12), crop=0.95)
    run = {"epochs": 1, "allow_chance": True} | ({} if via == "weights" else {"queries": 400})
    data = images, np.array(names)[labels]
    spec = certmark.harden(model, "gaussian:0.1", via=via, data=data, **run).model.spec
    assert spec.class_names == names and spec.framing == model.spec.framing is not None
