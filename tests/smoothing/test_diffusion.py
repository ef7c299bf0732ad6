"""One step of a diffusion model, with a network whose right answer is known in closed form.

tests/integration/test_diffusers.py opens real ones.
"""

import json
import sys
import time

import numpy as np
import pytest
import torch
from helpers import Counting, grey, half_space
from scipy.stats import norm
from torch import nn

import certmark
from certmark import InputError
from certmark.models import diffusers_models
from certmark.models.card import DENOISER, Card
from certmark.models.classifier import Classifier
from certmark.models.runtimes.diffusion import PREDICTIONS, DiffusionRuntime, OneStep
from certmark.models.spec import Spec
from certmark.noise import parse_noise
from certmark.serving.certifier import Certifier
from certmark.settings.smoothing import ServeSettings
from certmark.smoothing.certificates import Run

SIGNALS = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))  # Ho et al.'s schedule
MEAN, SPREAD = 0.45, 0.15
"""Of the pixels that the network was made for, from 0 to 1."""
PLANE, RUN = half_space([1, 0, 0, 0], 0.1), {"noise": "gaussian:0.25", "draws": 2000, "seed": 0}


class Ideal(nn.Module):
    """What training would converge to, for normal pixels that it is shown from −1 to 1."""

    def __init__(self, predicts):
        super().__init__()
        self.predicts, self.mean = predicts, nn.Parameter(torch.tensor(2 * MEAN - 1))

    def forward(self, seen, step):
        a, b, variance = SIGNALS[step] ** 0.5, (1 - SIGNALS[step]) ** 0.5, (2 * SPREAD) ** 2
        surprise = (seen - a * self.mean) / (a * a * variance + b * b)
        clean, noise = self.mean + a * variance * surprise, b * surprise
        given = {"epsilon": noise, "sample": clean, "v_prediction": a * noise - b * clean}
        return (given[self.predicts],)


def runtime(predicts="epsilon", weights="1" * 64):
    module = OneStep(Ideal(predicts), tuple(SIGNALS.tolist()), predicts, None)
    return DiffusionRuntime(module=module, weights_sha256=weights, library="closed form")


@pytest.fixture
def hub(monkeypatch):
    def opened(model, base):
        spec = Spec(input_shape=(1, 2, 2))
        card = Card(architecture=DENOISER, classes=None, spec=spec, denoiser_for="unknown")
        return Classifier(runtime(weights=model[-1] * 64), spec, card, arguments=(model,))

    monkeypatch.setattr(diffusers_models, "open_diffusers", opened)


@pytest.mark.parametrize("predicts", PREDICTIONS)
@pytest.mark.parametrize("sigma", [0.12, 0.25, 0.5, 1])
def test_it_is_bayes_estimate_for_noise_on_pixels_from_0_to_1(sigma, predicts):
    noisy = np.linspace(-0.1, 1.1, 64, dtype=np.float32).reshape(1, 1, 8, 8)
    best = MEAN + (noisy - MEAN) * SPREAD**2 / (SPREAD**2 + sigma**2)

    def error(told):
        ours = runtime(predicts).for_noise(parse_noise(f"gaussian:{told}"), None).run(noisy)
        return abs(ours.numpy() - best).max() / abs(best - MEAN).max()

    assert error(sigma) < 0.01 and min(error(sigma / 2), error(sigma * 2)) > 0.3


def test_the_certificate_is_of_both_models_and_names_the_step(hub):
    result = certmark.certify("diffusers:a", grey(20), base=PLANE, **RUN)
    # The plane is crossed where the shrunken pixel reaches it.
    edge = MEAN + (128 / 255 - 0.1 - MEAN) * (SPREAD**2 + 0.25**2) / SPREAD**2
    share = norm.cdf((128 / 255 - edge) / 0.25)
    bounds = [row.probability for row in result.certificates]
    assert share - 0.06 < np.median(bounds) and max(bounds) < share + 0.005
    step = result.classifier.base.diffusion
    assert (step.weights_sha256, step.time_step, step.precision) == ("a" * 64, 144, "float32")
    assert step.sigma == pytest.approx(0.25, rel=0.005)
    assert (
        certmark.predict("diffusers:a", grey(2), base=PLANE, **RUN).classifier == result.classifier
    )
    served = Certifier(ServeSettings("diffusers:a", base=PLANE, noise=RUN["noise"]))
    assert served.description == result.classifier
    assert served.prepare(served.from_tensor(grey(1)))()[0].prediction == 1


def test_weights_step_and_precision_each_change_the_hash_and_the_name(hub):
    def described(name="diffusers:a", base=PLANE, **changes):
        return certmark.predict(name, grey(1), base=base, **RUN | changes).classifier

    changes = [{}, {"name": "diffusers:b"}, {"noise": "gaussian:0.3"}, {"precision": "bfloat16"}]
    found = [described(**each) for each in changes]
    assert len({each.sha256 for each in found}) == 4 and described() == found[0]
    assert found[-1].precision == found[-1].base.diffusion.precision == "bfloat16"
    named = certmark.load_model(PLANE.forward, name="api")
    assert len({described(base=named, **each).name for each in changes}) == 4


@pytest.mark.parametrize("base", [PLANE, PLANE.forward], ids=["module", "no hash"])
@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_recheck_builds_the_same_one_and_tells_other_weights(hub, base, precision, tmp_path):
    out = tmp_path / "rows.jsonl"
    certmark.certify("diffusers:a", grey(3), base=base, precision=precision, out=out, **RUN)
    assert certmark.recheck("diffusers:a", out, grey(3), base=base).passed
    last = certmark.recheck("diffusers:b", out, grey(3), base=base).checks[-1]
    assert not last.passed and "denoiser" in last.detail


@pytest.mark.parametrize(
    ("field", "false"), [("weights_sha256", "b" * 64), ("time_step", 3), ("sha256", "c" * 64)]
)
def test_recheck_tells_a_file_that_misnames_its_parts(hub, field, false, tmp_path):
    out = tmp_path / "rows.jsonl"
    certmark.certify("diffusers:a", grey(1), base=PLANE.forward, out=out, **RUN)
    header, row = map(json.loads, out.read_text().splitlines())
    base = header["classifier"]["base"]
    (base if field in base else base["diffusion"])[field] = false
    row["run"] = Run.model_validate(header).tags[0]
    out.write_text(f"{json.dumps(header)}\n{json.dumps(row)}\n")
    last = certmark.recheck("diffusers:a", out, grey(1), base=PLANE.forward).checks[-1]
    assert (last.name, last.passed) == ("classifier", False)


def test_float32_is_asked_of_the_denoiser_alone(hub):
    def described(precision):
        run = RUN | {"base": PLANE.forward, "precision": precision}
        return certmark.predict("diffusers:a", grey(1), **run).classifier

    assert described("float32") == described(None)


def test_the_command_line_resumes_and_reports(hub, cli, tmp_path):
    certmark.export(certmark.load_model(PLANE, input_shape=(1, 2, 2)), out=tmp_path / "m.onnx")
    np.savez(tmp_path / "d.npz", x_test=grey(3))
    words = "--base", tmp_path / "m.onnx", "--data", tmp_path / "d.npz", "--draws", 500
    words += "--out", tmp_path / "rows.jsonl", "--noise", "gaussian:0.25"
    run = cli("certify", "diffusers:a", *words, "--report", tmp_path / "page.html")
    assert "time step 144" in run.out and "a" * 64 in (tmp_path / "page.html").read_text("utf-8")
    header = json.loads((tmp_path / "rows.jsonl").read_text().splitlines()[0])
    assert header["classifier"]["base"]["diffusion"]["time_step"] == 144
    assert "already holds 3" in cli("certify", "diffusers:a", *words).err
    assert "another model" in cli("certify", "diffusers:b", *words).err


def test_the_attack_takes_gradients_through_the_step(hub):
    found = certmark.certify("diffusers:a", grey(1), base=PLANE, radii=[0.4], attack=True, **RUN)
    assert found.attack.method == "gradients" and found.passed and found.attack.flips


def test_an_estimate_counts_the_denoiser_and_sends_no_query(hub, monkeypatch):
    box, honest = Counting(PLANE), Ideal.forward

    def slow(network, seen, step):
        time.sleep(len(seen) * 1e-3)
        return honest(network, seen, step)

    monkeypatch.setattr(Ideal, "forward", slow)
    found = certmark.certify("diffusers:a", grey(500), base=box, estimate=True, **RUN)
    assert box.sent == 0 and found.seconds > 500 * 2000 * 1e-3


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"base": None}, "as --base MODEL"),
        ({"base": "diffusers:b"}, "diffusers:b is a denoiser"),
        ({"noise": None}, "give --noise"),
        ({"noise": "splitting:0.5"}, "give --noise gaussian:0.5"),
        ({"noise": "cauchy:0.5"}, "too unlike"),
        ({"precision": "int8"}, "bfloat16, not 'int8'"),
    ],
)
def test_bad_input_is_refused(hub, options, reason):
    with pytest.raises(InputError, match=reason):
        certmark.certify("diffusers:a", grey(1), **{"base": PLANE} | RUN | options)


def test_noise_beyond_the_schedule_is_refused():
    short = DiffusionRuntime(
        module=OneStep(Ideal("sample"), (0.99, 0.5, 0.0), "sample", None),
        weights_sha256="",
        library="",
    )
    with pytest.raises(InputError, match=r"up to σ = 0\.5,"):
        short.for_noise(parse_noise("gaussian:0.6"), None)


def test_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(InputError, match=r"pip install '\.\[diffusers\]'"):
        certmark.load_model("diffusers:google/ddpm-cifar10-32", base=PLANE)
