"""ONNX files as exporters write them. Each computes `images.flatten() @ WEIGHTS` somewhere."""

import base64
import hashlib

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node as node
from safetensors.numpy import save_file

import certmark
from certmark import InputError, load_model
from certmark.models.card import CARD_ENTRY, GRAPH_ENTRY, Card
from certmark.models.spec import Spec
from certmark.smoothing.certificates import read_certificates

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(256, size=(7, 3, 4, 5), dtype=np.uint8)
IMAGES = PIXELS / np.float32(255)
WEIGHTS = RANDOM.normal(size=(60, 3)).astype(np.float32)
LOGITS = IMAGES.reshape(7, 60) @ WEIGHTS
CONSTANTS = {
    "w": WEIGHTS,
    "other_w": RANDOM.normal(size=(60, 8)).astype(np.float32),
    "rows": np.array([-1, 60]),
    "one_row": np.array([1, 60]),
    "two": np.array([2]),
}
LINEAR = [node("Reshape", ["x", "rows"], ["flat"]), node("MatMul", ["flat", "w"], ["y"])]


def graph_of(nodes=LINEAR, outputs=("y",), sides=("n", 3, 4, 5), kind=TensorProto.FLOAT, opset=13):
    used = {name for each in nodes for name in each.input}
    graph = helper.make_graph(
        nodes,
        "model",
        [helper.make_tensor_value_info("x", kind, sides)],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in CONSTANTS.items() if name in used],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("ai.onnx.ml", 1)]
    return helper.make_model(graph, ir_version=8, opset_imports=opsets)


@pytest.fixture
def saved(tmp_path):
    def save(model, **options):
        (tmp_path / "model").mkdir(exist_ok=True)
        onnx.save(model, tmp_path / "model/m.onnx", **options)
        return tmp_path / "model/m.onnx"

    return save


def answers_as_the_weights_do(model):
    return np.allclose(load_model(model).query(IMAGES).logits, LOGITS, atol=1e-4)


@pytest.mark.parametrize("sides", [[3, 4, 5], [60], [1, 60], [5, 3, 4, 5], ["n", 3, "h", "w"]])
def test_inputs_with_any_batch_axis_or_none(saved, sides):
    assert answers_as_the_weights_do(saved(graph_of(sides=sides)))


def test_shapes_are_read_from_grey_and_unbatched_inputs(saved):
    for sides, shape in (
        (["n", 6, 10], (1, 6, 10)),
        ([4, 5, 3], (3, 4, 5)),
        ([1, 6, 10], (1, 6, 10)),
    ):
        assert certmark.inspect(saved(graph_of(sides=sides))).input_shape == shape


def test_a_batch_of_one_that_is_fixed_only_inside(saved):
    nodes = [node("Reshape", ["x", "one_row"], ["flat"]), LINEAR[1]]
    assert answers_as_the_weights_do(saved(graph_of(nodes, sides=["n", 3, 4, 5])))


@pytest.mark.parametrize(("kind", "lowest"), [(TensorProto.UINT8, 0), (TensorProto.INT8, -128)])
def test_noisy_pixels_are_clipped_for_8_bit_inputs_and_the_certificate_says_so(
    saved, tmp_path, kind, lowest
):
    nodes = [
        node("Cast", ["x"], ["real"], to=TensorProto.FLOAT),
        node("Reshape", ["real", "rows"], ["flat"]),
        LINEAR[1],
    ]
    path = saved(graph_of(nodes, kind=kind))
    noisy = PIXELS + RANDOM.integers(-200, 200, PIXELS.shape)
    expected = (noisy.clip(0, 255) + lowest).reshape(7, 60) @ WEIGHTS
    assert np.allclose(load_model(path).query(np.float32(noisy / 255)).logits, expected, atol=0.01)

    exported = certmark.export(path, tmp_path / "exported.onnx").out
    certmark.certify(exported, IMAGES[:1], noise="gaussian:1", draws=50, out=tmp_path / "c.jsonl")
    assert read_certificates(tmp_path / "c.jsonl")[0].classifier.spec.clip == (0, 1)
    for option, value in ("clip", (-1, 2)), ("pixel_scale", 1), ("std", [2]):
        with pytest.raises(InputError, match=f"leave out --{option.replace('_', '-')}"):
            load_model(path, **{option: value})


def with_outputs(*outputs):
    """Each output is `name=what`."""
    recipes = {
        "logits": lambda name: [node("Identity", ["y"], [name])],
        "softmax": lambda name: [node("Softmax", ["y"], [name])],
        "features": lambda name: [node("Relu", ["flat"], [name])],
        "map": lambda name: [node("Relu", ["x"], [name])],
        "head": lambda name: [node("MatMul", ["flat", "other_w"], [name])],
        "argmax": lambda name: [node("ArgMax", ["y"], [name], axis=1, keepdims=0)],
        "max": lambda name: [node("ReduceMax", ["y"], [name], axes=[1])],
        "top": lambda name: [node("TopK", ["y", "two"], [name, "places"])],
        "zipmap": lambda name: [
            node("ZipMap", ["y"], [name], domain="ai.onnx.ml", classlabels_int64s=[0, 1, 2])
        ],
    }
    pairs = [each.split("=") for each in outputs]
    nodes = [each for name, what in pairs for each in recipes[what](name)]
    return graph_of(LINEAR + nodes, [name for name, _ in pairs])


@pytest.mark.parametrize(
    "outputs",
    [
        "11=features 12=logits",
        "11=logits 12=features 13=map",
        "a=argmax b=logits",
        "aux_logits=head out=logits",
        "1=head logits=logits",
        "scores=top b=logits",
        "output_label=argmax output_probability=zipmap",
    ],
)
def test_the_scores_are_found_among_several_outputs(saved, outputs):
    path = saved(with_outputs(*outputs.split()))
    assert answers_as_the_weights_do(path)
    assert load_model(path).runtime.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.parametrize("outputs", ["score=max out=argmax", "a=softmax b=logits"])
def test_outputs_of_one_head_give_its_classes(saved, outputs):
    model = load_model(saved(with_outputs(*outputs.split())))
    assert model.query(IMAGES).labels.tolist() == LOGITS.argmax(1).tolist()


def test_one_layer_split_into_two_tasks_is_not_guessed_at(saved):
    split = [
        node("MatMul", ["flat", "other_w"], ["both"]),
        node("Split", ["both"], ["a", "b"], axis=1),
    ]
    with pytest.raises(InputError, match="name the one"):
        load_model(saved(graph_of([LINEAR[0], *split, node("Softmax", ["b"], ["c"])], ["a", "c"])))


def test_between_two_heads_the_user_chooses(saved):
    path = saved(with_outputs("age=head", "species=logits"))
    with pytest.raises(InputError, match="outputs age, species; name the one"):
        load_model(path)
    assert answers_as_the_weights_do(f"{path}#species")
    age, species = (certmark.inspect(f"{path}#{name}") for name in ("age", "species"))
    assert age.classes == 8 and age.sha256 != species.sha256
    with pytest.raises(InputError, match="no output 'breed'"):
        load_model(f"{path}#breed")


@pytest.mark.parametrize("opset", [6, 7, 9])
def test_old_opsets_that_list_their_weights_as_inputs(saved, opset):
    model = graph_of([*LINEAR, node("Relu", ["y"], ["z"])], ["z"], [1, 3, 4, 5], opset=opset)
    model.ir_version = 3
    del model.opset_import[1]
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("z", TensorProto.FLOAT, [1, 3]))
    for each in model.graph.initializer:
        model.graph.input.append(
            helper.make_tensor_value_info(each.name, each.data_type, each.dims)
        )
    assert np.allclose(load_model(saved(model)).query(IMAGES).logits, LOGITS.clip(0), atol=1e-4)


def with_weights_in(location):
    model = graph_of()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    return model


def test_external_weights_are_read_only_from_the_models_folder(saved, tmp_path):
    path = saved(with_weights_in("w.bin"))
    with pytest.raises(InputError, match=r"w\.bin, which is missing"):
        load_model(path)
    inside, outside = path.with_name("w.bin"), tmp_path / "w.bin"
    for file in inside, outside:
        file.write_bytes(WEIGHTS.tobytes())
    assert answers_as_the_weights_do(path)
    with pytest.raises(InputError, match="also an input"):
        certmark.certify(path, IMAGES, noise="gaussian:1", out=inside)

    path.with_name("link.bin").symlink_to(outside)
    for location in "../w.bin", str(outside), "link.bin":
        with pytest.raises(InputError, match="outside its folder"):
            load_model(saved(with_weights_in(location)))


def test_a_graph_inside_a_model_file_reads_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "w.bin").write_bytes(WEIGHTS.tobytes())
    metadata = {
        CARD_ENTRY: Card(architecture=None, classes=3, spec=Spec()).model_dump_json(),
        GRAPH_ENTRY: base64.b64encode(with_weights_in("w.bin").SerializeToString()).decode(),
    }
    save_file({}, "m.safetensors", metadata)
    with pytest.raises(InputError, match="weights that are not in it"):
        load_model("m.safetensors")


@pytest.mark.parametrize("sides", [["n", 60, 1], ["n", 1, 60], [1, 60, 1, 1]])
def test_a_flat_input_with_a_spare_axis(saved, sides):
    path = saved(graph_of(sides=sides))
    assert answers_as_the_weights_do(path)
    assert answers_as_the_weights_do(load_model(path, input_shape=(3, 4, 5)))
    with pytest.raises(InputError, match="takes 60 values"):
        load_model(path, input_shape=(3, 4, 4))


def test_a_model_that_takes_blue_first_keeps_its_mean_in_rgb(saved):
    model = load_model(saved(graph_of()), channels="bgr", mean=[0.1, 0.2, 0.3])
    sent = (IMAGES - np.float32([0.1, 0.2, 0.3])[:, None, None])[:, ::-1]
    assert np.allclose(model.query(IMAGES).logits, sent.reshape(7, 60) @ WEIGHTS, atol=1e-4)


def test_scikit_learns_classes_keep_their_names(saved):
    zipped = node("ZipMap", ["y"], ["z"], domain="ai.onnx.ml", classlabels_strings=["b", "c", "a"])
    model = load_model(saved(graph_of([*LINEAR, zipped], ["z"])))
    assert model.spec.class_names == ("a", "b", "c")
    assert model.query(IMAGES).labels.tolist() == ((LOGITS.argmax(1) + 1) % 3).tolist()


@pytest.mark.parametrize("what", ["max", "top"])
def test_the_best_scores_alone_are_no_answer(saved, what):
    with pytest.raises(InputError, match="not whose they are"):
        load_model(saved(with_outputs(f"out={what}")))
