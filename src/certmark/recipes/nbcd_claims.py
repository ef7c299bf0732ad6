"""What Li et al. claim, and the rule that judges each claim."""

from functools import partial

from certmark.recipes.nbcd_jobs import NORMS
from certmark.recipes.recipe import Claim, Judgement, Table, Unmeasured, every, exceeds, span

GAUSSIAN, CAUCHY = "gaussian:1", "cauchy:1"

_RATIO_SLACK = 0.02
_SEARCH_ERROR = 0.03


def _keeps_accuracy(least: float, table: Table) -> Judgement:
    ratios, own = (table.column("ratio", method=each) for each in ("published", "default"))
    ours = f"{span(ratios, '.1%')}; certmark's method {span(own, '.1%')}"
    return ours, min(ratios) >= least - _RATIO_SLACK


def close_substitute(data: str, paper: str, least: float) -> Claim:
    return Claim(
        f"A data-free substitute keeps nearly all of the accuracy on {data}",
        paper,
        "every ratio is at most 2 points under the paper's least",
        partial(_keeps_accuracy, least),
        needs_paper_scale=True,
    )


def _on_any_digits(table: Table) -> Judgement:
    ours, holds = _keeps_accuracy(0.9903, table)
    in_full = all(row.labels["queries"] >= 2_000_000 for row in table.where(method="published"))
    return ours, holds if in_full else None


ON_ANY_DIGITS = Claim(
    "With 2M queries, it does so on this scale's digits and networks",
    "99.03% to 100.40% on SVHN",
    "every ratio is at most 2 points under the paper's least; judged only at 2M queries",
    _on_any_digits,
)


def _enough_queries(table: Table) -> Judgement:
    texts, outcomes = [], []
    for data, usual in ("CIFAR-10", 20_000_000), ("SVHN", 2_000_000):
        rows = table.where(data=data, method="published")
        ratios = {row.labels["queries"]: row.ours["ratio"] for row in rows}
        if not ratios:
            raise Unmeasured
        most = max(ratios)
        texts.append(f"{data}: {ratios[most]:.1%} at {most:,}")
        outcomes.append(ratios[most] - ratios[usual] <= 0.03 if usual in ratios else None)
    return "; ".join(texts), every(outcomes)


BUDGETS = (
    Claim(
        "More than 20M queries on CIFAR-10, or 2M on SVHN, add little to the ratio",
        "0.94 to 0.95 at 25M; 0.98 to 1 at 10M",
        "the largest budget adds at most 3 points",
        _enough_queries,
        needs_paper_scale=True,
    ),
)


def _against(rival: str, norms: tuple[str, ...], least: float, table: Table) -> Judgement:
    scores = {
        norm: [table.one("robust score", norm=norm, method=each) for each in ("NBCD", rival)]
        for norm in norms
    }
    ours = "; ".join(f"{norm}: {a:.2g} against {b:.2g}" for norm, (a, b) in scores.items())
    return ours, all(a >= least * b for a, b in scores.values())


def _far_in_every_pixel(table: Table) -> Judgement:
    share = table.one("accuracy at 0.5", norm="L∞", method="NBCD")
    return f"{share:.1%}", share > 0.5


DEFENCES = (
    Claim(
        "NBCD's robust score is about that of Cohen's white-box training",
        "L1: 1.0300 against 0.9967; L2: 1.0324 against 0.9974; L∞: 1.0269 against 1.0088",
        "at least 95% of it in every norm",
        partial(_against, "Cohen", tuple(NORMS), 0.95),
        needs_paper_scale=True,
    ),
    Claim(
        "The substitute costs little against the same training of the original (Base)",
        "L1: 1.0300 against 1.2122; L2: 1.0324 against 1.0345; L∞: 1.0269 against 1.0285",
        "at least 80% of Base's robust score in every norm",
        partial(_against, "Base", tuple(NORMS), 0.8),
        needs_paper_scale=True,
    ),
    Claim(
        "NBCD is far ahead of the zeroth-order denoiser at an equal budget",
        "L2: 1.0324 against 0.2535",
        "at least twice its robust score",
        partial(_against, "zeroth order", ("L2",), 2),
        needs_paper_scale=True,
    ),
    Claim(
        "Most images are certified at L∞ radius 0.5",
        "64.64%",
        "over half are. Every image is within 0.5 of the grey one, so on pixels from 0 to 1 "
        "only one class can be, at any scale",
        _far_in_every_pixel,
    ),
)


def _leaks_less(model: str, rival: str, table: Table) -> Judgement:
    success, low, high, accuracy = (
        {each: table.one(name, model=each) for each in (model, rival)}
        for name in ("success", "low", "high", "accuracy")
    )
    ours = (
        f"{success[model]:.1%} against {success[rival]:.1%}, "
        f"at accuracies of {accuracy[model]:.1%} and {accuracy[rival]:.1%}"
    )
    if low[rival] <= 0.5 or accuracy[model] < 0.9 * accuracy[rival]:
        return ours, None
    return ours, exceeds(success[rival], success[model], (high[model] - low[model]) / 2**0.5)


_LEAK_RULE = (
    "lower beyond chance, at 95%; judged only if the other model leaks, and this one has "
    "nine tenths of its accuracy"
)
PRIVACY = (
    Claim(
        "Membership inference succeeds less on the substitute than on the original",
        "53.98% against 56.94%",
        _LEAK_RULE,
        partial(_leaks_less, "substitute", "original"),
    ),
    Claim(
        "Membership inference succeeds less on NBCD than on Base",
        "51.48% against 54.45%",
        _LEAK_RULE,
        partial(_leaks_less, "NBCD", "Base"),
    ),
    Claim(
        "Membership inference succeeds less on certmark's substitute than on the original",
        "53.98% against 56.94%, for its own substitute",
        _LEAK_RULE,
        partial(_leaks_less, "default substitute", "original"),
    ),
)


def _better_shape(norm: str, best: float, usual: float, table: Table) -> Judgement:
    new, old = (table.one("robust score", norm=norm, beta=each) for each in (best, usual))
    return f"{new:.3g} against {old:.3g}", exceeds(new, old, 0.02 * old)


SHAPES = tuple(
    Claim(
        f"In {norm}, β = {best} scores above {name} noise",
        f"best at β = {best}; no score is available",
        "by over 2%; closer than that, it is not decided",
        partial(_better_shape, norm, best, usual),
        needs_paper_scale=True,
    )
    for norm, best, usual, name in (
        ("L1", 0.75, 1, "Laplace"),
        ("L2", 2.25, 2, "Gaussian"),
        ("L∞", 2.25, 2, "Gaussian"),
    )
)


def _shares_of_gaussian(table: Table, norm: str) -> list[list[float]]:
    """At each probability, the searched radii of the other noises that have a variance."""
    if not table.where(norm=norm):
        raise Unmeasured
    return [
        [
            other.ours["searched"] / row.ours["certified"]
            for other in table.where(norm=norm, p=row.labels["p"])
            if other.labels["noise"] not in (GAUSSIAN, CAUCHY)
        ]
        for row in table.where(norm=norm, noise=GAUSSIAN)
    ]


def _gaussian_beaten(table: Table) -> tuple[str, list[bool]]:
    """For each norm, whether it is at most of the probabilities."""
    beaten = {
        norm: [max(each) > 1 + _SEARCH_ERROR for each in _shares_of_gaussian(table, norm)]
        for norm in NORMS
    }
    counts = "; ".join(f"{norm}: {sum(each)} of {len(each)}" for norm, each in beaten.items())
    mostly = [2 * sum(each) > len(each) for each in beaten.values()]
    return f"probabilities at which another noise beats Gaussian: {counts}", mostly


def _gaussian_is_best(table: Table) -> Judgement:
    ours, beaten = _gaussian_beaten(table)
    return ours, not any(beaten)


def _beats_cohen(table: Table) -> Judgement:
    ours, beaten = _gaussian_beaten(table)
    return ours, all(beaten)


def _curves_are_close(table: Table) -> Judgement:
    shares = [
        share for norm in NORMS for each in _shares_of_gaussian(table, norm) for share in each
    ]
    return f"{span(shares, '.0%')} of Gaussian's", all(0.8 <= each <= 1.25 for each in shares)


CURVES = (
    Claim(
        "Gaussian noise gives the largest radius at most probabilities, in every norm",
        "no figure is available",
        "no noise of equal variance has a searched radius over 3% larger, at most probabilities",
        _gaussian_is_best,
    ),
    Claim(
        "But for Cauchy's, the curves are very close",
        "no figure is available",
        "every searched radius is from 80% to 125% of Gaussian's",
        _curves_are_close,
    ),
)

AGAINST_COHEN = (
    Claim(
        "NBCD's radius is larger than Cohen's in every norm",
        "no figure is available",
        "in every norm, a searched radius is over 3% larger at most probabilities",
        _beats_cohen,
    ),
)
