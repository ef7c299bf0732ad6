import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import certmark

CLASSES = np.arange(48) % 3
IMAGES = np.random.default_rng(0).integers(60, size=(48, 8, 8, 3), dtype=np.uint8)
IMAGES[np.arange(48), :, :, CLASSES] += 180


def colour_reader(opset=17, batch="batch", nhwc=False, listed=False, dtype=np.float32):
    """Says which channel is brightest."""
    kernel = np.eye(3)[:, :, None, None] * np.ones((3, 3)) / 9
    weights = {"kernel": kernel, "one": np.ones(3), "zero": np.zeros(3), "head": np.eye(3) * 4}
    tensors = [numpy_helper.from_array(each.astype(dtype), name) for name, each in weights.items()]
    nodes = [
        helper.make_node("Transpose", ["x"], ["a"], perm=[0, 3, 1, 2] if nhwc else [0, 1, 2, 3]),
        helper.make_node("Conv", ["a", "kernel"], ["b"]),
        helper.make_node("BatchNormalization", ["b", "one", "zero", "zero", "one"], ["c"]),
        helper.make_node("Relu", ["c"], ["d"]),
        helper.make_node("GlobalAveragePool", ["d"], ["e"]),
        helper.make_node("Flatten", ["e"], ["f"]),
        helper.make_node("Gemm", ["f", "head", "zero"], ["y"]),
    ]
    kind, value = helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), helper.make_tensor_value_info
    inputs = [value("x", kind, [batch, 8, 8, 3] if nhwc else [batch, 3, 8, 8])]
    inputs += [value(each.name, kind, each.dims) for each in tensors if listed]
    graph = helper.make_graph(nodes, "reader", inputs, [value("y", kind, [batch, 3])], tensors)
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=3 if listed else 8)


def assert_quantises(model, out):
    result = certmark.export(model, out, int8=True, data=IMAGES)
    assert result.agreement == 1
    assert certmark.inspect(out, (IMAGES, CLASSES)).accuracy == 1
    graph = onnx.load(out).graph
    types = {each.data_type for each in graph.initializer if len(each.dims) > 1}
    assert types == {TensorProto.INT8}
    assert "BatchNormalization" not in {node.op_type for node in graph.node}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"opset": 7, "listed": True, "batch": 1},
        {"opset": 9, "listed": True},
        {"opset": 11},
        {"batch": 5},
        {"nhwc": True},
    ],
    ids=str,
)
def test_graphs_as_people_have_them(tmp_path, options):
    onnx.save(colour_reader(**options), tmp_path / "float.onnx")
    assert_quantises(tmp_path / "float.onnx", tmp_path / "int8.onnx")


def test_float16_weights_are_not_passed_off_as_int8(tmp_path):
    onnx.save(colour_reader(dtype=np.float16), tmp_path / "half.onnx")
    with pytest.raises(certmark.CertmarkError, match="give the float32 model"):
        certmark.export(tmp_path / "half.onnx", tmp_path / "int8.onnx", int8=True, data=IMAGES)
    assert not (tmp_path / "int8.onnx").exists()


def test_a_graph_with_external_weights(tmp_path):
    path = tmp_path / "float.onnx"
    onnx.save(colour_reader(), path, save_as_external_data=True, size_threshold=0)
    assert_quantises(path, tmp_path / "int8.onnx")


@pytest.mark.filterwarnings("ignore")
def test_a_graph_from_torch_export(tmp_path):
    nn = torch.nn
    module = nn.Sequential(nn.Conv2d(3, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
    module[0].load_state_dict({"weight": torch.eye(3)[..., None, None], "bias": -torch.ones(3)})
    path, example = tmp_path / "float.onnx", (torch.zeros(2, 3, 8, 8),)
    torch.onnx.export(module, example, path, dynamo=True, dynamic_shapes=({0: "batch"},))
    assert_quantises(path, tmp_path / "int8.onnx")
