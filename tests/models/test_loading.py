import copy
import hashlib
import sys
import warnings

import numpy as np
import onnx
import pytest
import torch
from helpers import floats, task
from onnx import TensorProto, helper, numpy_helper

import certmark
from certmark import InputError, load_model
from certmark.models.spec import Spec

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.random((7, 3, 4, 5), np.float32)
WEIGHTS = RANDOM.normal(size=(60, 3)).astype(np.float32)


def linear_graph(path, sides, weights=WEIGHTS, **saving):
    graph = helper.make_graph(
        [
            helper.make_node("Flatten", ["x"], ["flat"]),
            helper.make_node("MatMul", ["flat", "w"], ["y"]),
        ],
        "linear",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, sides)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [sides[0], 3])],
        [numpy_helper.from_array(weights, "w")],
    )
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]),
        path,
        **saving,
    )
    return path


@pytest.mark.parametrize(
    "sides", [["n", 3, 4, 5], [1, 3, 4, 5], [4, 3, 4, 5], ["n", 60], ["n", 4, 5, 3]]
)
def test_onnx_inputs_are_prepared_as_declared(tmp_path, sides):
    mean, std = np.array([100, 110, 120]), np.array([50, 60, 70])
    model = load_model(
        linear_graph(tmp_path / "m.onnx", sides),
        pixel_scale=255,
        mean=mean.tolist(),
        std=std.tolist(),
    )
    nhwc = (IMAGES.transpose(0, 2, 3, 1) * 255 - mean) / std
    sent = nhwc if sides[-1] == 3 else nhwc.transpose(0, 3, 1, 2)
    assert np.allclose(model.query(IMAGES).logits, sent.reshape(7, -1) @ WEIGHTS, atol=1e-4)
    assert model.runtime.sha256 == hashlib.sha256((tmp_path / "m.onnx").read_bytes()).hexdigest()


def test_the_hash_covers_external_weights(tmp_path):
    saving = {"save_as_external_data": True, "location": "w.bin", "size_threshold": 0}
    path = linear_graph(tmp_path / "m.onnx", ["n", 60], **saving)
    first = load_model(path).runtime.sha256
    (tmp_path / "w.bin").write_bytes((-WEIGHTS).tobytes())
    assert load_model(path).runtime.sha256 != first


def test_a_module_in_training_mode_is_queried_in_evaluation_mode_and_handed_back(owner, data):
    module = copy.deepcopy(owner.module).train()
    module.drop.eval()
    images = floats(task(9)[0])
    assert np.allclose(
        load_model(module).query(images.numpy()).logits, owner.module(images).detach(), atol=1e-5
    )
    certmark.certify(module, data, noise="gaussian:0.1", draws=50, limit=1)
    assert module.training and module.norm.training and not module.drop.training
    torch.testing.assert_close(module.state_dict(), owner.module.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("answers", "options", "labels"),
    [
        ([-2.0, 0.2, 3.0], {}, [0, 1, 1]),
        ([[0.1], [0.4], [0.9]], {}, [0, 0, 1]),
        ([0.1, 0.4, 0.9], {"threshold": 0.3}, [0, 1, 1]),
        ([0.1, 0.4, 0.9], {"outputs": "logits"}, [1, 1, 1]),
        ([0, 1, 1], {}, [0, 1, 1]),
        ([0.0, 7.0, 2.0], {}, [0, 7, 2]),
        ([[0.0, -np.inf], [-np.inf, 0.0], [-1.0, -0.5]], {}, [0, 1, 1]),
    ],
)
def test_outputs_are_read_by_their_kind(answers, options, labels):
    result = load_model(lambda _: answers, **options).query(IMAGES[:3])
    assert result.labels.tolist() == labels
    assert result.logits is None or result.logits.argmax(1).tolist() == labels


def test_multi_label_models_are_refused(owner, data):
    with pytest.raises(InputError, match="multi-label"):
        certmark.inspect(lambda images: owner.module(images).sigmoid(), data)


def test_the_wrong_pixel_scale_is_named_as_a_likely_cause(owner, data):
    assert certmark.inspect(owner.module, data).notes == ()
    assert "--std 1 raises" in certmark.inspect(load_model(owner.module, std=[255]), data).notes[0]


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_files_that_could_run_code_are_refused(owner, tmp_path):
    torch.save({"weight": Touches(tmp_path / "ran")}, tmp_path / "pickle.pt")
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save(tmp_path / "script.pt")
    for path in tmp_path / "pickle.pt", tmp_path / "script.pt":
        for model, weights in (path, None), (owner.code, path):
            with pytest.raises(InputError, match="could run code"):
                load_model(model, weights=weights)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("extra", "library"), [("timm", "timm"), ("hf", "transformers")])
def test_a_missing_extra_is_named(monkeypatch, extra, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(InputError, match=f"`{extra}` extra"):
        load_model(f"{extra}:resnet18")


def test_opening_a_classifier_again_keeps_its_arguments(own_file):
    again = load_model(load_model(own_file, clip=(0, 1)), pixel_scale=1)
    assert again.arguments == (str(own_file), "--clip=0,1", "--pixel-scale=1")


def test_specs_without_framing_are_stored_as_before():
    assert "framing" not in Spec(input_shape=(1, 2, 2)).model_dump_json()


def test_class_names_as_windows_saves_them(own_file, tmp_path):
    (tmp_path / "names.txt").write_bytes("\ufeffant\r\nbée \r\n\r\ncat\r\ndog\r\n\r\n".encode())
    assert certmark.inspect(load_model(own_file, classes=tmp_path / "names.txt")).class_names == (
        "ant",
        "bée",
        "cat",
        "dog",
    )
    with pytest.raises(InputError, match="2 class names for a model with 4"):
        certmark.inspect(load_model(own_file, classes=["a", "b"]))


def test_a_missing_class_name_is_not_guessed(owner):
    images, labels = task(200)
    names = np.array(["ant", "bee", "cat", "dog"])
    data = images[labels != 1], names[labels[labels != 1]]
    with pytest.raises(InputError, match="names 3 classes and the model has 4"):
        certmark.inspect(owner.module, data)
    assert certmark.inspect(load_model(owner.module, classes=names.tolist()), data).accuracy > 0.95
