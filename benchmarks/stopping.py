"""Stopping rules, replayed on the certification logs of Cohen, Rosenfeld and Kolter.

    python benchmarks/stopping.py LOG.tsv ...

Each log names its σ, as in `...sigma-0.25.tsv`. A logged radius gives back the image's top-class
probability, and votes are drawn from that. The radii asked for are σ, 2σ and 3σ.
"""

import argparse
import math
import re
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import numpy as np
from rich.console import Console
from rich.table import Table
from scipy.special import betaincinv, betaln, ndtr, rel_entr
from scipy.stats import binom

from certmark.stats import stopping
from certmark.stats.sequential import Band, Plan, look_schedule
from certmark.stats.stopping import CertifyRule, Sampling, Verdict, Votes, selection_draws

DRAWS, ALPHA = 100_000, 0.001
TARGETS = ndtr([1.0, 2.0, 3.0]).tolist()
TESTED = DRAWS - selection_draws(DRAWS)
ABSTAINED = 0.45  # the log says only that the top class had no clear majority


def read_log(path: Path) -> Iterator[tuple[list[float], int]]:
    """Each image's class probabilities, the top one first, and its label among them."""
    sigma = float(re.findall(r"sigma-([\d.]+\d)", path.name)[0])
    votes = np.arange(1, DRAWS + 1)
    bounds = betaincinv(votes, DRAWS - votes + 1, ALPHA)
    for label, prediction, radius in np.loadtxt(path, skiprows=1, usecols=(1, 2, 3)):
        top = (
            ABSTAINED if prediction < 0 else np.interp(ndtr(radius / sigma), bounds, votes) / DRAWS
        )
        yield [top, 0.7 * (1 - top), 0.3 * (1 - top)], int(prediction not in (label, -1))


def fixed_plan() -> Plan:
    return Plan((DRAWS,), tuple(Band(top, (ALPHA,)) for top in (0.5, *TARGETS, 1.0)))


def doubling_plan() -> Plan:
    looks = look_schedule(TESTED, growth=2)
    alphas = (ALPHA / len(looks),) * len(looks)
    return Plan(looks, tuple(Band(top, alphas) for top in (0.5, *TARGETS, 1.0)))


def mixture_plan() -> Plan:
    """A confidence sequence (Ville's inequality on Jeffreys' mixture), looked at every 5%.

    At a target, its boundary is that of a binomial test at some level, which stands in for it.
    """
    looks, bands = look_schedule(TESTED, growth=1.05), []
    for top in (0.5, *TARGETS):
        alphas = []
        for draws in looks:
            votes = np.arange(math.ceil(top * draws), draws + 1)
            mixture = betaln(votes + 0.5, draws - votes + 0.5) - betaln(0.5, 0.5)
            null = votes * math.log(top) + (draws - votes) * math.log1p(-top)
            enough = votes[mixture - null >= -math.log(ALPHA)]
            alphas.append(1.001 * binom.sf(enough[0] - 1, draws, top) if len(enough) else 0.0)
        bands.append(Band(top, tuple(alphas)))
    return Plan(looks, (*bands, Band(1.0, (0.0,) * len(looks))))


def early_plan() -> Plan:
    """Most of α goes to the first looks that can succeed, where unanimous votes end."""
    looks, bands = look_schedule(TESTED), []
    for top in (0.5, *TARGETS, 1.0):
        useful = min(top, TARGETS[-1]) ** np.array(looks[:-1]) < ALPHA / 5
        shares = useful / np.maximum(1, np.cumsum(useful))
        bands.append(Band(top, (*(0.7 * ALPHA * shares / shares.sum()).tolist(), 0.3 * ALPHA)))
    return Plan(looks, tuple(bands))


def least_draws(images: list[tuple[list[float], int]], copy_cost: float = math.inf) -> float:
    """Wald's lower bound, for a rule that knows each probability and spends nothing in vain.

    A perfect copy of the model, at `copy_cost` a draw, may serve as a control variate. It then
    shows more than the target, and the model's own draws show that the two differ by less.
    """

    def to_show(probability: float, target: float | np.ndarray, alpha: float) -> np.ndarray:
        divergence = rel_entr(probability, target) + rel_entr(1 - probability, 1 - target)
        return -math.log(alpha) / divergence

    total = 0.0
    for (top, *_), label in images:
        shown = [each for each in (0.5, *TARGETS) if top > each]
        shown = [each for each in shown if to_show(top, each, ALPHA) <= DRAWS]
        if shown and label == 0:
            gaps = np.linspace(0.01, 0.99) * (top - shown[-1])
            helped = copy_cost * to_show(top, shown[-1] + gaps, ALPHA / 2)
            helped += to_show(1.0, 1 - gaps, ALPHA / 2)
            total += min(to_show(top, shown[-1], ALPHA), helped.min())
    return total / len(images)


def play(sampling: Sampling[Verdict], chances: list[float], random: np.random.Generator) -> Verdict:
    try:
        wanted = next(sampling)
        while True:
            wanted = sampling.send(
                Votes(dict(enumerate(random.multinomial(wanted, chances).tolist())))
            )
    except StopIteration as done:
        return done.value


def replay(plan: Plan | None, images: list[tuple[list[float], int]]) -> tuple[float, np.ndarray]:
    """Mean draws, and the certified accuracy at each target."""
    rule, random = CertifyRule(DRAWS, ALPHA, 0.5, TARGETS, plan), np.random.default_rng(0)
    verdicts = [(play(rule.sample(label), chances, random), label) for chances, label in images]
    bounds = np.array([each.probability * (each.prediction == label) for each, label in verdicts])
    return np.mean([each.draws for each, _ in verdicts]), (bounds[:, None] >= TARGETS).mean(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="+", type=Path)
    parser.add_argument("--repeats", type=int, default=40, help="times each image is replayed")
    arguments = parser.parse_args()
    usual = stopping._HOPELESS
    rules = {
        "doubling looks": (doubling_plan(), usual),
        "confidence sequence": (mixture_plan(), usual),
        "α spent early": (early_plan(), usual),
        "giving up at a chance of 20%": (None, 0.2),
        "certmark": (None, usual),
    }
    for path in arguments.logs:
        once = list(read_log(path))
        images = once * arguments.repeats
        _, fixed = replay(fixed_plan(), images)
        table = Table("rule", "draws", "times fewer", "points lost at σ, 2σ, 3σ", title=path.name)
        for name, (plan, hopeless) in rules.items():
            with patch.object(stopping, "_HOPELESS", hopeless):
                draws, certified = replay(plan, images)
            lost = ", ".join(f"{points:.2f}" for points in 100 * (fixed - certified))
            table.add_row(name, f"{draws:,.0f}", f"{DRAWS / draws:.1f}", lost)
        for name, cost in ("knowing each probability", math.inf), ("and a copy at ¼ cost", 0.25):
            draws = least_draws(once, cost)
            table.add_row(name, f"{draws:,.0f}", f"{DRAWS / draws:.1f}", "")
        Console().print(table)


if __name__ == "__main__":
    main()
