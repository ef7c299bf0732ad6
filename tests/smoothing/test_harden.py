import pytest
import torch
from helpers import Counting, task
from safetensors.torch import load_file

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
    assert alone.certificates == with_code.certificates and alone.classifier == with_code.classifier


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
