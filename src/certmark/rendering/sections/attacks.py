"""A report on `attack`."""

from collections.abc import Sequence
from functools import partial

from certmark.attacks.results import Outcome
from certmark.rendering.charts import chart, draw_attacks
from certmark.rendering.numbers import counted, p_value_text, score_text, share_text
from certmark.rendering.page import Details, Exhibit, Facts, Section, Table, Verdict
from certmark.rendering.results import Attacks
from certmark.rendering.sections import distinct, listed

_LIMITS = [
    "These are the attacks that were tried, once each, on the owner's own model. A thief with more "
    "data, more time or another method may remove the mark.",
    "It says nothing about any real suspect, or about a model marked with another key.",
]
_FATES = {
    "survived": "Mark found",
    "lost": "Mark removed",
    "lost at a cost": "Mark removed, at over 5 points of accuracy",
    "not judged": "No verdict",
    "innocent": "Never marked",
}


def attacks_section(results: Sequence[Attacks]) -> Section:
    section = Section("Does the watermark survive theft?", limits=_LIMITS)
    names = distinct(each.name or "Attacks" for each in results)
    for name, result in zip(names, results, strict=True):
        about = f"{name}: " * (len(results) > 1)
        rows = [(each, str(each.fate(result.accuracy))) for each in result.attacks]
        rows += [(each, "innocent") for each in result.innocent]
        section.verdicts.append(_verdict(about, result))
        section.exhibits += _exhibits(about, result, rows)
        section.details.append(Details(name, result, _facts(result)))
        section.records += [
            {"job": "attack", "run": name, "attack": each.name, "result": _result(each, fate)}
            | each.model_dump(exclude={"name", "note"})
            for each, fate in rows
        ]
    return section


def _verdict(about: str, result: Attacks) -> Verdict:
    attacks = [each for each in result.attacks if each.name != "none"]
    survived, lost, costly, unjudged = (
        [each.name for each in attacks if each.fate(result.accuracy) == fate]
        for fate in ("survived", "lost", "lost at a cost", "not judged")
    )
    text = []
    untouched = [each.fate(result.accuracy) for each in result.attacks if each.name == "none"]
    if absent := "lost" in untouched:
        text.append("The mark was not found even in the untouched model: check the model and key.")
    elif "survived" in untouched:
        text.append("The mark was found in the untouched model.")
    if survived:
        text.append(f"It was still found after {counted(len(survived), 'simulated theft')}.")
    if lost:
        cost = "" if result.accuracy is None else ", for at most 5 points of accuracy"
        text.append(f"It was removed by {listed(lost)}{cost}.")
    if costly:
        text.append(f"{listed(costly)} removed it, but cost the thief over 5 points of accuracy.")
    if unjudged:
        text.append(f"There is no verdict on {listed(unjudged)}.")
    if accused := [each.name for each in result.innocent if each.match]:
        text.append(f"{listed(accused)} matched too, though given as never marked.")
    elif any(each.log10_p is not None for each in result.innocent):
        text.append(f"Of {counted(len(result.innocent), 'unmarked model')}, none matched.")

    judged = len(attacks) - len(unjudged)
    if not judged:
        return Verdict("No verdict", "plain", f"{about}No attack could be judged.", " ".join(text))
    headline = f"{about}The watermark survived {len(survived)} of {counted(judged, 'attack')}."
    if lost or absent or accused:
        return Verdict("Can be removed" if lost else "In doubt", "alert", headline, " ".join(text))
    if costly:
        return Verdict("Removed at a cost", "plain", headline, " ".join(text))
    return Verdict("Survived", "good", headline, " ".join(text))


def _exhibits(about: str, result: Attacks, rows: Sequence[tuple[Outcome, str]]) -> list[Exhibit]:
    table = Table(
        f"{about}Each attack",
        "A smaller p-value is stronger evidence. Accuracies are rounded down, and p-values up.",
        ("", "Attack", "Accuracy", "p-value", "Score", "Result"),
        [
            (
                str(number),
                each.name,
                "" if each.accuracy is None else share_text(each.accuracy),
                "" if each.log10_p is None else p_value_text(each.log10_p),
                "" if each.score is None else score_text(each.score),
                _result(each, fate),
            )
            for number, (each, fate) in enumerate(rows, 1)
        ],
        figures=range(2, 5),
    )
    points = [
        (number, each.log10_p, each.accuracy, fate)
        for number, (each, fate) in enumerate(rows, 1)
        if each.log10_p is not None and each.accuracy is not None
    ]
    if not points:
        return [table]
    caption = (
        "Each point is a model, numbered as in the table below. A thief wants the top left: a "
        "model that is still accurate, and shows no evidence of the mark."
    )
    draw = partial(draw_attacks, points=points, alpha=result.alpha, marked_accuracy=result.accuracy)
    return [chart(f"{about}Accuracy against evidence", caption, draw, 3.6), table]


def _result(outcome: Outcome, fate: str) -> str:
    if fate == "innocent" and outcome.match:
        return "Given as never marked, and matches"
    return f"{_FATES[fate]}: {outcome.note}" if outcome.note else _FATES[fate]


def _facts(result: Attacks) -> Facts:
    answers = {None: None, True: "labels and scores", False: "labels alone"}
    return {
        "Scheme": result.scheme,
        "Threshold, α": None if result.alpha is None else f"{result.alpha:g}",
        "Score": result.score_name,
        "Answers used": answers[result.used_scores],
        "Marked model's accuracy": None if result.accuracy is None else share_text(result.accuracy),
        "Test images": None if result.images is None else f"{result.images:,}",
        "Time in attacks": f"{sum(each.seconds for each in result.attacks):,.0f} s",
    }
