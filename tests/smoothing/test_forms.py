"""Which graph runs, in which precision and on which runtime."""

import hashlib
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from helpers import floats, task
from safetensors.torch import load_file

import certmark
from certmark import CertmarkError, InputError
from certmark.devices import has_bfloat16
from certmark.models import quantisation
from certmark.models.client import Client
from certmark.models.conversion import own_graphs
from certmark.models.runtimes.onnx_runtime import OnnxRuntime
from certmark.models.runtimes.openvino import OpenVinoRuntime
from certmark.serving.certifier import Certifier
from certmark.settings.smoothing import ServeSettings
from certmark.smoothing import description, fast_copy, tuning

NOISE = "gaussian:0.5"
IMAGES = task(12, seed=3)
QUICK = {"radii": [0.25], "draws": 300, "device": "cpu"}


def harden(model, data, out=None):
    """As if the model were large enough to gain."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fast_copy, "_FEWEST_OPERATIONS", 0)
        patch.setattr(fast_copy, "_FEWEST_FOR_A_PIXEL", 0)
        return certmark.harden(model, NOISE, via="weights", data=data, epochs=6, out=out, seed=0)


@pytest.fixture(scope="module")
def hardened(owner, data, folder):
    model = certmark.load_model(owner.code, weights=owner.weights)
    return harden(model, data, folder / "fast.safetensors")


@pytest.fixture(scope="module")
def graphs(hardened):
    return own_graphs(hardened.model)


@pytest.fixture
def plain(graphs, tmp_path):
    (path := tmp_path / "plain.onnx").write_bytes(graphs.float32)
    return path


def favour(runtime, monkeypatch, cache):
    """On a machine that has timed nothing yet, and where `runtime` is the faster."""
    monkeypatch.setenv("CERTMARK_CACHE", str(cache))
    monkeypatch.setattr(
        tuning, "_seconds_each", lambda client, _: 2 - client.runtime.name.startswith(runtime)
    )


def test_certify_predict_and_serve_run_one_saved_int8_graph(hardened, cli, data, tmp_path):
    assert "held-out" in hardened.notes[-1] and "certified in int8" in hardened.notes[-1]
    result = certmark.certify(hardened.out, IMAGES, **QUICK)
    about = result.classifier
    assert about.precision == "int8" and about.runtime.startswith("OpenVINO")
    assert hashlib.sha256(result.artefact.read_bytes()).hexdigest() == about.sha256
    assert about.instruction_set and result.certified_accuracy[0].accuracy > 0.7
    assert certmark.predict(hardened.out, IMAGES, draws=99, device="cpu").classifier == about
    assert Certifier(ServeSettings(hardened.out, device="cpu")).description == about
    options = "--limit", 2, "--draws", 200, "--device", "cpu", "--out", tmp_path / "c.jsonl"
    shown = cli("certify", hardened.out, "--data", data, *options).out
    assert f"{tmp_path / 'c.jsonl.onnx'}" in shown and about.instruction_set in shown


def test_the_file_still_holds_the_float_model(hardened, owner, graphs, tmp_path):
    type(owner.module)().load_state_dict(load_file(hardened.out))
    assert certmark.export(hardened.out, tmp_path / "out.onnx").precision == "float32"
    for options in {"precision": "float32"}, {"noise": "gaussian:0.25"}:
        about = certmark.certify(hardened.out, IMAGES, **QUICK, **options).classifier
        assert about.sha256 == hashlib.sha256(graphs.float32).hexdigest()


def test_the_int8_graph_lapses_when_the_weights_change(hardened, owner):
    model = certmark.load_model(owner.code, weights=hardened.out)
    assert certmark.certify(model, IMAGES, **QUICK).classifier.precision == "int8"
    with torch.no_grad():
        model.module.head.bias[0] += 99
    result = certmark.certify(model, IMAGES, **QUICK)
    assert {row.prediction for row in result.certificates} == {0}
    assert result.classifier.precision == "float32"
    assert any("other code or weights" in note for note in result.notes)


def test_the_int8_graph_lapses_when_code_outside_the_class_changes(hardened, owner, monkeypatch):
    model = certmark.load_model(owner.code, weights=hardened.out)
    linear = torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *given: linear(*given).roll(1, 1))
    result = certmark.certify(model, IMAGES, **QUICK)
    assert result.classifier.precision == "float32" and result.clean_accuracy < 0.5
    assert any("other code or weights" in note for note in result.notes)


def test_int8_is_left_out_if_it_costs_a_point(hardened, data, monkeypatch):
    class Careless(Client):
        def query(self, images):
            answers = super().query(images)
            if self.runtime.precision == "int8":
                answers.labels[0] = (answers.labels[0] + 1) % 4  # one in 64
            return answers

    monkeypatch.setattr(fast_copy, "Client", Careless)
    result = harden(hardened.model, data)
    assert "stays in float32" in result.notes[-1] and own_graphs(result.model).int8 is None


@pytest.mark.parametrize("runtime", tuning.RUNTIMES)
def test_timing_chooses_the_runtime_once_and_never_the_precision(
    plain, runtime, monkeypatch, tmp_path
):
    favour(runtime, monkeypatch, tmp_path / "cache")
    about = (first := certmark.certify(plain, IMAGES, noise=NOISE, **QUICK)).classifier
    assert about.runtime.startswith(runtime) and about.precision == "float32"
    assert first.artefact == plain
    monkeypatch.setattr(tuning, "_seconds_each", None)
    assert certmark.certify(plain, IMAGES, noise=NOISE, **QUICK).classifier == about
    assert certmark.predict(plain, IMAGES, noise=NOISE, draws=99).classifier == about


def test_a_run_goes_on_with_its_own_classifier_or_not_at_all(plain, monkeypatch, tmp_path):
    run = QUICK | {"noise": NOISE, "out": tmp_path / "c.jsonl"}
    favour("OpenVINO", monkeypatch, tmp_path / "one")
    first = certmark.certify(plain, IMAGES, limit=4, **run)
    favour("ONNX", monkeypatch, tmp_path / "another")
    assert certmark.certify(plain, IMAGES, noise=NOISE, **QUICK).classifier != first.classifier
    assert certmark.certify(plain, IMAGES, limit=8, **run).classifier == first.classifier
    assert certmark.predict(plain, IMAGES, noise=NOISE, draws=99).classifier == first.classifier
    before = run["out"].read_bytes()
    with pytest.raises(InputError, match="another precision"):
        certmark.certify(plain, IMAGES, precision="int8", **run)
    monkeypatch.setattr(description, "instruction_set", lambda: "another")
    with pytest.raises(InputError, match="another instruction set"):
        certmark.certify(plain, IMAGES, **run)
    assert run["out"].read_bytes() == before


def test_int8_on_request_depends_on_neither_the_data_nor_the_seed(plain, tmp_path):
    run, out = QUICK | {"noise": NOISE, "precision": "int8"}, tmp_path / "c.jsonl"
    first = certmark.certify(plain, IMAGES, limit=4, out=out, **run)
    about = first.classifier
    assert about.precision == "int8"
    assert about.exported_from == hashlib.sha256(plain.read_bytes()).hexdigest() != about.sha256
    assert certmark.certify(plain, task(3, seed=9), seed=1, **run).classifier == about
    assert certmark.certify(plain, IMAGES, out=out, **run).certified_accuracy[0].accuracy > 0.7


def test_bfloat16_on_request(plain):
    run = QUICK | {"noise": NOISE, "precision": "bfloat16"}
    if has_bfloat16(torch.device("cpu")):
        about = certmark.certify(plain, IMAGES, **run).classifier
        assert about.precision == "bfloat16" and about.runtime.startswith("OpenVINO")
    else:
        with pytest.raises(CertmarkError, match="no instructions for bfloat16"):
            certmark.certify(plain, IMAGES, **run)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_openvino_keeps_its_precision_and_answers_each_image_alone(hardened, graphs, precision):
    graph = OnnxRuntime(graphs.float32)
    if precision == "int8":
        graph = quantisation.int8_model(hardened.model, graphs.int8).runtime
    runtime, images = OpenVinoRuntime(graph, 8, precision), floats(IMAGES[0]).numpy()
    scores = runtime.run(images)
    assert np.allclose(scores, graph.run(images), atol=1e-4 if precision == "float32" else 0.3)
    beside_large = runtime.run(np.concatenate([images[:1], 50 * images]))[:1]
    assert beside_large.tobytes() == runtime.run(images[:1]).tobytes() == scores[:1].tobytes()
    (compiled,) = runtime._compiled.values()
    layers = compiled.get_runtime_model().get_ops()
    types = {each.get_rt_info()["runtimePrecision"].astype(str) for each in layers}
    assert not types & {"bf16", "f16"} and ("u8" in types) == (precision == "int8")


def test_without_vnni_the_weights_have_seven_bits(hardened, graphs, monkeypatch):
    def largest_weight(runtime):
        tensors = onnx.load_model_from_string(runtime.graph).graph.initializer
        arrays = map(onnx.numpy_helper.to_array, tensors)
        return max(abs(each.astype(int)).max() for each in arrays if each.dtype == np.int8)

    full = replace(hardened.model, runtime=OnnxRuntime(graphs.int8))
    monkeypatch.setattr(quantisation, "int8_can_overflow", lambda: True)
    reduced = quantisation.int8_model(full, graphs.int8)
    assert (largest_weight(full.runtime), largest_weight(reduced.runtime)) == (127, 64)
    images = floats(IMAGES[0]).numpy()
    assert np.allclose(reduced.query(images).logits, hardened.model.query(images).logits, atol=0.5)


WATCHED = """
import sys

def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "urllib.Request"):
        print(event)
        raise SystemExit(1)

sys.addaudithook(refuse)
import numpy, certmark

images = numpy.zeros((1, 12, 12), numpy.uint8)
result = certmark.certify(sys.argv[1], images, draws=100, device="cpu")
print(result.classifier.runtime.split()[0], [m for m in sys.modules if "openvino_telemetry" in m])
"""


def test_no_runtime_reports_home(hardened, tmp_path):
    """Both stay quiet where they see that they are in CI, so it gets a bare environment."""
    (home := tmp_path / "home").mkdir()
    bare = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    bare |= {"HOME": str(home), "CERTMARK_CACHE": str(tmp_path), "OMP_NUM_THREADS": "1"}
    command = sys.executable, "-c", WATCHED, hardened.out
    ran = subprocess.run(command, env=bare, capture_output=True, text=True, check=False)
    assert ran.stdout == "OpenVINO []\n", ran.stderr
    assert not [*home.rglob("*")]
