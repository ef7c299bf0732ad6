"""Certified accuracy of substitutes that `harden` makes with its default settings.

    python benchmarks/hardening.py FOLDER --imagenette MODEL PHOTOS --cifar MODEL DATA \\
        --unrelated PHOTOS --fashion MODEL DATA [--only cifar-own,fashion-none]

A row runs if its model and data are given. Each DATA has a training split, whose labels are not
used, and another to certify. Run it again to resume. Times are the processor's, over all cores, and
over all the runs that were not killed outright.
"""

import argparse
import json
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import certmark
from certmark.data.loading import FOR_TRAINING
from certmark.data.sampling import limited


@dataclass(frozen=True)
class Row:
    box: str
    images: str | None
    queries: int
    sigma: float
    radii: tuple[float, ...]
    photos: int | None = None


ROWS = {
    "imagenette": Row("imagenette", "own", 5000, 0.5, (0.5, 1), photos=3000),
    "cifar-own": Row("cifar", "own", 100_000, 0.22, (0.25, 0.5)),
    "cifar-unrelated": Row("cifar", "unrelated", 200_000, 0.2, (0.25, 0.5)),
    "cifar-none": Row("cifar", None, 200_000, 0.2, (0.25, 0.5)),
    "fashion-none": Row("fashion", None, 200_000, 0.25, (0.5,)),
}


@contextmanager
def timed(file: Path):
    start = time.process_time()
    try:
        yield
    finally:
        with file.open("a") as seconds:
            print(time.process_time() - start, file=seconds)


def run(name: str, row: Row, given: argparse.Namespace) -> dict:
    model, data = getattr(given, row.box)
    box, folder = certmark.load_model(model), given.folder / name
    folder.mkdir(parents=True, exist_ok=True)
    if not (hardened := folder / "hardened.safetensors").exists():
        images = given.unrelated if row.images == "unrelated" else row.images and data
        if row.photos:
            images, _ = limited(box.open_data(data).load(None, FOR_TRAINING), row.photos)
        how = {"images": images, "queries": given.queries or row.queries, "epochs": given.epochs}
        how["via"] = "denoiser" if given.denoiser else "substitute"
        with timed(folder / "harden.seconds"):
            made = certmark.harden(box, f"gaussian:{row.sigma}", out=hardened, seed=0, **how)
        print(f"{name}: agreement {made.agreement:.1%}", *made.notes, sep="\n  ", flush=True)
    how = {"radii": row.radii, "limit": given.limit, "draws": given.draws, "seed": 0}
    if given.denoiser:
        how |= {"base": model, "queries": given.limit * given.draws * 2}
    with timed(folder / "certify.seconds"):
        result = certmark.certify(hardened, data, out=folder / "certificates.jsonl", **how)
    return {
        "row": name,
        "sigma": row.sigma,
        "student": None if given.denoiser else certmark.load_model(hardened).card.architecture,
        "precision": result.classifier.precision,
        "certified": {
            each.radius: [round(100 * share, 1) for share in (each.accuracy, each.low, each.high)]
            for each in result.certified_accuracy
        },
        "core_minutes": {
            each.stem: round(sum(map(float, each.read_text().split())) / 60, 1)
            for each in folder.glob("*.seconds")
        },
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for box in "imagenette", "cifar", "fashion":
        parser.add_argument(f"--{box}", nargs=2, metavar=("MODEL", "DATA"))
    parser.add_argument("--unrelated", metavar="PHOTOS")
    parser.add_argument("--only", type=lambda text: text.split(","), default=list(ROWS))
    parser.add_argument("--limit", type=int, default=500)
    parser.add_argument("--draws", type=int, default=10_000)
    parser.add_argument("--queries", type=int, help="for a shorter run, in a folder of its own")
    parser.add_argument("--epochs", type=int, help="the same")
    parser.add_argument("--denoiser", action="store_true", help="the same; every draw is a query")
    given = parser.parse_args()
    for name in given.only:
        row = ROWS[name]
        if getattr(given, row.box) and (row.images != "unrelated" or given.unrelated):
            print(json.dumps(run(name, row, given)), flush=True)
