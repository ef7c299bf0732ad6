"""The rules, on figures that are made up so that the right verdict is known."""

import pytest

from certmark.recipes.catalogue import RECIPES
from certmark.recipes.recipe import Measured, Table
from certmark.recipes.reproduce import judge
from certmark.recipes.result import DOES_NOT_HOLD, HOLDS, NOT_TESTED
from certmark.recipes.scales import CPU, PAPER


def verdicts(name, figures, scale="cpu"):
    recipe = RECIPES[name]
    rows = recipe.rows(CPU if scale == "cpu" else PAPER)
    table = Table([Measured(r.labels, figures(r) if r.jobs else {}, r.paper, None) for r in rows])
    return [judge(claim, table, scale).verdict for claim in recipe.claims]


def as_printed(row):
    """The paper's own numbers, as if we had measured them. It finds nothing before marking."""
    return {"t unmarked": 0} | {
        name: float(text.split("(")[0].removeprefix("about ").rstrip("%"))
        / (100 if "%" in text else 1)
        for name, text in row.paper.items()
    }


@pytest.mark.parametrize("name", RECIPES)
def test_nothing_measured_decides_nothing(name):
    assert set(verdicts(name, lambda row: {}, "paper")) == {NOT_TESTED}


@pytest.mark.parametrize("name", ["watermark-table-1", "watermark-table-4", "nbcd-table-4"])
def test_the_papers_own_numbers_bear_out_its_claims(name):
    assert set(verdicts(name, as_printed, "paper")) == {HOLDS}


def test_one_accused_innocent_refutes_the_test():
    def figures(row):
        return as_printed(row) | {"t unmarked": 4 * (row.labels["network"] == "DenseNet-121")}

    assert verdicts("watermark-table-4", figures)[0] == DOES_NOT_HOLD


def test_a_claim_about_the_papers_budget_is_not_judged_on_a_smaller_one():
    for ratio, at_full_size in (0.95, HOLDS), (0.2, DOES_NOT_HOLD):
        assert verdicts("nbcd-table-1", lambda _, r=ratio: {"ratio": r}) == [NOT_TESTED]
        assert verdicts("nbcd-table-1", lambda _, r=ratio: {"ratio": r}, "paper") == [at_full_size]


@pytest.mark.parametrize(("ratio", "verdict"), [(0.98, HOLDS), (0.9, DOES_NOT_HOLD)])
def test_the_digits_are_judged_at_the_papers_budget_only(ratio, verdict, monkeypatch):
    assert verdicts("nbcd-table-2", lambda _: {"ratio": ratio}) == [NOT_TESTED, verdict]
    monkeypatch.setitem(vars(CPU), "svhn_queries", 400_000)
    assert verdicts("nbcd-table-2", lambda _: {"ratio": ratio}) == [NOT_TESTED] * 2


@pytest.mark.parametrize(
    ("unmarked", "before", "after", "verdict"),
    [(0, 20, 9, HOLDS), (0, 20, 1, DOES_NOT_HOLD), (0, 2, 1, NOT_TESTED), (8, 20, 9, NOT_TESTED)],
)
def test_survival_is_judged_only_for_a_mark_that_told(unmarked, before, after, verdict):
    def figures(row):
        t = before if row.labels["attack"] == "none" else after
        published = {"t": t, "gap": 0.5, "t unmarked": unmarked}
        return published if row.labels["scheme"] == "published" else {}

    assert verdicts("watermark-figure-7", figures) == [verdict]


@pytest.mark.parametrize(
    ("original", "accuracy", "verdict"),
    [(0.6, 0.9, HOLDS), (0.6, 0.1, NOT_TESTED), (0.505, 0.9, NOT_TESTED)],
)
def test_privacy_needs_a_leak_and_a_substitute_that_learnt(original, accuracy, verdict):
    def figures(row):
        first = row.labels["model"] == "original"
        success = original if first else 0.48
        interval = {"low": success - 0.01, "high": success + 0.01}
        return {"success": success, "accuracy": 0.9 if first else accuracy, **interval}

    assert verdicts("nbcd-table-5", figures)[0] == verdict


@pytest.mark.parametrize("name", RECIPES)
def test_paper_scale_measures_every_row_that_the_paper_prints(name):
    assert all(row.jobs for row in RECIPES[name].rows(PAPER))
