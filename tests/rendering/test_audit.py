"""A run's figures, and the ways in which they reach a reader."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import grey, half_space
from PIL import Image
from scipy.stats import binomtest

import certmark
from certmark.rendering.curves import Curve
from certmark.rendering.opening import open_results
from certmark.rendering.saving import as_saved

NAMES = "<b>dark</b>", "$light$"
PLANE = certmark.load_model(half_space([1, 0, 0, 0], -0.5 / 255).forward, classes=NAMES, name="p")
# Class 0 has one image near the boundary and one beyond it. Class 1 has only easy ones.
LEVELS, LABELS = [0, 0, 0, 100, 128, 250, 255, 255, 255, 255], [0] * 6 + [1] * 4
DATA = grey(10) * 0 + np.uint8(LEVELS)[:, None, None], LABELS
SETTINGS = {"noise": "gaussian:0.25", "draws": 1000, "seed": 0}


@pytest.fixture(scope="module")
def result():
    return certmark.certify(PLANE, DATA, radii=[0.25, 0.6], attack=True, **SETTINGS)


def test_base_smoothed_and_certified_accuracy_overall_and_by_class(result):
    figures = [
        (
            each.images,
            each.abstained,
            each.clean_accuracy,
            each.smoothed_accuracy,
            each.certified_accuracy[0].accuracy,
        )
        for each in (result, *result.per_class)
    ]
    assert figures == [(10, 1, 0.9, 0.8, 0.7), (6, 1, 5 / 6, 4 / 6, 3 / 6), (4, 0, 1, 1, 1)]
    assert result.weakest_classes == (0, 1) and result.per_class[0].name == NAMES[0]
    assert result.clean_interval == pytest.approx(binomtest(9, 10).proportion_ci())
    point, (low, high) = result.certified_accuracy[0], binomtest(7, 10).proportion_ci()
    assert (point.low, point.high) == pytest.approx(((low - 0.001) / 0.999, high))


def test_results_go_straight_into_pandas(result):
    rows = pd.DataFrame(result.certificates)
    assert [*rows.columns[:4]] == ["index", "label", "prediction", "radius"]
    assert rows.radius.tolist() == [row.radius for row in result.certificates]
    assert rows.equals(pd.DataFrame(map(dict, result.certificates)))
    assert [name for name, _ in result.certificates[0]] == [*rows.columns]
    assert pd.DataFrame(result.attacked_accuracy).accuracy.tolist() == [0.7, 0]
    assert pd.DataFrame(result.per_class).name.tolist() == [*NAMES]
    metrics = pd.Series(result.metrics())
    assert metrics["class/0/certified_accuracy/0.25"] == 0.5 and metrics.dtype == float


def test_a_notebook_shows_the_table_and_names_stay_text(result):
    shown = result._repr_html_()
    assert "<td>70.0% (34.6% to 93.4%)</td>" in shown and "&lt;b&gt;dark" in shown
    assert "<b>" not in shown


def test_the_report_has_the_audit_but_no_picture_unless_asked(result, tmp_path):
    def page(source):
        return certmark.report(source, out=tmp_path / "r.html", overwrite=True).out.read_text()

    whole, saved = page(result), page(json.loads(json.dumps(as_saved(result, None))))
    for text in whole, saved:
        assert text.index("&lt;b&gt;dark") < text.index("$light$") and "image/png" not in text
        assert "34.6% to 93.4%" in text and "under attack" in text and ">Base<" in text
    assert "within radius 0.25, left 70.0%" in whole and "is right 90.0% (" in whole
    assert "top-class probability" in whole and whole.index("image 3") < whole.index("image 6")


def test_the_attacks_curve_passes_through_its_figures_above_the_certified_one(result):
    (run,) = open_results(result)
    curve, radii = Curve.under_attack(run), np.linspace(0, 0.6, 50)
    assert curve.at([0, 0.25, 0.6]) == pytest.approx([0.8, 0.7, 0])
    assert (curve.at(radii) >= Curve.of(run).at(radii) - 1e-9).all()


def test_two_runs_on_the_same_images_are_compared_image_by_image(result, tmp_path):
    rows = tuple(row.model_copy(update={"radius": 0.0}) for row in result.certificates)
    runs = {"new": result, "old": replace(result, certificates=rows)}
    page = certmark.report(runs, out=tmp_path / "r.html").out.read_text()
    assert binomtest(7, 7).pvalue == 0.015625
    assert "".join(f'<td class="figure">{each}</td>' for each in (0, 7, 0, 0.016)) in page


def test_runs_are_not_compared_at_a_radius_that_only_one_was_asked_for(tmp_path):
    def compared(*asked):
        runs = {
            name: certmark.certify(PLANE, DATA, radii=its, **SETTINGS)
            for name, its in zip("ab", asked, strict=True)
        }
        page = certmark.report(runs, out=tmp_path / "r.html", overwrite=True).out.read_text()
        return page.partition("image by image")[2].partition("</table>")[0]

    assert not compared([0.01], [0.375])
    table = compared([0.01], [0.01, 0.375])
    assert ">0.01<" in table and "0.375" not in table


def test_a_figure_at_a_radius_that_its_run_was_not_asked_for_says_so(tmp_path):
    runs = [
        certmark.certify(PLANE, DATA, radii=radii, out=tmp_path / name, **SETTINGS).out
        for name, radii in {"a": [0.01], "b": [0.01, 0.375]}.items()
    ]
    page = certmark.report(runs, out=tmp_path / "r.html").out.read_text()
    assert page.count("not asked for") == 1


def test_copies_among_the_images_are_pointed_out(tmp_path):
    run = certmark.certify(PLANE, DATA, out=tmp_path / "rows", **SETTINGS)
    for notes in run.notes, open_results(run.out)[0].notes:
        assert "only 5 would remain" in str(notes)
    assert "only 5 would remain" in str(certmark.recheck(PLANE, run.out, DATA, draws=9).notes)
    distinct = DATA[0][2:7], LABELS[2:7]
    assert "copies" not in str(certmark.certify(PLANE, distinct, **SETTINGS).notes)


def test_the_report_tells_files_apart_and_names_a_substitute(tmp_path):
    for name, level in ("dark", 0), ("light", 255):
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.new("L", (4, 4), level).save(tmp_path / "photos" / name / "11.png")
    model = certmark.load_model(
        half_space([1, 0, 0, 0], -0.5 / 255).forward, input_shape=(1, 2, 2), crop=0.875
    )
    run = certmark.certify(model, tmp_path / "photos", radii=[0.25], **SETTINGS)
    run = replace(run, classifier=run.classifier.model_copy(update={"substitute_for": "0" * 64}))
    report = certmark.report(run, out=tmp_path / "r.html")
    text = report.out.read_text()
    assert "dark/11.png" in text and "light/11.png" in text
    assert "by a substitute" in report.verdicts[0] and "the substitute is right" in text
    assert "framing the central 87.5% of a picture" in text and "keep_aspect" not in text


@pytest.mark.parametrize("side", [1, 4])
def test_only_an_enlarged_picture_is_called_so(side):
    model = certmark.load_model(half_space([1, 0, 0, 0], -0.5 / 255).forward, input_shape=(1, 2, 2))
    notes = str(certmark.certify(model, np.zeros((1, side, side), np.uint8), **SETTINGS).notes)
    assert "were converted" in notes and ("enlarged" in notes) == (side == 1)


def test_one_abstention_is_singular(result):
    assert "10 images, 1 abstention, " in result._repr_html_()
