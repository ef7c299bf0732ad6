"""What Ren et al. claim, and the rule that judges each claim."""

from functools import partial
from statistics import mean

from scipy.stats import t as student

from certmark.recipes.recipe import Claim, Judgement, Table, Unmeasured, every, exceeds, span
from certmark.recipes.scales import BASELINES as RIVALS
from certmark.recipes.watermark_jobs import DEFAULT
from certmark.rendering.numbers import p_value_text

ABLATED, UNTOUCHED = "ablated", "none"

_ACCUSES = 3.747  # the paper's threshold: the 0.01 level, at four degrees of freedom
_LEAST_REPORTED = 2.132  # the 0.05 level
_CLEAR_GAP = 0.05
_CLEAR_LOSS = 0.01
_DETECTED = "t is over 3.75"


def _as_accurate(table: Table) -> Judgement:
    rows = table.where()
    shortfalls = [float(row.paper["accuracy"][:-1]) / 100 - row.ours["accuracy"] for row in rows]
    return span(table.column("accuracy"), ".1%"), max(shortfalls) <= 0.03


ACCURACIES = (
    Claim(
        "The nine unmarked models reach its accuracies",
        "44.60% to 91.20%",
        "none is over 3 points lower",
        _as_accurate,
        needs_paper_scale=True,
    ),
)


def _rises(name: str, low: float, high: float, margin: float, table: Table) -> Judgement:
    first, second = (table.one(name, value=each) for each in (low, high))
    return f"{name} {first:.1%} at {low:g}, {second:.1%} at {high:g}", exceeds(
        second, first, margin
    )


def _detected(table: Table, threshold: float = _ACCUSES, **labels: object) -> Judgement:
    ts = table.column("t", **labels)
    return f"t = {span(ts, '.3g')}", min(ts) > threshold


RATIO = (
    Claim(
        "Leaving out twice as many images as are forgotten makes the mark stronger",
        "effectiveness 0.80 at 0, 1.0 at 2",
        "the gap grows by over 5 points; a smaller change is not decided",
        partial(_rises, "gap", 0, 2, _CLEAR_GAP),
    ),
)


def _wider_costs_more(table: Table) -> Judgement:
    taus = [row.labels["value"] for row in table.where(scheme="published")]
    if len(taus) < 2:
        raise Unmeasured
    return _rises("loss", min(taus), max(taus), _CLEAR_LOSS, table)


def _takes_a_tenth(table: Table) -> Judgement:
    share = table.one("forgotten", value=0.4)
    return f"{share:.1%}", 0.05 <= share <= 0.2


TAU = (
    Claim(
        "A larger τ costs more accuracy",
        "loss 0.015 at 0.30, 0.090 at 0.55",
        "the loss grows by over 1 point; a smaller change is not decided",
        _wider_costs_more,
    ),
    Claim(
        "τ = 0.4 forgets about a tenth of a class",
        "10.82%",
        "from 5% to 20%",
        _takes_a_tenth,
        needs_paper_scale=True,
    ),
)


def _steady(table: Table) -> Judgement:
    ts, accuracies = (
        [table.one(name, setting="ring", value=each) for each in (2, 3, 4)]
        for name in ("t", "accuracy")
    )
    steady = min(ts) > _ACCUSES and max(accuracies) - min(accuracies) <= _CLEAR_LOSS
    return f"t = {span(ts, '.3g')}; accuracy {span(accuracies, '.1%')}", steady


TREND = (
    Claim(
        "From a ratio of 2 on, the mark and the accuracy are steady",
        "effectiveness 1.0; accuracy 0.820 to 0.826",
        f"{_DETECTED} at 2, 3 and 4, and the accuracies are within 1 point",
        _steady,
    ),
)


def _costs_little(table: Table) -> Judgement:
    losses = table.column("loss", scheme="published")
    return f"{span(losses, '.1%')}; mean {mean(losses):.2%}", mean(losses) <= 0.0111 + 0.005


def _spares_the_unmarked(table: Table) -> Judgement:
    ts = table.column("t unmarked", scheme="published")
    accused = sum(each > _ACCUSES for each in ts)
    return f"t = {span(ts, '.3g')}; {accused} of {len(ts)} accused", not accused


EVERY_MODEL = (
    Claim(
        "Its test does not accuse an unmarked model",
        "effectiveness 0 before marking",
        "t is at most 3.75 for each",
        _spares_the_unmarked,
    ),
    Claim(
        "The mark is detected on CIFAR-10",
        "t = 7.14 to 18.10",
        f"{_DETECTED} for every network",
        partial(_detected, data="CIFAR-10"),
    ),
    Claim(
        "The mark is detected for all three data sets and networks",
        "t = 2.56 to 18.10",
        "t is over 2.13 for each: 95%, the least effectiveness that it reports",
        partial(_detected, threshold=_LEAST_REPORTED, scheme="published"),
        needs_paper_scale=True,
    ),
    Claim(
        "Marking costs about one point of accuracy",
        "mean under 1.11%",
        "the mean is at most half a point more",
        _costs_little,
        needs_paper_scale=True,
    ),
)


def _ahead_of_baselines(table: Table) -> Judgement:
    ts, scores = table.column("t"), table.column("score")
    ours = f"t = {span(ts, '.3g')}; baselines' scores {span(scores, '.0%')}"
    return ours, bool(student.cdf(ts, 4).mean() >= mean(scores))


BASELINES = (
    Claim(
        "It is slightly more effective than the baselines",
        "95.00% to 99.90%; baselines 26% to 100%",
        "the mean confidence level of t is at least the baselines' mean score. That is the "
        "paper's comparison, though a confidence level is not an accuracy",
        _ahead_of_baselines,
        needs_paper_scale=True,
    ),
)


def _enough_weight(table: Table) -> Judgement:
    ts = [table.one("t", value=each) for each in (1, 1.5, 2)]
    return f"t = {span(ts, '.3g')}", min(ts) > _ACCUSES


BETA = (
    Claim("From β = 1 on, the mark is detected", "effectiveness 1.0", _DETECTED, _enough_weight),
    Claim(
        "A larger β costs more accuracy",
        "accuracy 0.836 at 0.5, 0.826 at 2.0",
        "the loss grows by over 1 point; a smaller change is not decided",
        partial(_rises, "loss", 0.5, 2, _CLEAR_LOSS),
    ),
)


def step_is_needed(text: str, effectiveness: str) -> Claim:
    def judge(table: Table) -> Judgement:
        gaps, whole = table.column("gap", scheme=ABLATED), table.one("gap", scheme="published")
        ours = f"gap {span(gaps, '.1%')}, against {whole:.1%}"
        return ours, max(gaps) < whole / 2 if _detected(table, scheme="published")[1] else None

    rule = "the gap stays under half the whole scheme's; judged only if that is detected"
    return Claim(text, f"effectiveness {effectiveness}", rule, judge)


def _collapses(table: Table) -> Judgement:
    before, after = (table.one("accuracy", scheme=ABLATED, epochs=each) for each in (0, 4))
    return f"{before:.1%} to {after:.1%}", before - after > 0.1


RECOVERY = (
    Claim(
        "Forgetting alone ruins the accuracy",
        "0.8146 to 0.3381",
        "it falls by over 10 points",
        _collapses,
    ),
)


def _survives(attack: str, what: str, paper: str) -> Claim:
    def judge(table: Table) -> Judgement:
        ours, outcomes = _detected(table, attack=attack)[0], []
        for row in table.where(scheme="published", attack=UNTOUCHED):
            telling = row.ours["t"] > _ACCUSES >= row.ours["t unmarked"]
            survived = _detected(table, attack=attack, model=row.labels["model"])[1]
            outcomes.append(survived if telling else None)
        ours += f", gap {span(table.column('gap', attack=attack), '.0%')}"
        if evidence := table.column("log10_p", scheme=DEFAULT, attack=attack):
            ours += f"; certmark's default p ≤ {p_value_text(max(evidence))}"
        return ours, every(outcomes)

    rule = f"{_DETECTED} each time; judged only if it was before, and not for the unmarked model"
    return Claim(f"The mark survives {what}", paper, rule, judge)


def _baselines_fade(attack: str, what: str, paper: str, most: float) -> Claim:
    def judge(table: Table) -> Judgement:
        rivals = (each for each in RIVALS if each != "uchida")
        scores = {each: table.column("score", scheme=each, attack=attack) for each in rivals}
        means = {name: mean(each) for name, each in scores.items() if each}
        if not means:
            raise Unmeasured
        best = max(means, key=means.__getitem__)
        return f"{means[best]:.0%} ({best}, the best of {len(means)})", means[best] <= most

    rule = f"none keeps a mean trigger accuracy over {most:.0%}"
    return Claim(f"The baselines' triggers fade under {what}", paper, rule, judge, True)


JPEG = (
    _survives("jpeg", "JPEG compression", "mean effectiveness 99.9%"),
    _baselines_fade("jpeg", "JPEG compression", "about 75.6% at best", 0.9),
)
BLUR = (_survives("blur", "Gaussian blur", "effectiveness falls by under 0.1%"),)
FINE_TUNING = tuple(
    _survives(attack, f"fine-tuning at {rate}", "effectiveness falls by under 1.87%")
    for attack, rate in (("fine-tune", 0.001), ("fine-tune-10x", 0.01))
)
FINE_PRUNING = (_survives("fine-prune", "fine-pruning", "effectiveness falls by under 0.1%"),)
EXTRACTION = (
    _survives("extract-soft-across", "retraining in another architecture", "effectiveness 99.75%"),
    _baselines_fade("extract-soft-across", "such retraining", "under 7% at best", 0.2),
)
TRANSFER = (
    _survives("transfer", "transfer learning, in a black-box test", "mean effectiveness 91.6%"),
    _baselines_fade("transfer", "transfer learning", "47.33% at best", 0.6),
)
