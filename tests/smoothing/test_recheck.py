import json
import shutil

import numpy as np
import pytest
from helpers import Counting, grey, half_space, task, within
from PIL import Image
from scipy.stats import norm

import certmark
from certmark.smoothing import recheck
from certmark.smoothing.certificates import CertificateFile, read_certificates
from certmark.smoothing.proofs import Radius

PLANE = half_space([1, -1, 1, 1], distance := 63.25 / 255).forward
SETTINGS = {"noise": "gaussian:0.25", "draws": 1000, "seed": 0}
DATA = grey(12), [1] * 9 + [0] * 3


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    return certmark.certify(PLANE, DATA, out=tmp_path_factory.mktemp("a") / "r", **SETTINGS).out


def edited(path, target, change):
    header, *rows = map(json.loads, path.read_text().splitlines())
    target.write_text("".join(json.dumps(each) + "\n" for each in (header, *change(rows))))
    return target


def retagged(path, target, classifier=(), **changes):
    """Anyone can compute the tag that ties the rows to a changed heading."""
    run, rows = read_certificates(path)
    changes["classifier"] = run.classifier.model_copy(update=dict(classifier))
    run = run.model_copy(update=changes)
    rows = {row.index: row.model_copy(update={"run": run.tags[0]}) for row in rows}
    CertificateFile(target, run, rows).rewrite()
    return target


def claiming(probability):
    radius = Radius(certmark.noise.densities.Gaussian(), 0.25, 2, 4, 1e-6, 1e-6).at(probability)
    return {"probability": probability, "radius": radius, "draws": 1000}


@pytest.mark.parametrize(
    ("change", "failing"),
    [
        (lambda rows: rows, None),
        (lambda rows: rows[:9], "images"),
        (lambda rows: rows[:9] + rows[:3], "images"),
        (lambda rows: [row | {"label": 1} for row in rows], "images"),
        (lambda rows: [rows[0] | {"image": "0" * 32}, *rows[1:]], "images"),
        (lambda rows: [rows[0] | {"radius": rows[0]["radius"] * 1.001}, *rows[1:]], "arithmetic"),
        (lambda rows: [rows[0] | {"radius": float("nan")}, *rows[1:]], "arithmetic"),
        (lambda rows: [rows[0] | claiming(0.9999), *rows[1:]], "arithmetic"),
        (lambda rows: [rows[0] | claiming(0.93), *rows[1:]], "fresh draws"),
        (lambda rows: [row | {"prediction": row["label"]} for row in rows], "fresh draws"),
    ],
)
def test_each_forgery_fails_its_own_check(honest, change, failing, tmp_path):
    result = certmark.recheck(PLANE, edited(honest, tmp_path / "r", change), DATA)
    assert [each.name for each in result.checks if not each.passed] == [failing] * bool(failing)
    assert result.passed == (failing is None) == bool(result.certified_accuracy)


def test_a_changed_heading_and_another_function_are_noticed(honest, tmp_path):
    assert (
        "canaries"
        in certmark.recheck(Counting(half_space([1] * 4, 1)), honest, DATA).checks[-1].detail
    )
    (tmp_path / "r").write_text(honest.read_text().replace('"alpha":0.001', '"alpha":1e-9'))
    with pytest.raises(certmark.InputError, match="not as certify wrote it"):
        certmark.recheck(PLANE, tmp_path / "r", DATA)


def test_no_row_escapes_the_checks(honest, tmp_path):
    small = certmark.certify(PLANE, DATA, limit=4, **SETTINGS).certificates
    sample = tuple(row.index for row in small)
    file = retagged(honest, tmp_path / "r", sample=sample)
    result = certmark.recheck(PLANE, file, DATA, draws=9)
    assert result.passed and result.images == 4 and "4 of the 12 images" in str(result.notes)

    def inflated(rows):
        return [row if row["index"] in sample else row | {"radius": 9} for row in rows]

    assert len(certmark.recheck(PLANE, edited(file, file, inflated), DATA).checks[-1].indices) == 8
    for change, passes in (list, True), (lambda rows: [*rows, rows[0] | {"radius": 9}], False):
        file.write_text(edited(honest, file, change).read_text().rstrip())
        result = certmark.recheck(PLANE, file, DATA, draws=9)
        assert result.passed == passes and result.images >= 12


@pytest.mark.parametrize(
    "change",
    [{"norm": "two"}, {"alpha": 1.0}, {"radii": (-1.0,)}, {"classifier": {"sha256": "\x1b[8m"}}],
)
def test_a_heading_that_no_run_could_write_is_bad_input(honest, change, tmp_path):
    with pytest.raises(certmark.InputError, match="damaged"):
        certmark.recheck(PLANE, retagged(honest, tmp_path / "r", **change), DATA)


def test_missing_canaries_are_noticed(honest, tmp_path):
    def keeping(**fields):
        canaries = read_certificates(honest)[0].canaries.model_copy(update=fields)
        return certmark.recheck(PLANE, retagged(honest, tmp_path / "r", canaries=canaries), DATA)

    assert "canaries" in keeping(labels=(1,), logits=None).checks[-1].detail
    with pytest.raises(certmark.InputError, match="no scores"):
        keeping(logits=({},))


def test_a_noise_of_ones_own_is_taken_from_the_file(tmp_path):
    noise = certmark.custom_noise(
        lambda x: 1 / np.cosh(x / 0.5) ** 2, lambda random, count: random.logistic(0, 0.25, count)
    )
    out = certmark.certify(PLANE, DATA, noise=noise, norm=1, draws=300, out=tmp_path / "r").out
    assert certmark.recheck(PLANE, out, DATA, draws=100).passed


@pytest.mark.parametrize("excess", [0, 0.03])
def test_certificates_at_their_very_limit_are_refuted_at_most_at_the_rate(
    honest, excess, tmp_path, monkeypatch
):
    monkeypatch.setattr(recheck, "FALSE_ALARM", 0.1)
    limit = claiming(norm.cdf(distance / 0.25) + excess)
    file = edited(honest, tmp_path / "r", lambda rows: [row | limit for row in rows])
    runs = [certmark.recheck(PLANE, file, DATA, draws=300, limit=6, seed=n) for n in range(60)]
    assert within(sum(not run.passed for run in runs), 60, 0.1) == (excess == 0)


def test_the_command_takes_the_model_or_the_artefact_and_no_other(cli, own_file, owner, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for number, pixels in enumerate(task(9, seed=4)[0]):
        Image.fromarray(pixels).resize((9, 10)).save(photos / f"{number}.png")
    result = certmark.certify(own_file, photos, out=tmp_path / "rows", limit=5, **SETTINGS)
    rest = shutil.copy(result.out, tmp_path / "sent"), "--data", photos, "--draws", 200, "--json"
    for model in own_file, result.artefact:
        ran = cli("recheck", model, *rest)
        assert ran.status == 0 and result.classifier.sha256 in ran.json["checks"][2]["detail"]
        assert ran.json["certified_accuracy"] == [*map(vars, result.certified_accuracy)]
    ran = cli("recheck", own_file, *rest[:-1], "--mean", 0.3)
    assert ran.status == 1 and "FAILED  classifier: the model differs in its preproc" in ran.out
    assert "hash" in certmark.recheck(owner.module.forward, rest[0], photos).checks[-1].detail

    def uncarried(rows):
        return [row | {"radius": row["model_input_radius"]} for row in rows]

    assert not certmark.recheck(own_file, edited(result.out, rest[0], uncarried), photos).passed


def test_splitting_noise_is_counted_again_exactly(tmp_path):
    plane, data = half_space([1, 0, 0, 0], 0.05).forward, grey(2) + np.uint8([[[0]], [[3]]])
    out = certmark.certify(plane, data, noise="splitting:0.1", norm=1, out=tmp_path / "r").out
    assert certmark.recheck(plane, out, data).passed
    edited(out, out, lambda rows: [rows[0], rows[1] | {"radius": rows[1]["radius"] + 1 / 255}])
    last = certmark.recheck(plane, out, data).checks[-1]
    assert (last.name, last.indices) == ("fresh draws", (1,))


def test_a_budget_is_kept(honest):
    box = Counting(PLANE)
    with pytest.raises(certmark.InputError, match="--queries 500 is too few"):
        certmark.recheck(box, honest, DATA, queries=500)
    assert certmark.recheck(box, honest, DATA, queries=2000, draws=100).queries == box.sent <= 2000
