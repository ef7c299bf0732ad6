"""One line that names the cause, exit status 2, and nothing written."""

import numpy as np
import pytest
from helpers import task
from PIL import Image

import certmark


@pytest.fixture(scope="module")
def files(tmp_path_factory, data, own_file, owner, marked):
    folder = tmp_path_factory.mktemp("bad")
    found = {
        "data": data,
        "model": own_file,
        "key": marked.key,
        "code": owner.code,
        "weights": owner.weights,
    }
    found["onnx"] = certmark.export(own_file, folder / "whole.onnx").out
    for name in "data", "model", "key", "onnx":
        found[f"cut_{name}"] = folder / f"cut{found[name].suffix}"
        found[f"cut_{name}"].write_bytes(found[name].read_bytes()[:-999])
    images, labels = task(1000)
    for name, x, y in [
        ("wide", images.repeat(2, 2), labels),
        ("colour", images[..., None].repeat(3, 3), labels),
        ("label", images, np.where(np.arange(1000) == 998, 4, labels)),
        ("few", images[:12], labels[:12]),
        ("scaled", images.astype(np.float32), labels),
        ("shuffled", images, labels[::-1]),
    ]:
        found[name] = folder / f"{name}.npz"
        np.savez(found[name], x=x, y=y)
    found["pictures"] = folder / "pictures"
    found["pictures"].mkdir()
    Image.fromarray(images[0]).save(found["pictures"] / "a.png")
    (found["pictures"] / "b.png").write_bytes(b"not a picture")
    (folder / "quits.py").write_text("raise SystemExit(0)")
    return found | {"quits": f"{folder}/quits.py:model"}


JOBS = {
    "inspect": "inspect {} --data {}",
    "mark": "mark {} --data {} --key k --out m.safetensors",
    "distil": "distil {} --data {} --out m.safetensors",
    "harden": "harden {} --data {} --via weights --noise gaussian:0.5 --out m.safetensors",
    "certify": "certify {} --data {} --noise gaussian:0.5 --out rows.jsonl",
    "predict": "predict {} --data {} --noise gaussian:0.5",
}
FOR_EVERY_JOB = [
    ("absent.onnx", "{data}", "absent.onnx does not exist"),
    ("{model}", "absent.npz", "absent.npz does not exist"),
    ("{code} --weights absent.pt", "{data}", "absent.pt does not exist"),
    ("{cut_model}", "{data}", "truncated"),
    ("{cut_onnx}", "{data}", "truncated"),
    ("{model}", "{cut_data}", "truncated"),
    ("{model}", "{wide}", "1×12×24, and the model takes 1×12×12"),
    ("{code} --weights {weights}", "{colour}", "shape 3×12×12"),
    ("{model}", "{label}", "label 4, but the model has only 4 classes"),
    ("{model}", "{scaled}", "from 0 to 255"),
]
CASES = [
    (job.format(model, data), cause)
    for job in JOBS.values()
    for model, data, cause in FOR_EVERY_JOB
] + [
    *(
        (JOBS[job].format("{model}", "{few}"), "too little data")
        for job in ("mark", "distil", "harden")
    ),
    ("train --arch mlp --data {few} --out m.safetensors", "too little data"),
    ("train --arch vgg --data {data} --out m.safetensors", "unknown architecture"),
    ("train --arch mlp --data {data} --out m.onnx", "must end in .safetensors"),
    ("train --arch mlp --data {data} --out {data}/m.safetensors", "not a writable folder"),
    (JOBS["mark"].format("{model}", "{shuffled}"), "near chance"),
    (JOBS["mark"].format("{onnx}", "{data}") + " --steps 5", "can only be queried"),
    (JOBS["mark"].format("{onnx}", "{data}"), "must end in .onnx"),
    ("mark {model} --data {data} --key k --out {model}", "also an input"),
    ("mark {model} --data {data} --key m.safetensors --out m.safetensors", "also an input"),
    (JOBS["certify"].format("{model}", "{pictures}"), "b.png"),
    (JOBS["certify"].format("{model}", "{data}") + " --draws 5", "needs --draws"),
    (JOBS["certify"].format("{model}", "{data}") + " --norm 0.5", "--norm"),
    (JOBS["certify"].format("{model}", "{data}") + " --radii 0.1;0.2", "--radii"),
    (JOBS["certify"].format("{model}", "{data}") + " --alpha 5", "--alpha"),
    ("certify {model} --data {data} --noise gaussian:0.5 --out {key}", "never overwritten"),
    ("certify {model} --data {data} --noise gaussian:0.5 --out {few}", "holds no certificates"),
    ("certify {model} --data {data} --out rows.jsonl", "--noise"),
    ("verify {model} --key {cut_key}", "truncated"),
    ("verify {model} --key absent.key", "does not exist"),
    ("verify {model} --key {model}", "not a certmark key"),
    ("verify {quits} --key {key}", "cannot build the model"),
    ("verify {model}", "--key"),
    ("inspect {weights}", "holds only weights"),
    ("inspect {code} --weights {model}", "do not fit"),
    ("inspect {model} --pixel-scale 100", "--pixel-scale"),
    ("inspect {model} --mean 1,2", "--mean"),
    ("inspect {model} --device tpu", "--device"),
    ("inspekt", "inspekt"),
]


@pytest.mark.parametrize(("command", "cause"), CASES)
def test_bad_input(cli, files, command, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli(*(word.format(**files) for word in command.split()))
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert cause in result.err
    assert list(tmp_path.iterdir()) == []


def test_a_crash_is_never_read_as_no_evidence(cli, files, monkeypatch):
    monkeypatch.setattr("certmark.watermark.tracing.log10_p", None)
    result = cli("verify", files["model"], "--key", files["key"])
    assert (result.status, result.err.count("\n")) == (3, 1)
