import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import save_task, task

from certmark import InputError
from certmark.distillation import published, zeroth_order
from certmark.recipes import scales
from certmark.recipes.catalogue import RECIPES
from certmark.recipes.datasets import Data, open_part
from certmark.recipes.lab import Lab
from certmark.recipes.reproduce import reproduce
from certmark.recipes.training_jobs import Trained
from certmark.recipes.watermark_jobs import Attacked, ChangedInputs, Marked


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    for name in "cifar10", "CIFAR-100", "tiny_imagenet", "mnist":
        save_task(folder / f"{name}.npz", classes=2, train=1000, test=400)
    return folder


@pytest.fixture
def small(monkeypatch):
    """A cpu scale that takes seconds, and still judges its claims."""
    monkeypatch.setitem(scales.SCALES, "cpu", scales.for_trial(scales.CPU))


def finished(out):
    return {path: path.stat().st_mtime_ns for path in out.glob("*/work/*/figures.json")}


def test_there_is_a_recipe_for_each_table_and_figure():
    numbers = {
        "watermark-table": range(1, 10),
        "watermark-figure": range(3, 10),
        "nbcd-table": (1, 2, 4, 5),
        "nbcd-figure": range(4, 8),
    }
    assert [*RECIPES] == [f"{kind}-{n}" for kind, each in numbers.items() for n in each]


def test_a_recipe_writes_its_figures_beside_the_papers_and_shares_models(sets, small, tmp_path):
    result = reproduce("watermark-table-9", data=sets, out=tmp_path)
    saved, page = json.loads(result.files[0].read_bytes()), result.files[1].read_text("utf-8")
    unmarked, *_, whole, default = saved["rows"]
    assert unmarked["paper"]["accuracy"] == "0.8146" and "0.3381" in page
    assert abs(unmarked["ours"]["gap"]) < 0.1 and unmarked["ours"]["accuracy"] > 0.9
    assert whole["ours"]["forgotten"] == pytest.approx(0.1, abs=0.01)
    assert default["ours"]["log10_p"] < -6 and saved["claims"][0]["verdict"] in page
    assert any("mlp for ResNet-18" in each for each in result.shrunk)
    assert not any("queries" in each for each in result.shrunk)

    before = finished(tmp_path)
    assert reproduce("watermark-table-9", data=sets, out=tmp_path).estimated_seconds == 0
    reproduce("watermark-table-6", data=sets, out=tmp_path)
    assert (
        before.items() < finished(tmp_path).items() and len(finished(tmp_path)) == len(before) + 3
    )


def test_an_interrupted_recipe_goes_on(sets, small, tmp_path, monkeypatch):
    train, started = Trained.run, []

    def interrupted(job, lab):
        started.append(job.data.name)
        if len(started) == 2:
            raise KeyboardInterrupt
        return train(job, lab)

    monkeypatch.setattr(Trained, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        reproduce("watermark-table-1", data=sets, out=tmp_path)
    assert len(reproduce("watermark-table-1", data=sets, out=tmp_path).rows) == 9
    assert started == ["cifar10", "cifar100", "cifar100", "tiny-imagenet"]


def test_a_table_of_another_run_is_replaced_only_if_asked(sets, small, tmp_path):
    (table := tmp_path / "cpu/watermark-table-1.md").parent.mkdir()
    table.write_text("theirs")
    with pytest.raises(InputError, match=r"table-1\.md exists"):
        reproduce("watermark-table-1", data=sets, out=tmp_path)
    assert table.read_text() == "theirs" and not finished(tmp_path)
    reproduce("watermark-table-1", data=sets, out=tmp_path, overwrite=True)
    next(iter(finished(tmp_path))).unlink()  # as if killed between a model and its record
    with pytest.raises(InputError, match=r"table-1\.json exists"):
        reproduce("watermark-table-1", data=sets, out=tmp_path)
    assert reproduce("watermark-table-1", data=sets, out=tmp_path, overwrite=True).rows


def test_a_trial_keeps_to_itself_and_judges_nothing(sets, tmp_path):
    result = reproduce("nbcd-figure-5", data=sets, out=tmp_path, trial=True)
    assert [each.name for each in tmp_path.iterdir()] == ["cpu-trial"]
    assert (
        result.trial and not result.claims and "mean nothing" in result.files[1].read_text("utf-8")
    )
    assert all(row.ours["robust score"] > 0 for row in result.rows)
    assert result.files[2].read_bytes().startswith(b"\x89PNG")
    assert any(each.startswith("SVHN: mnist") for each in result.shrunk)


def test_the_defences_are_compared_in_three_norms(sets, small, tmp_path, monkeypatch):
    monkeypatch.setattr(published, "_NOISE_TRAINING_PIXELS", 1)
    monkeypatch.setattr(zeroth_order, "_PROCEDURAL_PIXELS", 1)
    rows = reproduce("nbcd-table-4", data=sets, out=tmp_path).rows
    scores = {tuple(row.labels.values()): row.ours["robust score"] for row in rows}
    assert len(scores) == 13 and scores["L1", "Cohen"] > 0.1
    assert (
        scores["L∞", "Cohen"] == pytest.approx(scores["L2", "Cohen"] / 8) and scores["L2", "Base"]
    )


def test_attacks_report_the_gap_and_a_refusal_is_passed_on(sets, tmp_path):
    lab, owner = Lab(tmp_path, sets, "cpu"), Trained(Data("cifar10"), "mlp", 2)
    marked = Marked(owner, "published,recover=0", 4, None, 0)
    impossible = replace(marked, scheme="published,tau=9")
    jobs = [
        Attacked(marked, "none"),
        ChangedInputs(marked, "blur", 0.01, 50),
        Attacked(impossible, "none"),
    ]
    for job in lab.unfinished(jobs):
        lab.run(job)
    *untouched, refused = map(lab.figures, jobs)
    for figures in untouched:
        assert all(figures[name] == lab.figures(marked)[name] for name in ("gap", "t"))
    assert "would be forgotten" in refused["refused"]


def test_a_scheme_that_is_stored_as_a_graph_can_still_be_fine_tuned(sets, tmp_path):
    lab, owner = Lab(tmp_path, sets, "cpu"), Trained(Data("cifar10"), "mlp", 2)
    attacked = Attacked(Marked(owner, "ptynet", 4, None, 0), "fine-tune")
    for job in lab.unfinished([attacked]):
        lab.run(job)
    assert lab.figures(attacked)["accuracy"] > 0.9


def test_other_images_under_the_same_name_are_other_jobs(sets, tmp_path):
    save_task(tmp_path / "cifar10.npz", classes=3)
    job = Trained(Data("cifar10"), "mlp", 1)
    assert Lab(tmp_path, sets, "cpu").folder(job) != Lab(tmp_path, tmp_path, "cpu").folder(job)


def test_the_thief_gets_images_that_the_owner_never_trains_on(tmp_path):
    (x, y), (x_test, y_test) = task(400), task(100, seed=1)
    np.savez(tmp_path / "svhn.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    part = open_part(Data("svhn", classes=3, train=200, side=6, spare=True), tmp_path)
    assert (len(part.train), len(part.spare), part.test.shape) == (120, 80, (1, 6, 6))
    assert not set(part.train.digests) & set(part.spare.digests) and part.test.labels.max() == 2


def test_an_estimate_writes_nothing(sets, tmp_path):
    result = reproduce("nbcd-table-2", data=sets, out=tmp_path, estimate=True)
    assert result.estimated_seconds > 0 and not result.rows and not any(tmp_path.iterdir())
    assert (result.seconds, result.queries) == (result.estimated_seconds, 0) and result.megabytes


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("table-1", {}, "unknown recipe"),
        ("nbcd-table-1", {"scale": "gpu"}, "cpu or paper"),
        ("nbcd-table-2", {"scale": "paper"}, "named svhn"),
        ("nbcd-table-1", {"data": __file__}, "not a folder"),
    ],
)
def test_bad_input_is_refused_before_any_work(name, options, words, sets, tmp_path):
    with pytest.raises(InputError, match=words):
        reproduce(name, **{"data": sets, "out": tmp_path} | options)
    assert not any(tmp_path.iterdir())
