"""Peak memory and time as the work grows tenfold, on folders of 224-pixel pictures.

    python benchmarks/memory.py [--images 600]

The pictures are procedural, and the model is trained on the spot to tell bright from dark ones.
`mark` runs every stage, but for too few steps, so it ends by saying that the mark did not take.
"""

import argparse
import tempfile
from pathlib import Path

import processes
from rich.console import Console
from rich.table import Table

HELD_OUT = 200


def write_folders(root: Path, images: int) -> None:
    """`few` and `many` share their held-out pictures, and `many` has ten times the rest."""
    import torch
    from PIL import Image

    from certmark.data.procedural import pictures

    generator = torch.Generator().manual_seed(0)
    for row in range(HELD_OUT + 10 * images):
        pixels = pictures(1, (3, 224, 224), generator)[0].permute(1, 2, 0).numpy()
        name = Path(
            "test" if row < HELD_OUT else "train",
            "bright" if pixels.mean() > 128 else "dark",
            f"{row}.jpg",
        )
        for folder in ("many", "few")[: 1 + (row < HELD_OUT + images)]:
            (root / folder / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / folder / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=600)
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.write:  # in a child, since a process's peak memory starts at its parent's
        write_folders(given.write, given.images)
        return
    with tempfile.TemporaryDirectory() as name:
        root, model = Path(name), Path(name, "model.safetensors")
        processes.measure(__file__, "--images", given.images, "--write", root)
        processes.certmark(
            "train", "--arch", "small-cnn", "--data", root / "few", "--epochs", 4, "--out", model
        )

        def certify(folder: str, draws: int, limit: int) -> processes.Measurement:
            return processes.certmark(
                *("certify", model, "--data", root / folder / "train", "--noise", "gaussian:0.1"),
                *("--draws", draws, "--limit", limit, "--out", root / f"{folder}-{draws}.jsonl"),
            )

        def mark(folder: str) -> processes.Measurement:
            return processes.certmark(
                *("mark", model, "--data", root / folder, "--key", root / f"{folder}.key"),
                *("--coins", 64, "--steps", 5, "--out", root / "marked.safetensors"),
                expect=3,
            )

        pairs = {
            "certify, draws": (certify("few", 1000, 4), certify("few", 10_000, 4)),
            "certify, images": (
                certify("few", 30, given.images // 3),
                certify("many", 30, given.images // 3 * 10),
            ),
            "mark, images": (mark("few"), mark("many")),
        }
    table = Table("ten times the", "peak MB", "growth", "seconds", "draws")
    for what, (small, large) in pairs.items():
        table.add_row(
            what,
            f"{small.megabytes:.0f} → {large.megabytes:.0f}",
            f"{large.megabytes / small.megabytes - 1:+.1%}",
            f"{small.seconds:.0f} → {large.seconds:.0f}",
            " → ".join(
                f"{run.result['draws']:,}" for run in (small, large) if "draws" in run.result
            ),
        )
    Console(width=140).print(table)


if __name__ == "__main__":
    main()
