"""Marks against attacks, and against innocent models.

python benchmarks/watermark.py DATA FOLDER [--schemes S...] [--keys N...] [--attacks A...]
python benchmarks/watermark.py DATA FOLDER --innocents

The owner trains on the first images of the train split, and the thief has the rest, unlabelled.
Everything is kept in FOLDER, and a second run goes on from there.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import certmark
from certmark.randomness import digest
from certmark.rendering.numbers import p_value_text, score_text
from certmark.rendering.plots import save_figure
from certmark.watermark.evidence import log10_p
from certmark.watermark.key import toss
from certmark.watermark.key_file import open_key
from certmark.watermark.schemes.unlearning import Unlearning
from certmark.watermark.suspect import Suspect

INNOCENTS = ("mlp", 101), ("mlp", 102), ("small-cnn", 103), ("lenet", 104)
SECRETS = 250


def trained(folder, data, arch, seed, **options):
    path = folder / f"{arch}-{seed}.safetensors"
    return path if path.exists() else certmark.train(arch, data, out=path, seed=seed, **options).out


def shown(row):
    evidence = score_text(row.score) if row.log10_p is None else p_value_text(row.log10_p)
    share = 100 * (row.accuracy or 0)
    return f"{row.name:<22}{share:<7.1f}{evidence:<11}{row.seconds:<7.0f}{row.note or ''}"


def against_attacks(given, owner, data, thief, innocents):
    for scheme, seed in itertools.product(given.schemes, given.keys):
        key, marked = (given.folder / f"{scheme}-{seed}.{end}" for end in ("key", "safetensors"))
        # PTYNet's file is a graph, with no weights to attack.
        if scheme == "ptynet" or not marked.exists():
            options = {"scheme": scheme, "seed": seed, "overwrite": True}
            marked = certmark.mark(owner, data, key=key, out=marked, **options).model
        result = certmark.attack(
            marked,
            key,
            data,
            attacks=given.attacks,
            images=thief,
            innocent=innocents,
            out=given.folder / f"{scheme}-{seed}.json",
            seed=seed,
        )
        print(
            f"\n{scheme}, key {seed}",
            *map(shown, result.attacks + result.innocent),
            sep="\n",
            flush=True,
        )


def against_innocents(folder, innocents):
    """New coins need no embedding: a secret is all that changes."""
    key, figure = (
        open_key(folder / "unlearning-0.key"),
        Figure(figsize=(4.5, 4), layout="constrained"),
    )
    axes, p_values = figure.add_subplot(), []
    for number, path in enumerate(innocents):
        suspect = Suspect(certmark.load_model(path), labels_only=True)
        statistics = Unlearning().examine(key.arrays, suspect).statistics
        for secret in range(SECRETS):
            heads = toss(digest(number, secret), key.commitment, len(statistics[0]))
            p_values.append(10 ** log10_p(statistics, heads))
    p_values = np.sort(p_values)
    print(len(p_values), "pairs; least p", p_values[0], "; under 0.05:", np.mean(p_values <= 0.05))
    axes.loglog(
        p_values, np.arange(1, len(p_values) + 1) / len(p_values), ".", label="innocent pairs"
    )
    axes.plot([3e-4, 1], [3e-4, 1], color="gray", label="uniform: the most allowed")
    axes.set(xlabel="p-value", ylabel="share of pairs at or below it")
    axes.legend()
    save_figure(folder / "innocents.png", figure)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--owner-images", type=int, default=40_000)
    parser.add_argument("--arch", default="lenet")
    parser.add_argument("--mirror", action="store_true")
    parser.add_argument("--schemes", nargs="+", default=["unlearning"])
    parser.add_argument("--keys", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--attacks", nargs="+")
    parser.add_argument("--innocents", action="store_true")
    given = parser.parse_args()
    train, test = (certmark.load_data(given.data, split) for split in ("train", "test"))
    data = {"train": train.subset(slice(given.owner_images)), "test": test}
    owner = trained(given.folder, data, given.arch, 100, mirror=given.mirror)
    print("owner", certmark.inspect(owner, test).accuracy)
    wanted = INNOCENTS if given.innocents or given.schemes != ["unlearning"] else ()
    innocents = [trained(given.folder, data, arch, seed, epochs=3) for arch, seed in wanted]
    if given.innocents:
        against_innocents(given.folder, innocents)
    else:
        thief = train.subset(slice(given.owner_images, None))
        against_attacks(given, owner, data, thief, [owner, *innocents])


if __name__ == "__main__":
    main()
