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

import numpy as np
from rich.console import Console
from rich.table import Table
from scipy.special import betaincinv, betaln, ndtr
from scipy.stats import binom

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
    rules = {
        "doubling looks": doubling_plan(),
        "confidence sequence": mixture_plan(),
        "certmark": None,
    }
    for path in arguments.logs:
        images = list(read_log(path)) * arguments.repeats
        _, fixed = replay(fixed_plan(), images)
        table = Table("rule", "draws", "times fewer", "points lost at σ, 2σ, 3σ", title=path.name)
        for name, plan in rules.items():
            draws, certified = replay(plan, images)
            lost = ", ".join(f"{points:.2f}" for points in 100 * (fixed - certified))
            table.add_row(name, f"{draws:,.0f}", f"{DRAWS / draws:.1f}", lost)
        Console().print(table)


if __name__ == "__main__":
    main()
