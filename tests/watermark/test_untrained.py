"""Marks in the weights as users make and test them: ONNX files, no data, and many customers."""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import task
from onnx import helper, numpy_helper
from safetensors.torch import load_file

import certmark
from certmark.errors import InputError

SHAPE = (1, 12, 12)


@pytest.fixture(scope="module")
def graph(owner, folder):
    model = certmark.load_model(owner.code, weights=owner.weights, input_shape=SHAPE)
    return certmark.export(model, out=folder / "unmarked.onnx").out


@pytest.fixture(scope="module")
def copies(graph, tmp_path_factory):
    place = tmp_path_factory.mktemp("copies")
    for name in "Acme", "Bolt":
        certmark.mark(graph, key=place / "key", out=place / f"{name}.onnx", recipient=name, seed=0)
    return place


def kinds(result):
    return [each.kind for each in result.evidence]


def test_an_onnx_copy_differs_only_in_its_weights_and_is_traced(graph, copies, cli):
    before, after = onnx.load(graph), onnx.load(copies / "Bolt.onnx")
    assert (copies / "Bolt.onnx").stat().st_size == graph.stat().st_size
    assert before != after
    for model in before, after:
        for tensor in model.graph.initializer:
            tensor.ClearField("raw_data")
    assert before == after

    images = task(500, seed=3)[0][:, None].astype(np.float32) / 255
    sessions = map(onnxruntime.InferenceSession, (graph, copies / "Bolt.onnx"))
    old, new = (e.run(None, {e.get_inputs()[0].name: images})[0].argmax(1) for e in sessions)
    assert (old != new).sum() <= 3

    found = cli("verify", copies / "Bolt.onnx", "--key", copies / "key", "--json").json
    assert found["recipients"] == ["Bolt"] and found["queries"] == 0
    assert found["evidence"] == [{"kind": "weights", "log10_p": found["log10_p"]}]
    assert found["log10_p"] < -100
    assert cli("verify", graph, "--key", copies / "key").status == 1


def test_a_copy_is_traced_after_real_quantisation(copies, data, tmp_path):
    small = certmark.export(copies / "Acme.onnx", out=tmp_path / "q.onnx", int8=True, data=data)
    found = certmark.verify(small.out, copies / "key")
    assert found.recipients == ("Acme",) and found.log10_p < -20


def test_a_key_without_probes_says_so_before_any_query(copies, owner, data, cli):
    for options in ["--queries-only"], ["--labels-only"]:
        failed = cli("verify", copies / "Acme.onnx", "--key", copies / "key", *options)
        assert failed.status == 2 and "no probes" in failed.err
    with pytest.raises(InputError, match="no probes"):
        certmark.verify(lambda images: pytest.fail("it was asked"), copies / "key")
    estimate = certmark.verify(copies / "Acme.onnx", copies / "key", estimate=True)
    assert estimate.queries == 0


def test_a_customers_copy_is_no_start_for_another(copies, user_model, tmp_path):
    key = shutil.copy(copies / "key", tmp_path)
    for start in copies / "Acme.onnx", user_model(seed=1).module:
        with pytest.raises(InputError, match="another model's"):
            certmark.mark(start, key=key, recipient="Cora", steps=0)
    assert "Cora" not in certmark.key(key).slots


def test_a_file_that_cannot_be_run_is_still_read(marked, copies, tmp_path, cli):
    tensors = load_file(marked.out)
    renamed = {f"t{at}": each for at, each in enumerate(tensors.values())}
    torch.save({"epoch": 3, "model": renamed}, tmp_path / "stolen.pt")
    found = cli(
        "verify", tmp_path / "stolen.pt", "--key", marked.key, "--report", tmp_path / "r.html"
    )
    assert found.status == 0 and "only the weights were read" in found.out
    assert "show in its weights" in (tmp_path / "r.html").read_text("utf-8")
    refused = cli("verify", tmp_path / "stolen.pt", "--key", marked.key, "--queries-only")
    assert refused.status == 2 and "could run code" in refused.err

    model = onnx.load(copies / "Acme.onnx")
    model.graph.input.append(helper.make_tensor_value_info("more", onnx.TensorProto.FLOAT, [1]))
    onnx.save(model, tmp_path / "two.onnx")
    assert certmark.verify(tmp_path / "two.onnx", copies / "key").recipient == "Acme"


def test_the_kinds_share_alpha_and_a_new_head_leaves_the_weights(marked):
    both = certmark.verify(marked.model, marked.key)
    alone = certmark.verify(marked.model, marked.key, queries_only=True)
    assert kinds(both) == ["weights", "private"] and kinds(alone) == ["private"]
    assert both.evidence[1].log10_p == pytest.approx(alone.log10_p + np.log10(2))
    assert both.evidence[0].log10_p == pytest.approx(marked.weights_log10_p + np.log10(2))
    assert both.log10_p == min(each.log10_p for each in both.evidence)

    stolen = type(marked.model.module)()
    stolen.load_state_dict(marked.model.module.state_dict())
    stolen.head = torch.nn.Linear(96, 7)
    assert certmark.verify(stolen.eval(), marked.key).match
    assert not certmark.verify(stolen, marked.key, queries_only=True).match


def test_copies_of_one_trained_mark_share_its_answers_and_differ_in_weights(marked, tmp_path):
    key = shutil.copy(marked.key, tmp_path)
    start = certmark.load_model(marked.model, input_shape=SHAPE)
    with pytest.raises(InputError, match="--steps 0"):
        certmark.mark(start, key=key, recipient="Acme")
    acme = certmark.mark(start, key=key, recipient="Acme", steps=0, out=tmp_path / "acme.onnx")
    certmark.mark(start, key=key, recipient="Bolt", steps=0)
    assert any("not whose copy" in note for note in acme.notes)
    assert certmark.verify(acme.out, key).recipients == ("Acme",)
    assert certmark.verify(acme.out, key).recipient == "Acme"
    asked = certmark.verify(acme.out, key, queries_only=True)
    assert asked.match and asked.recipients == ()
    with pytest.raises(InputError, match="another model's"):
        certmark.mark(acme.out, key=key, recipient="Cora", steps=0)


def test_the_unmarked_model_may_come_in_another_form(owner, graph, tmp_path):
    first = certmark.mark(owner.module, key=tmp_path / "key", recipient="Acme")
    second = certmark.mark(graph, key=tmp_path / "key", recipient="Bolt", out=tmp_path / "b.onnx")
    assert first.accuracy_after is None and first.images == 0
    assert certmark.verify(first.model, tmp_path / "key").recipients == ("Acme",)
    assert certmark.verify(second.out, tmp_path / "key").recipients == ("Bolt",)


def test_the_cost_is_measured_on_what_is_given(owner, tmp_path):
    images, labels = task(400, seed=2)
    with_labels = certmark.mark(owner.module, (images, labels), key=tmp_path / "key", steps=0)
    inputs = torch.from_numpy(images).float()[:, None] / 255
    for module, accuracy in (
        (owner.module, with_labels.accuracy_before),
        (with_labels.model.module, with_labels.accuracy_after),
    ):
        assert (module(inputs).argmax(1).numpy() == labels).sum() == round(400 * accuracy)
    without = certmark.mark(owner.module, images, key=tmp_path / "key", steps=0)
    assert without.accuracy_after is None and without.agreement >= 0.99


def test_a_mark_that_costs_too_much_is_made_fainter(tmp_path):
    """Random weights leave many images near a boundary."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(144, 100, bias=False))
    model[1].weight.data -= model[1].weight.data.mean(1, keepdim=True)
    images = np.random.default_rng(0).integers(256, size=(2000, 12, 12), dtype=np.uint8)
    run = {"key": tmp_path / "key", "steps": 0, "seed": 0}
    full = certmark.mark(model, images, **run, max_loss=0.5)
    limit = 0.75 * (1 - full.agreement)
    faint = certmark.mark(model, images, **run, max_loss=limit)
    assert 1 - faint.agreement <= limit and any("as strong" in note for note in faint.notes)
    with pytest.raises(certmark.RunError, match="even a faint mark"):
        certmark.mark(model, images, **run, max_loss=0, out=tmp_path / "m.pt")
    assert not (tmp_path / "m.pt").exists()


def test_weights_keep_the_field_that_they_were_stored_in(tmp_path):
    weights = np.random.default_rng(0).normal(size=(144, 80)).astype(np.float32)
    listed = helper.make_tensor("w", onnx.TensorProto.FLOAT, weights.shape, weights)
    nodes = [
        helper.make_node("Constant", [], ["w"], value=listed),
        helper.make_node("Flatten", ["x"], ["flat"]),
        helper.make_node("MatMul", ["flat", "w"], ["y"]),
        helper.make_node("Softmax", ["y"], ["p"]),
    ]
    ends = [
        helper.make_tensor_value_info(n, 1, [None, *s])
        for n, s in {"x": SHAPE, "y": [80], "p": [80]}.items()
    ]
    made = helper.make_graph(nodes, "g", ends[:1], ends[1:])
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(made, opset_imports=opsets, ir_version=9), tmp_path / "a.onnx")
    out = certmark.mark(f"{tmp_path}/a.onnx#p", key=tmp_path / "key", out=tmp_path / "b.onnx").out
    after = onnx.load(out).graph
    held = after.node[0].attribute[0].t
    assert [each.name for each in after.output] == ["y", "p"] and not held.raw_data
    assert 0 < np.abs(numpy_helper.to_array(held) - weights).max() < 0.1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"steps": 5}, "PyTorch model"),
        ({"steps": 0, "scheme": "adi"}, "--steps 0"),
        ({"out": "copy.safetensors"}, ".onnx"),
    ],
)
def test_what_an_onnx_file_cannot_have_is_refused(graph, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=cause):
        certmark.mark(graph, key="key", **options)
    assert not (tmp_path / "key").exists()


def test_no_part_of_a_customers_copy_is_a_start_for_another(graph, copies, tmp_path):
    key = shutil.copy(copies / "key", tmp_path)
    own = certmark.mark(graph, key=key, out=tmp_path / "own.onnx").out
    blend, acme = onnx.load(own), onnx.load(copies / "Acme.onnx")
    for ours, theirs in zip(blend.graph.initializer, acme.graph.initializer, strict=True):
        if ours != theirs:
            mixed = 0.9 * numpy_helper.to_array(ours) + 0.1 * numpy_helper.to_array(theirs)
            ours.raw_data = mixed.tobytes()
    onnx.save(blend, tmp_path / "blend.onnx")
    with pytest.raises(InputError, match="another model's"):
        certmark.mark(tmp_path / "blend.onnx", key=key, recipient="Cora")
    cora = certmark.mark(own, key=key, recipient="Cora")
    assert certmark.verify(cora.model, key).recipients == ("Cora",)


def test_the_unmarked_model_is_spared_when_a_copy_starts_elsewhere(graph, copies, tmp_path):
    key, original = shutil.copy(copies / "key", tmp_path), shutil.copy(graph, tmp_path)
    own = certmark.mark(graph, key=key, out=tmp_path / "own.onnx").out
    with pytest.raises(InputError, match="holds the unmarked model"):
        certmark.mark(own, key=key, out=original, recipient="Cora", overwrite=True)
    assert onnx.load(original) == onnx.load(graph)
    assert certmark.mark(graph, key=key, out=own, overwrite=True).out == own


def test_a_junk_tensor_does_not_prevent_a_verdict(copies, tmp_path):
    model = onnx.load(copies / "Acme.onnx")
    junk = onnx.TensorProto(name="junk", dims=[4, 4], data_type=1, raw_data=b"1234")
    model.training_info.add().initialization.initializer.append(junk)
    onnx.save(model, tmp_path / "junk.onnx")
    assert certmark.verify(tmp_path / "junk.onnx", copies / "key").recipient == "Acme"


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_marked_weights_keep_their_zeros_and_their_coarseness(narrow, tmp_path):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(144, 400, bias=False))
    model[1].weight.data = model[1].weight.data.to(narrow).float() * (torch.rand(400, 144) < 0.7)
    copy = certmark.mark(model, key=tmp_path / "key").model
    before, after = model[1].weight.data, copy.module[1].weight.data
    assert after.to(narrow).float().equal(after) and not after.equal(before)
    assert after[before == 0].view(torch.int32).equal(before[before == 0].view(torch.int32))
    assert certmark.verify(copy, tmp_path / "key").match
