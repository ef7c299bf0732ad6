"""A default mark on a model for photos: its cost, and what it shows after each theft.

python benchmarks/photos.py MODEL FOLDER --weights FILE --data DATA --test DATA
    [--attacks A...] [--with-scores A...] [--images DATA] [--outside DATA]
    [--pretrained MODEL] [--fresh DATA] [--queries N] [--rates R...] [--repeats N] [--innocents]

DATA is the owner's, with a train and a val split. The cost is measured on --test, which `mark`
never sees. Everything is kept in FOLDER, and a second run goes on from there.
"""

import argparse
import time
from functools import cache
from pathlib import Path

import numpy as np
import torch

import certmark
from certmark.attacks.thief import Thief
from certmark.attacks.tuned import trained, with_new_head
from certmark.data.sampling import limited
from certmark.randomness import digest
from certmark.watermark.evidence import log10_p
from certmark.watermark.in_weights import examine_weights
from certmark.watermark.key import toss
from certmark.watermark.key_file import open_key
from certmark.watermark.scheme import Plan
from certmark.watermark.schemes.unlearning import Unlearning
from certmark.watermark.suspect import Suspect

PATTERN_QUERIES = 912  # enough for the patterns, and for no fresh image
ATTACK_IMAGES, SECRETS = 300, 2000


def opened(given, weights):
    return certmark.load_model(given.model, weights=weights, input_shape=given.shape)


def mark(given, seed, before):
    key, out = (given.folder / f"{seed}.{end}" for end in ("key", "safetensors"))
    if not out.exists():
        start = time.perf_counter()
        result = certmark.mark(
            opened(given, given.weights), given.data, key=key, out=out, seed=seed
        )
        seconds, after = time.perf_counter() - start, certmark.inspect(result.model, given.test)
        shown = {each.kind: round(each.log10_p) for each in result.evidence}
        print(f"key {seed}: {seconds:.0f} s, {before():.2%} to {after.accuracy:.2%}, {shown}")
        print(*(note for note in result.notes if "--seed" not in note and "honesty" not in note))
    return opened(given, out), key


def against_attacks(given, model, key):
    data = {"train": certmark.load_data(given.data, "train")}
    data["test"] = limited(certmark.load_data(given.test), ATTACK_IMAGES)[0]
    for names, scores in (given.attacks, False), (given.with_scores, True):
        if not names:
            continue
        copies = any(each.startswith("extract") for each in names)
        result = certmark.attack(
            model,
            key,
            data,
            attacks=names,
            use_scores=scores,
            queries=None if copies else given.queries,
            out=given.folder / "attacks.json",
            seed=0,
            **{name: getattr(given, name) for name in ("images", "outside", "pretrained")},
            probes=given.fresh,
        )
        print(f"from {'scores' if scores else 'labels'}; the marked model: {result.accuracy:.1%}")
        for row in result.attacks:
            shown = {kind: round(p, 1) for kind, p in row.evidence.items()}
            print(f"{row.name:<25}{row.accuracy or 0:<8.1%}{row.seconds:<6.0f}", row.note or shown)


def plain_thief(given, model, images, seed):
    return Thief(model, images, images, None, images, "", 1, seed, "cpu", given.folder, images)


def against_rates(given, model, key):
    """`fine-tune-tuned` at fixed rates, to show where the patterns give way."""
    images, test = certmark.load_data(given.data, "train"), certmark.load_data(given.test)
    images, test = limited(images, len(images) // 3)[0], limited(test, ATTACK_IMAGES)[0]
    for rate in given.rates:
        stolen = trained(plain_thief(given, model, images, 0), model, images, rate)
        how = {"queries_only": True, "queries": given.queries}
        found = [certmark.verify(stolen, key, labels_only=e, **how).log10_p for e in (True, False)]
        accuracy = certmark.inspect(stolen, test).accuracy
        print(f"AdamW at {rate:g}: {accuracy:.1%}; labels {found[0]:.1f}, scores {found[1]:.1f}")


def against_innocents(given, key):
    """The unmarked model and four siblings that are tuned on the same photos. New coins need no
    embedding: a secret is all that changes."""
    original, arrays = opened(given, given.weights), open_key(key).arrays
    images = certmark.load_data(given.data, "train")
    labels, innocents = torch.from_numpy(images.labels), [original]
    for seed, rate in enumerate((1e-5, 3e-5, 1e-4, 3e-4)):
        thief = plain_thief(given, original, images, seed)
        sibling = with_new_head(original, images, labels, int(labels.max()) + 1)
        innocents.append(trained(thief, sibling, images, rate, steps=30))
    scheme = Unlearning()
    for kind in "weights", "memorised", "learnt":
        p_values = []
        for number, model in enumerate(innocents):
            if kind == "weights":
                found = examine_weights(arrays, model)
            else:
                (found,) = scheme.looks(arrays, Suspect(model, labels_only=False), Plan(kind=kind))
            coins = len(found.statistics[0])
            heads = np.stack([toss(digest(number, each), b"", coins) for each in range(SECRETS)])
            p_values += [*10 ** log10_p(found.statistics, heads)]
        shares = {level: np.mean(np.array(p_values) <= level) for level in (0.05, 0.01, 0.001)}
        print(
            kind, len(p_values), f"pairs; least p {min(p_values):.1e}; shares at or under", shares
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    for name in "weights", "data", "test":
        parser.add_argument(f"--{name}", required=True)
    for name in "images", "outside", "pretrained", "fresh":
        parser.add_argument(f"--{name}")
    parser.add_argument("--attacks", nargs="+")
    parser.add_argument("--with-scores", nargs="+")
    parser.add_argument("--queries", type=int, default=PATTERN_QUERIES)
    parser.add_argument("--rates", nargs="+", type=float, default=[])
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--innocents", action="store_true")
    given = parser.parse_args()
    given.folder.mkdir(exist_ok=True)
    given.shape = certmark.load_data(given.test).shape
    before = cache(lambda: certmark.inspect(opened(given, given.weights), given.test).accuracy)
    (model, key), *_ = (mark(given, seed, before) for seed in range(given.repeats))
    against_attacks(given, model, key)
    against_rates(given, model, key)
    if given.innocents:
        against_innocents(given, key)


if __name__ == "__main__":
    main()
