"""Accuracy against queries without any real image: certmark's method and the published one.

python benchmarks/queries.py BLACK_BOX DATA FOLDER [--answers scores labels]

Models, ledgers and results are kept in FOLDER, and a second run goes on from them.
"""

import argparse
import itertools
import json
import time
from pathlib import Path

from matplotlib.figure import Figure

import certmark
from certmark.rendering.plots import save_figure

NOISE, RADIUS, IMAGES = "gaussian:0.5", 0.5, 500


def labels_only(model):
    names = [str(number) for number in range(certmark.inspect(model).classes)]
    return certmark.load_model(
        lambda images: model.query(images.numpy()).labels,
        input_shape=model.spec.input_shape,
        classes=names,
        name=f"labels of {model.runtime.sha256}",
    )


def measure(box, data, method, queries, stem):
    # The published schedule depends on the budget, so each is played from the start.
    shared = stem.name.rpartition("-")[0] if method == "default" else stem.name
    ledger = stem.with_name(shared + ".ledger")
    run = {"queries": queries, "method": method, "ledger": ledger, "seed": 0, "overwrite": True}
    start = time.perf_counter()
    clean = certmark.distil(box, out=f"{stem}.safetensors", **run)
    hardened = certmark.harden(box, NOISE, out=f"{stem}-noise.safetensors", **run)
    certified = certmark.certify(hardened.model, data, radii=[RADIUS], limit=IMAGES, seed=0)
    return {
        "accuracy": certmark.inspect(clean.model, data).accuracy,
        "certified": certified.certified_accuracy[0].accuracy,
        "sent": [clean.queries, hardened.queries],
        "seconds": round(time.perf_counter() - start),
    }


def plot(folder, black_box):
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = {"accuracy": "Substitute", "certified": f"Certified at L2 radius {RADIUS}, {NOISE}"}
    for number, (measured, title) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, 2, number)
        for method, colour in ("default", "tab:blue"), ("published", "tab:orange"):
            for answers, style in ("scores", "o-"), ("labels", "s--"):
                points = sorted(
                    (int(path.stem.rpartition("-")[2]), json.loads(path.read_text())[measured])
                    for path in folder.glob(f"{method}-{answers}-*.json")
                )
                label = f"{'certmark' if method == 'default' else method}, {answers}"
                if points:
                    axes.plot(*zip(*points, strict=True), style, color=colour, label=label)
        axes.set(title=title, xlabel="queries", xscale="log", ylim=(0, 1))
    figure.axes[0].axhline(black_box, color="gray", linewidth=1)
    figure.axes[0].set_ylabel("accuracy on real test images")
    figure.axes[1].legend(loc="upper left", ncols=2, fontsize="small")
    save_figure(folder / "queries.png", figure)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--answers", nargs="+", default=["scores", "labels"])
    parser.add_argument("--methods", nargs="+", default=["default", "published"])
    parser.add_argument("--queries", nargs="+", type=int, default=[5000, 30_000, 200_000])
    given = parser.parse_args()
    model = certmark.load_model(given.model)
    for method, answers, queries in itertools.product(given.methods, given.answers, given.queries):
        stem = given.folder / f"{method}-{answers}-{queries}"
        result = stem.with_suffix(".json")
        if not result.exists():
            box = model if answers == "scores" else labels_only(model)
            result.write_text(json.dumps(measure(box, given.data, method, queries, stem)))
        print(stem.name, result.read_text(), flush=True)
    plot(given.folder, certmark.inspect(model, given.data).accuracy)


if __name__ == "__main__":
    main()
