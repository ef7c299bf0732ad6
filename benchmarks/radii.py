"""How much each proof gives away, and how long its table takes.

python benchmarks/radii.py [--dim 3072]      the least of certified / searched
python benchmarks/radii.py --times           seconds for a table, and microseconds for a radius
python benchmarks/radii.py --tuning FILE     tune-noise's L2 scores if no proof gave anything away
"""

import argparse
import json
import math
import subprocess
import sys
import time
import timeit
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy.special import ndtr, ndtri

from certmark.noise import parse_noise
from certmark.smoothing.noise_search import robust_score
from certmark.stats.radii import Radius
from certmark.stats.radii.search import search

NOISES = [
    *("gaussian:1", "uniform:1", "laplace:1"),
    *(f"gennorm:1,beta={beta}" for beta in (0.75, 1.5, 2.25, 3, 4)),
    *("pareto:1,beta=4", "cauchy:1"),
]
NORMS = 1, 1.5, 2, 3, math.inf
PROBABILITIES = 0.6, 0.9, 0.99, 0.999


def tightness(dim):
    for noise in NOISES:
        density, cells = parse_noise(noise).density, []
        for norm in NORMS:
            bound = Radius(density, 1, norm, dim)
            shares = [bound.at(p) / search(density, norm, dim, p, 0).radius for p in PROBABILITIES]
            cells.append(f"{100 * min(shares):.1f}")
        print(f"| `{noise}` |", " | ".join(cells), "|", flush=True)


def one_time(noise, norm, dim):
    bound, start = Radius(parse_noise(noise).density, 1, float(norm), dim), time.perf_counter()
    bound.at(0.9)
    table = time.perf_counter() - start
    print(
        noise,
        f"L{norm}",
        f"{table:.1f} s",
        f"{timeit.timeit(lambda: bound.at(0.95), number=1000) * 1000:.0f} µs",
    )


def times(dim):
    """A process for each, since tables share their work."""
    slowest = [("gennorm:1,beta=4", norm) for norm in (1.5, 20, math.inf)]
    for noise, norm in [*slowest, ("gennorm:1,beta=0.75", 2), ("cauchy:1", 2), ("uniform:1", 1.5)]:
        command = [sys.executable, __file__, "--dim", str(dim), "--one", noise, str(norm)]
        subprocess.run(command, check=True)


def best_case_scores(path):
    trials, by_shape = json.loads(path.read_text()), defaultdict(list)
    for name, probabilities in trials["probabilities"].items():
        noise = parse_noise(name)
        by_shape[noise.density].append((noise.sigma, ndtri(np.maximum(probabilities, 0.5))))
    scores = np.array([0, 0.25, 0.75, 1.25, 1.75, 2.25, 2.75])
    for density, runs in by_shape.items():
        found = [search(density, 2, trials["dimension"], ndtr(z), 0).radius for z in scores[1:]]
        radii = [sigma * np.interp(each, scores, [0, *found]) for sigma, each in runs]
        print(density, f"{robust_score(radii):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dim", type=int, default=3072)
    parser.add_argument("--times", action="store_true")
    parser.add_argument("--tuning", type=Path)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.one:
        one_time(*given.one, given.dim)
    elif given.tuning:
        best_case_scores(given.tuning)
    else:
        (times if given.times else tightness)(given.dim)
