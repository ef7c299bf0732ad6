import json
import subprocess
import sys

import pytest
from helpers import save_task

import certmark


@pytest.mark.parametrize("name", ["OneLogit", "OneProbability"])
def test_a_two_class_model_with_one_output_goes_through_both_jobs(cli, user_model, tmp_path, name):
    owner, data = user_model(name, classes=2), ("--data", save_task(tmp_path / "d.npz", classes=2))
    original, key = (owner.code, "--weights", owner.weights), ("--key", tmp_path / "k")
    inspected = cli("inspect", *original, *data, "--json").json
    assert (inspected["input_shape"], inspected["classes"], inspected["images"]) == (
        [1, 12, 12],
        2,
        2000,
    )

    mark = "mark", *original, *data, *key, "--out", tmp_path / "m.safetensors", "--json"
    marked = cli(*mark, "--max-loss", 0.05, "--seed", 0).json
    assert marked["accuracy_after"] > 0.9
    stolen = cli(
        "verify",
        owner.code,
        "--weights",
        tmp_path / "m.safetensors",
        *key,
        "--labels-only",
        "--json",
    )
    assert (stolen.status, stolen.json["match"], stolen.json["recipient"]) == (0, True, None)
    assert stolen.json["log10_p"] <= -20 and cli("verify", *original, *key).status == 1

    for via in "weights", "substitute":
        model, rows = tmp_path / f"{via}.safetensors", tmp_path / f"{via}.jsonl"
        hardened = cli(
            "harden",
            *original,
            *data,
            "--via",
            via,
            "--noise",
            "gaussian:0.5",
            *("--queries", 1000) * (via == "substitute"),
            "--epochs",
            5,
            "--out",
            model,
            "--seed",
            0,
            "--json",
        )
        assert hardened.json["queries"] == (1000 if via == "substitute" else 0)
        result = cli(
            "certify",
            model,
            *data,
            "--out",
            rows,
            "--radii",
            "0,64/255",
            "--draws",
            2000,
            "--limit",
            40,
            "--seed",
            0,
            "--json",
        ).json
        rows = [row for row in map(json.loads, rows.read_text().splitlines()) if "index" in row]
        right = sum(row["prediction"] == row["label"] and row["radius"] >= 64 / 255 for row in rows)
        assert result["certified_accuracy"][1]["accuracy"] == right / 40 > 0.8
        assert result["draws"] == sum(row["draws"] for row in rows)
        assert {row["prediction"] for row in rows} >= {0, 1}


@pytest.mark.parametrize(
    ("expected", "command"),
    [
        ("Accuracy", "train --arch mlp --data {data} --out m.safetensors --epochs 2"),
        ("1×12×12", "inspect {model}"),
        ("Keep it secret", "mark {model} --data {data} --key k --out m.safetensors --seed 0"),
        ("from its weights alone", "mark {model} --steps 0 --key k --out m.safetensors"),
        ("Match: p ≤", "verify {code} --weights {marked.out} --key {marked.key}"),
        ("queries; reused", "distil {model} --queries 100 --epochs 1 --out m.safetensors"),
        (
            "trained for",
            "harden {model} --noise gaussian:1 --queries 99 --epochs 1 --out m.safetensors",
        ),
        ("Linf radius", "certify {model} {quick} --data {data} --norm inf --out rows"),
        ("2: class", "predict {model} {quick} --data {data}"),
        ("different classifier", "export {model} --int8 --data {data} --out m.onnx"),
    ],
)
def test_every_command_tells_a_person_its_result(
    cli, data, marked, owner, own_file, tmp_path, monkeypatch, expected, command
):
    monkeypatch.chdir(tmp_path)
    quick = "--noise gaussian:0.25 --limit 3 --draws 200"
    result = cli(
        *command.format(
            model=own_file, code=owner.code, marked=marked, data=data, quick=quick
        ).split()
    )
    assert result.status == 0 and expected in result.out, result


def test_what_a_model_prints_stays_out_of_the_json(cli, tmp_path):
    (tmp_path / "chatty.py").write_text(
        "print('hi')\ndef make():\n    return lambda x: print('hi') or x.flatten(1)"
    )
    assert (
        cli("inspect", f"{tmp_path}/chatty.py:make", "--input-shape", "1,2,3", "--json").json[
            "classes"
        ]
        == 6
    )


def test_help_does_not_import_pytorch():
    code = "import sys, certmark.cli as cli; cli.main(['certify', '--help']); print(*sys.modules)"
    printed = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout
    assert "--radii" in printed and not {"torch", "numpy"} & set(printed.split())


def test_no_job_on_an_onnx_file_imports_pytorch(own_file, data, marked, tmp_path):
    certmark.export(own_file, model := tmp_path / "m.onnx")
    smooth = f"--data {data} --noise gaussian:0.25 --limit 2 --draws 200"
    jobs = [
        f"inspect {model} --data {data}",
        f"verify {model} --key {marked.key}",
        f"verify {model} --key {marked.key} --estimate",
        f"predict {model} {smooth}",
        f"certify {model} {smooth} --out {tmp_path}/rows",
    ]
    code = (
        "import sys, certmark.cli as cli\n"
        "for job in sys.argv[1:]:\n"
        "    assert cli.main(job.split()) < 2 and 'torch' not in sys.modules, job"
    )
    run = subprocess.run([sys.executable, "-c", code, *jobs], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_every_command_is_a_function_of_the_same_name(cli):
    commands = [
        line.split()[0].replace("-", "_")
        for line in cli("--help").out.split("Commands:")[1].strip().splitlines()
    ]
    names = [getattr(certmark, name).__name__.removeprefix("certmark.") for name in commands]
    assert len(commands) >= 14 and names == commands


def test_a_plot_replaces_a_file_only_if_asked(cli, tmp_path):
    (plot := tmp_path / "radii.svg").write_text("theirs")
    words = "radius", "--noise", "gaussian:1", "--dim", 4, "--p", 0.9, "--plot", plot
    assert cli(*words).status == 2 and plot.read_text() == "theirs"
    assert cli(*words, "--overwrite").status == 0 and "<svg" in plot.read_text()
