"""A report on `attack`."""

import shlex
from collections.abc import Sequence
from functools import partial

from certmark.attacks.results import Outcome
from certmark.rendering.charts import chart, draw_attacks
from certmark.rendering.numbers import counted, p_value_text, score_text, share_text
from certmark.rendering.page import Details, Display, Facts, Section, Table, Verdict
from certmark.rendering.results import Attacks
from certmark.rendering.sections import distinct, listed, scheme_text

_METHOD = (
    "Each attack is a simulated theft: it changes or copies the marked model, as a thief who wants "
    "to be rid of the watermark would. The result is then tested through its answers, like any "
    "suspect. The mark counts as found if a model made without it would hardly ever agree with it "
    "so well by chance. A thief succeeds only if the mark is gone and the model is still accurate."
)
_LIMITS = [
    "These are the attacks that were tried, once each, on the owner's own model. A thief with more "
    "data, more time or another method may remove the mark.",
    "They say nothing about any real suspect, or about a model marked with another key.",
]
_FATES = {
    "survived": "Found",
    "lost": "Removed",
    "lost at a cost": "Removed at a cost",
    "not judged": "No verdict",
}


def attacks_section(results: Sequence[Attacks]) -> Section:
    section = Section("Does the watermark survive theft?", _METHOD, limits=_LIMITS)
    names = distinct(each.name or "Attacks" for each in results)
    for name, result in zip(names, results, strict=True):
        about = f"{name}: " * (len(results) > 1)
        rows = [(each, str(each.fate(result.accuracy))) for each in result.attacks]
        rows += [(each, "innocent") for each in result.innocent]
        section.verdicts.append(_verdict(about, result))
        section.displays += _displays(about, result, rows)
        section.details.append(Details(name, result, _facts(result), _outline(result)))
        section.records += [
            {"job": "attack", "run": name, "attack": each.name, "result": _result(each, fate)}
            | each.model_dump(exclude={"name", "evidence", "other_task"})
            for each, fate in rows
        ]
    return section


def _verdict(about: str, result: Attacks) -> Verdict:
    attacks = [each for each in result.attacks if each.name != "none"]
    survived, lost, costly, unjudged = (
        [each.name for each in attacks if each.fate(result.accuracy) == fate]
        for fate in ("survived", "lost", "lost at a cost", "not judged")
    )
    text = list[str]()
    untouched = [each.fate(result.accuracy) for each in result.attacks if each.name == "none"]
    if absent := "lost" in untouched:
        text.append("The mark was not found even in the untouched model: check the model and key.")
    elif "survived" in untouched:
        text.append("The mark was found in the untouched model.")
    if lost:
        cost = "" if result.accuracy is None else ", for at most 5 points of accuracy"
        text.append(f"The mark was removed by {listed(lost)}{cost}.")
    if costly:
        text.append(
            f"With {listed(costly)}, the thief lost the mark, and over 5 points of accuracy."
        )
    if unjudged:
        text.append(f"There is no verdict on {listed(unjudged)}.")
    if accused := [each.name for each in result.innocent if each.match]:
        text.append(f"The mark was also found in {listed(accused)}, given as never marked.")
    elif any(each.log10_p is not None for each in result.innocent):
        text.append("No unmarked model that was tested showed the mark.")

    judged = len(attacks) - len(unjudged)
    if not judged:
        return Verdict("No verdict", "plain", f"{about}No attack could be judged.", " ".join(text))
    headline = f"{about}The watermark survived {len(survived)} of {counted(judged, 'attack')}."
    if lost or absent or accused:
        return Verdict("Can be removed" if lost else "In doubt", "alert", headline, " ".join(text))
    if costly:
        return Verdict("Removed at a cost", "plain", headline, " ".join(text))
    return Verdict("Survived", "good", headline, " ".join(text))


def _displays(about: str, result: Attacks, rows: Sequence[tuple[Outcome, str]]) -> list[Display]:
    proved = any(each.log10_p is not None for each, _ in rows)
    caption = "Accuracies are rounded down."
    if proved:
        caption += (
            " The p-value is the chance, at most, that the answers of a model made without the "
            "mark would agree with it so well."
        )
    if any("weights" in each.evidence for each, _ in rows):
        caption += (
            " Below it is the p-value from the weights, for an owner who gets hold of the thief's "
            "file. The last column goes by the answers alone."
        )
    if any(fate == "lost at a cost" for _, fate in rows):
        caption += " “At a cost” means that the thief lost over 5 points of accuracy."
    table = Table(
        f"{about}Each attack",
        caption,
        ("", "Attack", "Accuracy", "p-value" if proved else "Score", "The mark"),
        [
            (
                str(number),
                (each.name, "never marked" if fate == "innocent" else _meaning(each)),
                "" if each.accuracy is None else share_text(each.accuracy),
                _evidence(each),
                _result(each, fate),
            )
            for number, (each, fate) in enumerate(rows, 1)
        ],
        figures=range(2, 4),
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
        + " The dotted line is 5 points of accuracy below the marked model."
        * bool(result.accuracy)
    )
    draw = partial(draw_attacks, points=points, alpha=result.alpha, marked_accuracy=result.accuracy)
    return [chart(f"{about}Accuracy against evidence", caption, draw, 3.6), table]


def _meaning(outcome: Outcome) -> str:
    from certmark.attacks.table import ATTACKS  # it imports PyTorch

    row = ATTACKS.get(outcome.name)
    task = "the accuracy is on that task" if outcome.other_task else None
    return "; ".join(filter(None, (row.words if row else None, task, outcome.note)))


def _evidence(outcome: Outcome) -> str | tuple[str, str]:
    asked = "" if outcome.score is None else score_text(outcome.score)
    if outcome.log10_p is not None:
        asked = p_value_text(outcome.log10_p)
    weights = outcome.evidence.get("weights")
    return asked if weights is None else (asked, f"file: {p_value_text(weights)}")


def _result(outcome: Outcome, fate: str) -> str:
    if fate != "innocent" or outcome.log10_p is None:
        return _FATES.get(fate, _FATES["not judged"])
    return "FOUND" if outcome.match else "Not found"


def _outline(result: Attacks) -> str:
    names = shlex.quote(",".join(each.name for each in result.attacks))
    alpha = f" --alpha {result.alpha!r}" * (result.alpha is not None)
    scores = " --use-scores" * bool(result.used_scores)
    return f"certmark attack MODEL --key KEY --data DATA --attacks {names}{alpha}{scores} OPTIONS"


def _facts(result: Attacks) -> Facts:
    answers = {None: None, True: "labels and scores", False: "labels alone"}
    return {
        "Scheme": scheme_text(result.scheme),
        "Threshold, α": None if result.alpha is None else f"{result.alpha:g}",
        "Score": None
        if any(each.log10_p is not None for each in result.attacks)
        else result.score_name,
        "Answers used": answers[result.used_scores],
        "Marked model's accuracy": None if result.accuracy is None else share_text(result.accuracy),
        "Test images": None if result.images is None else f"{result.images:,}",
        "Time in attacks": f"{sum(each.seconds for each in result.attacks):,.0f} s",
    }
