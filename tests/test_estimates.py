import pytest
from helpers import Counting, floats, task
from PIL import Image
from servers import Server

import certmark
from certmark.estimates import rehearsal, smoothing
from certmark.estimates.rehearsal import Rehearsal
from certmark.training import trainer

NOISE = "--noise gaussian:0.25"


@pytest.fixture(autouse=True)
def brief(monkeypatch, tmp_path):
    monkeypatch.setattr(rehearsal, "SECONDS_OF_TIMING", 0.01)
    monkeypatch.setenv("CERTMARK_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def written(folder):
    return [each for each in folder.rglob("*") if each.is_file()]


@pytest.mark.parametrize(
    "command",
    [
        "train --arch mlp --data {data}",
        "mark {model} --data {data} --key k --out m.safetensors --encrypt",
        "mark {model} --data {data} --key k --scheme uchida",
        "verify {model} --key {key} --report page.html",
        "attack {model} --key {key} --data {data} --epochs 1",
        "distil {model} --queries 300 --ledger paid",
        "distil {model} --queries 3000 --method published",
        f"harden {{model}} {NOISE} --via weights --data {{data}}",
        f"harden {{model}} {NOISE} --via denoiser --queries 300",
        f"harden {{model}} {NOISE} --via denoiser --queries 3000 --method published",
        f"certify {{model}} {NOISE} --data {{data}} --limit 9 --out rows",
        f"predict {{model}} {NOISE} --data {{data}} --limit 9",
        "tune-noise {model} --data {data} --via weights --limit 20",
        f"audit-privacy {{model}} {NOISE} --data {{data}}",
    ],
)
def test_every_long_job_is_estimated_and_writes_nothing(
    cli, own_file, data, marked, tmp_path, command
):
    words = command.format(model=own_file, data=data, key=marked.key).split()
    result = cli(*words, "--estimate", "--json")
    assert result.status == 0, result.err
    assert result.json["seconds"] >= 0 and result.json["megabytes"] > 50
    trains = words[0] in ("train", "mark") or "weights" in words
    assert (result.json["queries"] == 0) == trains and not written(tmp_path)


def test_an_output_is_needed_again_after_an_estimate(cli, data):
    assert "Time " in cli("train", "--arch=mlp", "--data", data, "--estimate").out
    assert "--out" in cli("train", "--arch=mlp", "--data", data).err


@pytest.mark.parametrize(
    "command",
    [
        "verify --key {key}",
        "distil --queries 300",
        f"harden {NOISE} --queries 300 --images {{data}}",
        f"certify {NOISE} --data {{data}} --limit 3 --queries 5000",
        f"predict {NOISE} --data {{data}} --limit 3",
        f"audit-privacy {NOISE} --data {{data}}",
    ],
)
def test_a_url_is_sent_no_image(cli, owner, data, marked, tmp_path, command):
    job, *words = command.format(data=data, key=marked.key).split()
    with Server(owner.module) as server:
        result = cli(job, server.url(), "--input-shape=1,12,12", *words, "--estimate", "--json")
    assert result.status == 0, result.err
    assert not server.seen and not written(tmp_path)
    assert result.json["queries"] == result.json["untimed_queries"] > 0
    assert "not timed" in result.json["notes"][-1]


def test_a_function_is_not_called_and_then_sent_no_more_than_was_said(owner, data):
    box = Counting(owner.module)
    how = {"noise": "gaussian:0.25", "limit": 3, "queries": 5000}
    estimate = certmark.certify(box, data, **how, estimate=True)
    assert box.sent == 0
    certmark.certify(box, data, **how)
    assert 0 < box.sent <= estimate.queries <= 5000


def test_the_queries_of_a_test_are_those_that_it_sends(owner, marked):
    estimate = certmark.verify(owner.module, marked.key, estimate=True)
    assert estimate.queries == certmark.verify(owner.module, marked.key).queries


@pytest.mark.parametrize("radii", [None, [0.25, 0.5]])
def test_the_draws_of_a_run_are_foreseen(owner, radii, monkeypatch):
    monkeypatch.setattr(smoothing, "_PILOT_SECONDS", 1e9)
    images, labels = task(100)
    how = {"noise": "gaussian:0.5", "draws": 5000, "radii": radii, "seed": 0}
    estimate = certmark.certify(owner.module, (floats(images), labels), **how, estimate=True)
    real = certmark.certify(owner.module, (floats(images), labels), **how)
    assert 1 / 1.5 < estimate.queries / real.draws < 1.5


def test_a_few_pictures_stand_for_all_the_different_ones_that_a_mark_needs(owner, tmp_path):
    for at, (image, label) in enumerate(zip(*task(700), strict=True)):
        (folder := tmp_path / "photos" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{at}.png")
    assert certmark.mark(owner.module, "photos", key="k", estimate=True).seconds > 0
    assert not (tmp_path / "k").exists()
    for given in "images", "data":
        assert certmark.distil(owner.module, **{given: "photos"}, estimate=True).queries > 30_000


def test_hardening_ones_own_class_is_estimated(owner, data):
    found = certmark.harden(owner.module, "gaussian:0.25", via="weights", data=data, estimate=True)
    assert found.seconds > 0


def test_minutes_cap_the_time(own_file, data):
    how = {"noise": "gaussian:0.05", "draws": 10**8, "estimate": True}
    capped = certmark.certify(own_file, data, **how, minutes=10)
    assert capped.seconds == pytest.approx(600, abs=30) and "--minutes" in capped.notes[-1]


def test_the_steps_of_training_are_those_of_the_job(data, monkeypatch):
    steps, fit = [], trainer.fit
    monkeypatch.setattr(Rehearsal, "fit", lambda *given: steps.append(given[4].steps))
    monkeypatch.setattr(trainer, "fit", lambda *a, **k: steps.append(a[3].steps) or fit(*a, **k))
    for estimate in True, False:
        certmark.train("mlp", data, epochs=7, estimate=estimate)
    assert steps[0] == steps[1] > 7
