import json
import re

import numpy as np
import pytest
import torch
from helpers import Counting, grey, half_space, task
from PIL import Image

import certmark
from certmark import InputError, RunError
from certmark.smoothing.certificates import read_certificates

PLANE = half_space([1, 1, 1, 1], 0.3)
SETTINGS = {"noise": "gaussian:0.25", "draws": 2000}


def test_rows_are_on_disk_when_the_run_dies_and_it_resumes_with_the_same_noise(tmp_path):
    out, whole = tmp_path / "rows.jsonl", tmp_path / "whole.jsonl"
    unbegun = certmark.load_model(Counting(PLANE), name="p")
    certmark.certify(unbegun, grey(40), out=out, minutes=1e-9, **SETTINGS)
    whole.write_text(out.read_text())
    with pytest.raises(KeyboardInterrupt):
        certmark.certify(
            certmark.load_model(Counting(PLANE, 45_000), name="p"), grey(40), out=out, **SETTINGS
        )
    header, *kept = out.read_text().splitlines(keepends=True)
    assert len(kept) == 40 and any("votes" in row for row in kept)
    out.write_text("".join([header, *kept, kept[0][:20]]))  # as if killed in the middle of a line

    resumed, unbroken = Counting(PLANE), Counting(PLANE)
    certmark.certify(certmark.load_model(resumed, name="p"), grey(40), out=out, **SETTINGS)
    certmark.certify(certmark.load_model(unbroken, name="p"), grey(40), out=whole, **SETTINGS)
    assert out.read_text() == whole.read_text()
    assert [row.index for row in read_certificates(out)[1]] == list(range(40))
    assert resumed.sent <= unbroken.sent - sum(json.loads(row)["draws"] for row in kept)


def test_a_larger_limit_goes_on_and_a_smaller_one_loses_nothing(tmp_path):
    runs = [
        certmark.certify(PLANE, grey(9), out=tmp_path / "r", limit=n, **SETTINGS) for n in (4, 9, 2)
    ]
    assert [run.images for run in runs] == [4, 9, 2]
    assert set(runs[2].certificates) < set(runs[0].certificates) < set(runs[1].certificates)
    assert len(read_certificates(tmp_path / "r")[1]) == 9


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"noise": "gaussian:0.5"}, "noise"),
        ({"alpha": 0.01}, "alpha"),
        ({"norm": 1}, "norm"),
        ({"draws": 2001}, "draws"),
        ({"radii": [0.1]}, "radii"),
        ({"seed": 1}, "seed"),
        ({"model": half_space([1, 1, 1, 1], 0.31)}, "model"),
        ({"model": certmark.load_model(PLANE, mean=[0.001])}, "model"),
        ({"data": grey(3) + 1}, "other images"),
        ({"data": (grey(3), [1, 1, 1])}, "labels"),
    ],
)
def test_another_run_never_takes_over_a_file(tmp_path, change, cause):
    run = {"model": PLANE, "data": grey(3), "out": tmp_path / "rows.jsonl", **SETTINGS}
    certmark.certify(**run)
    before = run["out"].read_bytes()
    with pytest.raises(InputError, match=cause):
        certmark.certify(**run | change)
    assert run["out"].read_bytes() == before


def test_a_function_without_a_name_does_not_inherit_rows(tmp_path):
    certmark.certify(Counting(PLANE), grey(2), out=tmp_path / "r", **SETTINGS)
    with pytest.raises(InputError, match="give the function a name"):
        certmark.certify(Counting(PLANE), grey(2), out=tmp_path / "r", **SETTINGS)


def test_noise_is_fresh_for_each_run_and_image_unless_seeded():
    def bounds(seed):
        result = certmark.certify(Counting(PLANE), grey(8), seed=seed, **SETTINGS)
        return [row.probability for row in result.certificates]

    assert bounds(None) != bounds(None)
    assert bounds(3) == bounds(3) and len(set(bounds(3))) > 4


def test_the_number_of_threads_does_not_change_a_row():
    threads, rows = torch.get_num_threads(), []
    for count in 1, 3:
        torch.set_num_threads(count)
        rows.append(certmark.certify(PLANE, grey(20), seed=0, **SETTINGS).certificates)
    torch.set_num_threads(threads)
    assert rows[0] == rows[1]


def test_too_few_draws_are_refused_with_a_number_that_is_enough():
    certain, box = half_space([1, 1, 1, 1], 9), Counting(PLANE)
    with pytest.raises(InputError, match="needs --draws") as refusal:
        certmark.certify(box, grey(1), radii=[0.75], **SETTINGS)
    needed = int(re.search(r"--draws (\d+)", str(refusal.value))[1])
    result = certmark.certify(certain, grey(1), radii=[0.75], **SETTINGS | {"draws": needed})
    assert result.certified_accuracy[0].certified == 1 and box.sent == 0
    with pytest.raises(InputError, match="out of reach"):
        certmark.certify(box, grey(1), radii=[0.75], norm=np.inf, noise="gaussian:0.1")


def test_an_abstention_is_null_and_counts_as_wrong(tmp_path):
    on_boundary = half_space([1, 0, 0, 0], 0.5 / 255)
    result = certmark.certify(
        on_boundary, (grey(5), [0] * 5), out=tmp_path / "r", seed=0, **SETTINGS
    )
    rows = [json.loads(line) for line in (tmp_path / "r").read_text().splitlines()[1:]]
    assert [(row["prediction"], row["radius"]) for row in rows] == [(None, 0)] * 5
    assert result.certified_accuracy[0].accuracy == 0
    assert certmark.predict(on_boundary, grey(5), seed=0, **SETTINGS).predictions == (None,) * 5


def test_notes_name_training_images_and_missing_noise_training(own_file):
    def notes(images, sigma):
        return " ".join(
            certmark.certify(own_file, images, noise=f"gaussian:{sigma}", draws=200, limit=9).notes
        )

    images, labels = task(1000)
    assert "training images" in notes((images[:40], labels[:40]), 0.05)
    assert notes(task(40, seed=1), 0.05) == ""
    assert "certmark harden" in notes(task(40, seed=1), 5)


def test_predict_runs_the_classifier_that_was_certified(own_file, data):
    settings = {"limit": 30, "seed": 0, **SETTINGS}
    certified, predicted = (
        certmark.certify(own_file, data, **settings),
        certmark.predict(own_file, data, **settings),
    )
    assert predicted.classifier == certified.classifier
    assert predicted.classifier.runtime.startswith(
        "PyTorch" if torch.cuda.is_available() else "ONNX"
    )
    firm = [row for row in certified.certificates if row.radius > 0.1]
    assert len(firm) > 20 and all(
        predicted.predictions[predicted.indices.index(row.index)] == row.prediction for row in firm
    )


def test_a_function_that_has_changed_under_its_name_does_not_inherit_rows(tmp_path):
    first, second = (
        certmark.load_model(Counting(half_space([1, 1, 1, 1], d)), name="p") for d in (0.3, 0.31)
    )
    certmark.certify(first, grey(2), out=tmp_path / "r", **SETTINGS)
    with pytest.raises(InputError, match="another model"):
        certmark.certify(second, grey(2), out=tmp_path / "r", **SETTINGS)


def test_a_row_from_another_run_is_noticed(tmp_path):
    for name, limit in ("a", 1), ("b", 2):
        certmark.certify(PLANE, grey(2), out=tmp_path / name, limit=limit, **SETTINGS)
    with (tmp_path / "a").open("a") as file:
        print((tmp_path / "b").read_text().splitlines()[-1], file=file)
    with pytest.raises(InputError, match="two runs"):
        certmark.certify(PLANE, grey(2), out=tmp_path / "a", **SETTINGS)


def test_rows_name_their_picture_and_resizing_is_mentioned(tmp_path):
    Image.fromarray(grey(1, side=8)[0]).save(tmp_path / "a.png")
    result = certmark.certify(
        certmark.load_model(PLANE, input_shape=(1, 2, 2)), tmp_path, **SETTINGS
    )
    assert result.certificates[0].file == str(tmp_path / "a.png")
    assert "converted to 1×2×2" in result.notes[0]


def test_a_picture_that_is_replaced_during_the_run_stops_it(tmp_path):
    def replacing(images):
        if len(images) == 1:  # the clean pass, which follows the hashing
            Image.fromarray(grey(1)[0] + 1).save(tmp_path / "a.png")
        return PLANE(images)

    Image.fromarray(grey(1)[0]).save(tmp_path / "a.png")
    with pytest.raises(RunError, match="changed during the run"):
        certmark.certify(replacing, tmp_path, **SETTINGS)


def test_overwriting_the_certificates_spares_a_file_that_has_the_artefacts_name(tmp_path):
    (own := tmp_path / "model.onnx").write_bytes(b"the user's own")
    result = certmark.certify(PLANE, grey(2), out=tmp_path / "model", overwrite=True, **SETTINGS)
    assert own.read_bytes() == b"the user's own" and result.artefact.parent == tmp_path


@pytest.mark.parametrize("seed", [None, 0])
def test_a_report_on_the_file_alone_says_if_the_noise_was_seeded(tmp_path, seed):
    certmark.certify(PLANE, grey(2), out=tmp_path / "rows", seed=seed, **SETTINGS)
    page = certmark.report([tmp_path / "rows"], out=tmp_path / "page.html").out.read_text("utf-8")
    assert ("came from --seed" in page) == (seed is not None)
