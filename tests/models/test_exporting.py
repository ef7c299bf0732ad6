import hashlib

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import floats, task

import certmark
from certmark.models.conversion import to_onnx


class Asserting(torch.nn.Module):
    """It checks its input, and returns more than its scores."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, images):
        assert images.shape[2] == 12
        return {"logits": self.module(images), "images": images}


@pytest.mark.parametrize("wrap", [lambda module: module, Asserting])
def test_the_export_is_one_plain_file_without_source_paths(owner, data, tmp_path, wrap):
    result = certmark.export(wrap(owner.module), tmp_path / "m.onnx", data=data)
    images = floats(task(5)[0])
    (scores,) = onnxruntime.InferenceSession(result.out).run(None, {"images": images.numpy()})
    assert np.allclose(scores, owner.module(images).detach(), atol=1e-4)
    assert list(tmp_path.iterdir()) == [result.out] and b".py" not in result.out.read_bytes()


class Chaotic(torch.nn.Module):
    """Steady on pictures, but swayed by rounding on strong noise."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, images):
        excess = (images - 1.5).relu().sum((1, 2, 3))[:, None]
        return self.module(images) + 5 * (1e6 * excess * torch.arange(4)).sin()


def test_a_model_that_rounding_sways_on_noise_exports_but_votes_as_itself(owner, data, tmp_path):
    model, shape = certmark.load_model(Chaotic(owner.module)), (1, 12, 12)
    result = certmark.export(model, tmp_path / "m.onnx", data=data)
    assert "certify the file itself" in result.notes[0]
    run = certmark.certify(model, data, noise="gaussian:0.5", draws=50, limit=2, seed=0)
    assert run.classifier.runtime.startswith("PyTorch")
    other = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(144, 4))
    with pytest.raises(certmark.RunError, match="answers differently"):
        to_onnx(model, shape, to_onnx(certmark.load_model(other), shape).runtime.graph)


def test_int8_keeps_the_noise_and_is_certified_as_itself(data, tmp_path):
    model = certmark.train("small-cnn", data, noise="gaussian:0.5", epochs=6, seed=0).model
    small = certmark.export(model, tmp_path / "q.onnx", int8=True, data=data)
    runs = [
        certmark.certify(each, data, draws=500, limit=40, seed=0) for each in (model, small.out)
    ]
    assert [run.classifier.precision for run in runs] == ["float32", "int8"]
    assert (
        runs[1].classifier.sha256
        == small.sha256
        == hashlib.sha256(small.out.read_bytes()).hexdigest()
    )
    assert runs[1].classifier.noise == "gaussian:0.5" and small.agreement > 0.95
    assert runs[1].certified_accuracy[1].accuracy == pytest.approx(
        runs[0].certified_accuracy[1].accuracy, abs=0.1
    )


def test_nothing_in_a_customers_copy_names_certmark(own_file, owner, data, tmp_path):
    bare = certmark.export(own_file, tmp_path / "bare.onnx").out
    described = certmark.load_model(owner.module, mean=[0.01], input_shape=(1, 12, 12))
    other = certmark.export(described, tmp_path / "described.onnx").out
    assert not any(b"certmark" in each.read_bytes().lower() for each in (bare, other))
    assert not onnx.load(bare).metadata_props and certmark.load_model(other).spec.mean == (0.01,)


def test_a_model_that_int8_breaks_is_refused_with_a_way_on(owner, data, tmp_path, monkeypatch):
    monkeypatch.setattr("certmark.models.exporting.accuracy", lambda *_: 0.39)
    with pytest.raises(certmark.RunError, match=r"only 39% .* keep 80%.* leave out --int8"):
        certmark.export(owner.module, tmp_path / "q.onnx", int8=True, data=data)
    assert not (tmp_path / "q.onnx").exists()
