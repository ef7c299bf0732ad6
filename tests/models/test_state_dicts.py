import signal
import warnings
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune
from torch.optim.swa_utils import AveragedModel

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
    protocol=st.integers(1, 5),
)
def test_checkpoints_as_people_save_them(folder, places, prefixes, dtype, zipped, protocol):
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
            "torch": torch.__version__,
            "history": defaultdict(list, loss=deque([1.0])),
            "criterion": nn.CrossEntropyLoss(torch.ones(2)),
            "hyper_parameters": {signal.SIGINT: {1, 2}, (1, 2): Counter("aab"), "act": torch.relu},
            "others": [b"\xff", bytearray(2), frozenset("a"), 10**30, torch.device("cpu")],
            "odd": [torch.eye(2).to_sparse(), torch.empty(0), torch.empty(2, device="meta")],
            place: content,
        }
    torch.save(
        content,
        folder / "last.pth.tar",
        pickle_protocol=protocol,
        _use_new_zipfile_serialization=zipped,
    )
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
    assert model.runtime.precision == "float32"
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


def saved(folder, content):
    torch.save(content, folder / "saved.pt")
    return folder / "saved.pt"


def assert_same_answers(path, module, expected):
    filled(path, module)
    inputs = torch.randn(20, 3, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(module.eval()(inputs), expected.eval()(inputs))


class Versioned(nn.Linear):
    """As MNASNet does, it needs a version, and an older one means other weights."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        state[prefix + "bias"] = state[prefix + "bias"] * {1: -1, 2: 1}[metadata["version"]]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("wrappers", [[], ["module"], ["net", "_orig_mod"]])
@pytest.mark.parametrize("nested", [False, True])
def test_a_module_is_told_the_version_that_was_saved(tmp_path, wrappers, nested):
    def build():
        return nn.Sequential(Versioned(3, 2)) if nested else Versioned(3, 2)

    whole, name = build(), "0.bias" if nested else "bias"
    bias = whole.state_dict()[name]
    for layer in whole.modules():
        layer._version = 1
    for wrapper in reversed(wrappers):
        whole = nn.ModuleDict({wrapper: whole})
    path = saved(tmp_path, {"state_dict": whole.state_dict()})
    for part in "", "#state_dict", ".".join(["#state_dict", *wrappers]):
        assert filled(f"{path}{part}", build())[name].equal(-bias)
    save_file(whole.state_dict(), tmp_path / "today.safetensors")
    assert filled(tmp_path / "today.safetensors", build())[name].equal(bias)


def old_weight_norm(layer):
    with warnings.catch_warnings(action="ignore"):
        nn.utils.weight_norm(layer, dim=1)


@pytest.mark.parametrize(
    "tool",
    [
        lambda layer: [prune.l1_unstructured(layer, name, 0.5) for name in ("weight", "bias")],
        old_weight_norm,
        parametrizations.weight_norm,
        lambda layer: parametrizations.weight_norm(layer, dim=None),
    ],
)
def test_weights_kept_in_factors_give_the_same_answers(tmp_path, tool):
    module = network(0)
    for layer in module[0], module[2]:
        tool(layer)
    for parameter in module.parameters():
        parameter.data += torch.rand_like(parameter)
    path = saved(tmp_path, prefixed("net.module.", module.state_dict()))
    assert_same_answers(path, network(2), module)
    treated = network(2)
    for layer in treated[0], treated[2]:
        tool(layer)
    assert_same_answers(path, treated, module)


def test_what_changes_no_answer_may_be_there_or_not(tmp_path):
    profile = dict.fromkeys(["total_ops", "total_params", "0.total_ops"], torch.zeros(1))
    lightning = nn.ModuleDict({"loss_fn": nn.CrossEntropyLoss(torch.ones(2)), "model": network(0)})
    uncounted = network(0).state_dict()
    del uncounted["1.num_batches_tracked"]
    for content in (
        profile | prefixed("module.", profile | TENSORS),
        AveragedModel(network(0)).state_dict(),
        lightning.state_dict(),
        uncounted,
        network(0).state_dict(keep_vars=True),
        TENSORS | {"0.weight": TENSORS["0.weight"].to_sparse()},
    ):
        torch.testing.assert_close(filled(saved(tmp_path, content)), TENSORS, rtol=0, atol=0)


def quantised(seed, kind):
    torch.manual_seed(seed)
    layers = nn.Conv1d(3, 4, 1, bias=False), nn.Flatten(), nn.Linear(4, 2)
    module = nn.Sequential(
        nn.Unflatten(1, (3, 1)), quantization.QuantWrapper(nn.Sequential(*layers))
    )
    if kind == "float":
        return module
    if kind == "dynamic":
        return quantization.quantize_dynamic(module)
    module[1].qconfig = quantization.get_default_qat_qconfig(torch.backends.quantized.engine)
    quantization.prepare_qat(module, inplace=True)(torch.randn(50, 3))
    module.apply(quantization.disable_observer)
    return module if kind == "training" else quantization.convert(module.eval())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["dynamic", "static", "training"])
def test_quantised_weights_fit_only_a_quantised_module(tmp_path, kind):
    module = quantised(0, kind)
    path = saved(tmp_path, module.state_dict())
    assert_same_answers(path, quantised(1, kind), module)
    with pytest.raises(InputError, match=r"(zero_point|fake_quant\w*)' is .* in the same way"):
        filled(path, quantised(1, "float"))


def parametrized(tool):
    module = network(0)
    tool(module[0])
    return module.state_dict()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TENSORS | {"0.lora_A": torch.ones(1, 3)}, "'0.lora_A' is a LoRA"),
        ({"model": TENSORS, "adapter": {"0.lora_A": torch.ones(1, 3)}}, "'0.lora_A' is a LoRA"),
        (TENSORS | {"0.weight_mask": torch.ones(4, 3)}, "0.weight_mask"),
        (TENSORS | {"loss_head.weight": torch.ones(2)}, "loss_head.weight"),
        (TENSORS | {"0.weight": torch.ones(4, 3, dtype=torch.int8)}, "'0.weight' is in int8"),
        (TENSORS | {"0.bias": torch.empty(4, device="meta")}, "'0.bias' is made by"),
        (TENSORS | {"gain": torch.empty(4, device="meta")}, "gain"),
        (parametrized(parametrizations.orthogonal), "original' is a parametrization's"),
        (parametrized(nn.utils.spectral_norm), "weight_u' is a parametrization's"),
        (network(0), r"torch.save\(model.state_dict"),
        ({"model": network(0), "loss": torch.ones(1)}, r"torch.save\(model.state_dict"),
    ],
)
def test_what_could_change_an_answer_is_refused_by_name(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        filled(saved(tmp_path, content))


class WithExtraState(nn.Linear):
    extra = None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_extra_state_arrives_whole_or_not_at_all(tmp_path):
    module = WithExtraState(3, 2)
    module.extra = OrderedDict(names={0: "cat"}, size=torch.Size([2]), rest=[0.5, None, torch.half])
    arrived = filled(saved(tmp_path, module.state_dict()), WithExtraState(3, 2))
    assert arrived["_extra_state"] == module.extra
    module.extra = {"deep": [np.float64(2)]}
    with pytest.raises(InputError, match="'_extra_state' is made by numpy"):
        filled(saved(tmp_path, module.state_dict()), WithExtraState(3, 2))
