"""`demo`: both jobs from start to end, on 5,000 real MNIST digits."""

import io
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from certmark.data.holdout import every_nth
from certmark.data.images import Images
from certmark.data.loading import load_data
from certmark.errors import InputError
from certmark.files import check_output, locked, write_atomically
from certmark.progress import log
from certmark.rendering.plots import save_overview
from certmark.rendering.provenance import Given, Provenance
from certmark.rendering.report import report
from certmark.rendering.saving import as_saved
from certmark.settings import job
from certmark.settings.evaluation import DemoSettings
from certmark.smoothing.certify import CertifyResult, certify
from certmark.smoothing.harden import harden
from certmark.training.train import train
from certmark.watermark.mark import MarkResult, mark
from certmark.watermark.verify import VerifyResult, verify

_QUERIES = 12_000
_CERTIFYING: dict[str, Any] = {"noise": "gaussian:0.5", "draws": 10_000, "limit": 200}
_DIGITS, _KEY = "digits.npz", "owner.key"
_MODELS = "original", "innocent", "marked", "stolen", "hardened"


@dataclass(frozen=True)
class DemoResult:
    marking: MarkResult
    stolen_accuracy: float
    stolen: VerifyResult
    innocent: VerifyResult
    queries: int
    unhardened: CertifyResult
    hardened: CertifyResult
    out: Path
    plot: Path
    report: Path


@job(DemoSettings)
def demo(settings: DemoSettings) -> DemoResult:
    """Train a small model of MNIST digits, and mark, steal, verify, harden and certify it."""
    if not find_spec("mlxtend"):
        raise InputError("the demo needs the extra `demo`: in the checkout, pip install '.[demo]'")
    out = Path(settings.out)
    check_output(out / _DIGITS)
    folders = itertools.chain([out], (out / f"run-{number}" for number in itertools.count(2)))
    unused = (each for each in folders if not each.exists() or not any(each.iterdir()))
    folder = out if settings.overwrite else next(unused)
    with locked(folder / _DIGITS):
        if settings.overwrite:
            _clear(folder)
        return _run(folder, settings.seed, settings.device)


def _clear(folder: Path) -> None:
    """Of an earlier demo's files alone. Its key moves to a numbered name."""
    models = [f"{name}.safetensors" for name in _MODELS]
    others = (
        "hardened.safetensors.ledger",
        "original.jsonl",
        "hardened.jsonl",
        "demo.png",
        "report.html",
    )
    for path in [check_output(folder / name) for name in (*models, *others)]:
        path.unlink(missing_ok=True)
    if (key := folder / _KEY).exists():
        names = (key.with_stem(f"{key.stem}-{number}") for number in itertools.count(2))
        log.info("The earlier key is now %s", key.rename(next(n for n in names if not n.exists())))


def _run(folder: Path, seed: int | None, device: str) -> DemoResult:
    data, key = _digits(folder / _DIGITS), folder / _KEY
    original, innocent, marked, stolen, hardened = (folder / f"{n}.safetensors" for n in _MODELS)
    same: dict[str, Any] = {"seed": seed, "device": device}

    log.info("1/6 Training the owner's model, and an innocent one on the same images")
    train("small-cnn", data, out=original, **same)
    train("small-cnn", data, out=innocent, seed=None if seed is None else seed + 1, device=device)

    log.info("2/6 Marking the owner's model")
    # On 800 images, chance alone moves the accuracy by about half a point.
    marking = mark(original, data, key=key, out=marked, max_loss=0.025, **same)

    log.info("3/6 Stealing it, and fine-tuning on a third of the training images")
    a_third = data | {"train": every_nth(data["train"], 3)[0]}
    theft = train(marking.model, a_third, out=stolen, epochs=3, rate=0.005, **same)

    log.info("4/6 Verifying both suspects, from their labels alone")
    suspects = {m.stem: verify(m, key, labels_only=True, device=device) for m in (stolen, innocent)}

    log.info("5/6 Hardening the owner's model from queries alone")
    hardening = harden(
        original,
        _CERTIFYING["noise"],
        images=data["train"],
        queries=_QUERIES,
        out=hardened,
        epochs=8,
        **same,
    )

    log.info("6/6 Certifying %d test images, before and after", _CERTIFYING["limit"])
    runs = {
        model.stem: certify(
            model, data["test"], out=model.with_suffix(".jsonl"), **_CERTIFYING, **same
        )
        for model in (original, hardened)
    }
    plot = folder / "demo.png"
    save_overview(plot, suspects, {name: run.certificates for name, run in runs.items()})
    return DemoResult(
        marking=marking,
        stolen_accuracy=theft.accuracy,
        stolen=suspects["stolen"],
        innocent=suspects["innocent"],
        queries=hardening.queries,
        unhardened=runs["original"],
        hardened=runs["hardened"],
        out=folder,
        plot=plot,
        report=_report(folder, suspects, runs),
    )


def _report(
    folder: Path, suspects: Mapping[str, VerifyResult], runs: Mapping[str, CertifyResult]
) -> Path:
    """Each result comes with the command that repeats it on the demo's files."""
    data, results = folder / _DIGITS, {}

    def add(name: str, result: object, command: str, *options: Given) -> None:
        model = "", str(folder / f"{name}.safetensors")
        results[f"The {name} model"] = as_saved(result, Provenance.now(command, [model, *options]))

    for name, verdict in suspects.items():
        add(name, verdict, "verify", ("--key", str(folder / _KEY)), ("--labels-only", None))
    for name, run in runs.items():
        given = {"data": data, **_CERTIFYING, "out": run.out}
        add(name, run, "certify", *((f"--{option}", str(each)) for option, each in given.items()))
    return report(results, out=folder / "report.html", data=data, title="certmark demo").out


def _digits(path: Path) -> dict[str, Images]:
    """4,000 training and 1,000 test digits, also saved for the user's own commands."""
    from mlxtend.data import mnist_data

    pixels, labels = mnist_data()
    order = np.random.default_rng(0).permutation(len(labels))  # they come sorted by class
    pixels, labels = pixels[order].astype(np.uint8).reshape(-1, 28, 28), labels[order]
    file, train_x, train_y = io.BytesIO(), pixels[1000:], labels[1000:]
    np.savez_compressed(
        file, x_train=train_x, y_train=train_y, x_test=pixels[:1000], y_test=labels[:1000]
    )
    write_atomically(path, file.getvalue())
    return {split: load_data(path, split) for split in ("train", "test")}
