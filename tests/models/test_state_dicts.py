from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from certmark import InputError, load_model
from certmark.models.state_dicts import Weights


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


TENSORS, OTHERS = network(0).state_dict(), network(1).state_dict()


def filled(path, module=None):
    module = module or network(2)
    Weights.read(Path(path)).fill(module)
    return module.state_dict()


@settings(max_examples=40)
@given(
    places=st.lists(st.sampled_from(["state_dict", "model", "net", "best"]), max_size=3),
    prefixes=st.lists(st.sampled_from(["module.", "_orig_mod.", "model.", "net."]), max_size=3),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
    zipped=st.booleans(),
)
def test_checkpoints_as_people_save_them(folder, places, prefixes, dtype, zipped):
    module = network(0)
    optimizer = torch.optim.Adam(module.parameters())
    module(torch.randn(5, 3)).sum().backward()
    optimizer.step()
    content = prefixed("".join(prefixes), module.to(dtype).state_dict())
    for place in places:
        content = {
            "optimizer": optimizer.state_dict(),
            "loss": torch.tensor(0.1),
            "accuracy": np.float64(0.9),
            "random": np.random.RandomState(0).get_state(),
            "args": Namespace(data=Path("photos"), rate=0.1),
            place: content,
        }
    torch.save(content, folder / "last.pth.tar", _use_new_zipfile_serialization=zipped)
    expected = module.float().state_dict()
    torch.testing.assert_close(filled(folder / "last.pth.tar"), expected, rtol=0, atol=0)


def test_half_precision_weights_give_the_answers_of_the_clean_file(owner, tmp_path):
    halved = {
        name: t.half() if t.is_floating_point() else t
        for name, t in owner.module.state_dict().items()
    }
    save_file(prefixed("module.", halved), tmp_path / "half.safetensors")
    model = load_model(owner.code, weights=tmp_path / "half.safetensors")
    images = np.random.default_rng(0).random((4, 1, 12, 12), np.float32)
    assert model.backend.precision == "float32"
    assert np.allclose(
        model.query(images).logits, load_model(owner.module).query(images).logits, atol=0.02
    )


def test_a_wrapped_module_takes_plain_weights(tmp_path):
    torch.save(TENSORS, tmp_path / "plain.pt")
    wrapped = nn.ModuleDict({"module": network(2)})
    torch.testing.assert_close(filled(tmp_path / "plain.pt", wrapped), prefixed("module.", TENSORS))


def test_between_two_sets_of_weights_the_user_chooses(tmp_path):
    path = tmp_path / "run#1.pt"
    torch.save({"model": TENSORS, "best": TENSORS}, path)
    torch.testing.assert_close(filled(path), TENSORS)
    torch.save({"model": TENSORS, "ema": prefixed("module.", OTHERS)}, path)
    with pytest.raises(InputError, match="both 'model' and 'ema'"):
        filled(path)
    torch.testing.assert_close(filled(f"{path}#ema"), OTHERS)
    with pytest.raises(InputError, match="no state dict under 'swa'"):
        filled(f"{path}#swa")


def test_tensors_beside_the_modules_are_not_dropped_unasked(tmp_path):
    path = tmp_path / "last.ckpt"
    torch.save({"state_dict": {"mean": torch.ones(3), **prefixed("net.", TENSORS)}}, path)
    with pytest.raises(InputError, match=r"do not fit.*#state_dict\.net"):
        filled(path)
    torch.testing.assert_close(filled(f"{path}#state_dict.net"), TENSORS)


def test_files_without_weights_are_named(tmp_path):
    circle = {"epoch": 3}
    circle |= {"a": circle, "b": circle}
    for content in circle, [TENSORS], torch.ones(2):
        torch.save(content, tmp_path / "none.pt")
        with pytest.raises(InputError, match=r"none\.pt holds no state dict"):
            filled(tmp_path / "none.pt")
