"""Models about which nothing can be proved, and models that do not export."""

import pytest
import torch
from helpers import grey, half_space
from torch import nn

import certmark
from certmark import InputError, RunError
from certmark.smoothing.certificates import read_certificates

PLANE = half_space([1, 1, 1, 1], 0.3)
SETTINGS = {"noise": "gaussian:0.25", "draws": 500, "seed": 0, "device": "cpu"}


@pytest.mark.parametrize("masked_logit", [-30, -1e9, -torch.inf])
def test_answers_that_depend_on_the_batch_stop_the_run(tmp_path, masked_logit):
    def model(images):
        return nn.functional.pad(PLANE(images - images.mean(0)), (0, 1), value=masked_logit)

    with pytest.raises(RunError, match="rest of its batch"):
        certmark.certify(model, grey(2), out=tmp_path / "r", **SETTINGS)
    assert list(tmp_path.iterdir()) == []


def test_a_model_that_changes_gets_no_row(tmp_path):
    def drifting(images):
        return PLANE(images) * (-1 if (tmp_path / "r").exists() else 1)

    with pytest.raises(RunError, match="changed"):
        certmark.certify(drifting, grey(1), out=tmp_path / "r", **SETTINGS)
    assert [row.draws for row in read_certificates(tmp_path / "r")[1]] == [0]


@pytest.mark.parametrize(
    ("fault", "cause"), [(lambda y: y[1:], "was sent"), (lambda y: y * torch.nan, "NaN")]
)
def test_a_short_or_nan_reply_is_never_a_vote(fault, cause):
    with pytest.raises(RunError, match=cause):
        certmark.certify(
            lambda x: fault(PLANE(x)) if len(x) > 40 else PLANE(x), grey(2), **SETTINGS
        )


class Branching(nn.Module):
    """No canary takes the first branch, so a trace would drop it unnoticed."""

    def __init__(self):
        super().__init__()
        self.plane = half_space([1, 1, 1, 1], 9)

    def forward(self, images):
        if (images - 128 / 255).abs().max() < 0.006:
            return -self.plane(images)
        return self.plane(images)


def test_a_module_that_branches_on_its_input_is_run_by_pytorch():
    result = certmark.certify(Branching(), grey(1), **SETTINGS | {"noise": "gaussian:0.001"})
    assert result.classifier.runtime.startswith("PyTorch") and "does not export" in result.notes[0]
    assert result.certificates[0].prediction == 0


def test_reduced_precision_is_named_and_leaves_the_module_alone():
    full, reduced = (
        certmark.certify(PLANE, grey(1), precision=p, **SETTINGS) for p in (None, "bfloat16")
    )
    assert (full.classifier.precision, reduced.classifier.precision) == ("float32", "bfloat16")
    assert full.classifier.runtime != reduced.classifier.runtime
    assert PLANE[1].weight.dtype == torch.float32


def test_dynamic_quantisation_is_refused(own_file, data, tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(
        certmark.export(own_file, tmp_path / "f.onnx").out, tmp_path / "d.onnx", ["MatMul", "Gemm"]
    )
    with pytest.raises(InputError, match="dynamic quantisation"):
        certmark.certify(tmp_path / "d.onnx", data, limit=1, **SETTINGS)
