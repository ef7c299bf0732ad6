from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import Counting, grey, half_space, within

import certmark
from certmark.process_group import ALONE
from certmark.smoothing.certificates import Certificate, read_certificates
from certmark.smoothing.gate import Gate
from certmark.stats import intervals
from certmark.stats.intervals import TAIL, Intervals

PLANE = half_space([1, 1, 1, 1], 0.6).forward
SETTINGS = {"noise": "gaussian:0.25", "draws": 1000, "seed": 0}
ROWS = [Certificate.model_construct(label=1, prediction=each, radius=1.0) for each in (0, 1)]


def sorted_data(right, wrong):
    return grey(right + wrong), [1] * right + [0] * wrong


@dataclass
class Outcomes:
    """In place of the draws: each image's row is known beforehand."""

    held: np.ndarray
    rows: dict

    @property
    def indices(self):
        return range(len(self.held))

    def run(self, group, deadline, indices):
        self.rows.update({index: ROWS[int(self.held[index])] for index in indices})


def passes(held, share, alpha, run):
    waiting = SimpleNamespace(finished=False, draws=1)
    rounds = Outcomes(held, dict.fromkeys(range(len(held)), waiting))
    file = SimpleNamespace(rows=rounds.rows, run=SimpleNamespace(id=run))
    gate = Gate([(0.5, share)], alpha, len(held))
    return gate.judge([file.rows[index] for index in gate.run(rounds, file, ALONE, 0)])[0].met


@pytest.mark.parametrize("fault", [None, "fixed-size bound", "no alpha", "the data's order"])
def test_a_share_just_short_passes_at_most_at_its_rate_unless_loosened(fault, monkeypatch):
    """The data are sorted, best first, and a fifth of the failures get false certificates."""
    monkeypatch.setattr(Intervals, "_lower", cache(Intervals._lower))
    if fault == "fixed-size bound":
        monkeypatch.setattr(intervals, "anytime_lower_bound", intervals.lower_bound)
        monkeypatch.setattr(intervals, "_EARLY_SHARE", 0.99)
    if fault == "the data's order":
        monkeypatch.setattr("certmark.smoothing.gate.digest", lambda *parts: parts[-1])
    random, alpha, runs = np.random.default_rng(0), 0.2 * (fault != "no alpha"), 600
    passed = sum(
        passes(np.sort(random.random(120) < 0.6)[::-1], 0.5001, alpha, run) for run in range(runs)
    )
    assert within(passed, runs, TAIL) == (fault is None)


@pytest.mark.parametrize(("right", "wrong", "met"), [(380, 20, True), (80, 320, False)])
def test_a_clear_case_stops_early_whatever_the_order_of_the_data(right, wrong, met, tmp_path):
    out, data = tmp_path / "rows.jsonl", sorted_data(right, wrong)
    box = certmark.load_model(Counting(PLANE), name="plane")
    result = certmark.certify(box, data, require="0.25:60%", out=out, **SETTINGS)
    (requirement,), (point,) = result.requirements, result.certified_accuracy
    assert result.passed == requirement.met == met and requirement.low == point.low
    assert point.low < right / 400 < point.high and not result.unfinished
    assert result.images < 60 and result.images + result.uncounted == 400
    run, rows = read_certificates(out)
    assert [row for row in rows if row.draws] == [*result.certificates] and not run.unfinished

    again = certmark.certify(box, data, require=(0.25, 0.6), out=out, **SETTINGS)
    assert again.certificates == result.certificates
    whole = certmark.certify(box, data, radii=[0.25], out=out, **SETTINGS)
    assert whole.images == 400 and set(whole.certificates) > set(result.certificates)


def test_a_finished_file_is_judged_on_all_its_images_by_the_lower_end(tmp_path):
    box, data = certmark.load_model(PLANE, name="plane"), sorted_data(36, 4)
    run = {"out": tmp_path / "rows.jsonl", **SETTINGS}
    low = certmark.certify(box, data, **run).certified_accuracy[1].low
    for share, met in (low - 0.01, True), (low + 0.01, False):
        result = certmark.certify(box, data, require=["0:0.1", (0.25, share)], **run)
        assert [each.met for each in result.requirements] == [True, met] and result.passed == met
        assert result.images == 40


def test_a_run_that_time_ends_does_not_pass():
    result = certmark.certify(PLANE, sorted_data(50, 0), require="0:0.5", minutes=1e-9, **SETTINGS)
    assert not result.passed and result.unfinished and result.certified_accuracy[0].high == 1


def test_the_command_gives_status_1_and_says_how_many_images_would_do(
    cli, own_file, data, tmp_path
):
    words = "certify", own_file, "--data", data, "--noise", "gaussian:0.1", "--draws", 300
    words += "--limit", 40, "--out", tmp_path / "rows.jsonl", "--require", "1/255:0.5"
    ran = cli(*words, "--report", page := tmp_path / "page.html")
    assert ran.status == 0 and "Met: " in ran.out and "Requirement met" in page.read_text()
    ran = cli(*words, "--require", "1/255:0.99", "--json", "--report", page)
    assert ran.status == 1 and "Requirement not met" in page.read_text()
    needed = int(ran.json["notes"][0].split()[-3])
    assert [*Gate([(0, 0.99)], 0.001, needed - 1).out_of_reach()] and "cannot show 99%" in ran.err
    assert not [*Gate([(0, 0.99)], 0.001, needed).out_of_reach()]

    ran.json["requirements"][1]["met"] = True
    with pytest.raises(certmark.InputError, match="does not follow"):
        certmark.report(ran.json, out=tmp_path / "forged.html")


@pytest.mark.parametrize("text", ["0.25", "0.25:80", "-1:0.5", "nan:0.5", "a:b", "1:2:3", 0.5, ""])
def test_a_requirement_that_cannot_be_read_is_refused(text):
    with pytest.raises(certmark.InputError, match="--require takes a radius and a share"):
        certmark.certify(PLANE, sorted_data(2, 0), require=text, **SETTINGS)


def test_a_gate_needs_labels():
    with pytest.raises(certmark.InputError, match="--require needs labelled images"):
        certmark.certify(PLANE, grey(9), require="0:0.1", **SETTINGS)
