"""certmark, ART and a plain fixed-draw loop, side by side on the CPU.

    python benchmarks/speed.py MODEL [--weights FILE] --data DATA --sigma 0.25 --radii 0.25,0.5

Each runs in a process of its own, on the same float model and images. A peer's batch size is chosen
beforehand, off the clock. A peer's cost is the same for every image, so it may be timed on a few
and scaled. certmark is timed on all, with its start-up, its export and its own tuning.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import processes
from rich.console import Console
from rich.table import Table

ALPHA = 0.001
BATCH_SIZES = 16, 32, 64, 128, 256, 512, 1024
# For the peers alone. By default glibc returns their buffers to the system after every batch, which
# costs them up to half their speed, and makes a short trial a poor guide to the best batch size.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a PyTorch model that takes NCHW images in [0, 1]")
    parser.add_argument("--weights")
    parser.add_argument("--data", required=True)
    parser.add_argument("--sigma", type=float, required=True)
    parser.add_argument("--radii", required=True)
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--draws", type=int, default=100_000)
    parser.add_argument("--art-images", type=int, default=1, help="images to time ART on")
    parser.add_argument("--plain-images", type=int, default=1, help="the same for the plain loop")
    parser.add_argument("--int8", action="store_true", help="also export and certify in int8")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    parser.add_argument("--batch-size", type=int, help=argparse.SUPPRESS)
    return parser.parse_args()


def run_peer(given: argparse.Namespace) -> dict[str, object]:
    """In a child process: the best batch size or, given one, the certificates."""
    from peers import PEERS

    import certmark

    module = certmark.load_model(given.model, weights=given.weights).module.eval()
    images = certmark.load_data(given.data).subset(slice(getattr(given, f"{given.child}_images")))
    classes = certmark.inspect(module, images, limit=1, device="cpu").classes
    certify = PEERS[given.child](module, images.shape, classes, given.sigma, ALPHA)

    def timed(pixels, draws, batch_size):
        start = time.perf_counter()
        return [certify(image, draws, batch_size) for image in pixels], time.perf_counter() - start

    if given.batch_size is None:
        one = images.batch(slice(1))
        draws = 1024 * max(2, round(1 / min(timed(one, 1024, 64)[1] for _ in range(2))))
        return {"batch_size": min(BATCH_SIZES, key=lambda size: timed(one, draws, size)[1])}
    rows, seconds = timed(images.batch(), given.draws, given.batch_size)
    right = [
        radius for (top, radius), label in zip(rows, images.labels, strict=True) if top == label
    ]
    shares = [sum(each >= float(r) for each in right) / len(rows) for r in given.radii.split(",")]
    return {"seconds": seconds, "accuracy": shares}


def peer_row(
    name: str, given: argparse.Namespace
) -> tuple[str, float, float, float, list[float], int]:
    command = __file__, *sys.argv[1:], "--child", name
    size = processes.measure(*command, settings=KEEP_MEMORY).result["batch_size"]
    run = processes.measure(*command, "--batch-size", size, settings=KEEP_MEMORY)
    timed_on = getattr(given, f"{name}_images")
    seconds = run.seconds + run.result["seconds"] * (given.images / timed_on - 1)
    return (
        f"{name}, batch {size}",
        seconds,
        given.draws + 100,
        run.megabytes,
        run.result["accuracy"],
        timed_on,
    )


def certmark_row(
    name: str, model: list[str], given: argparse.Namespace, folder: str
) -> tuple[str, float, float, float, list[float], int]:
    run = processes.certmark(
        *("certify", *model, "--data", given.data, "--noise", f"gaussian:{given.sigma}"),
        *("--radii", given.radii, "--draws", given.draws, "--limit", given.images),
        *("--device", "cpu", "--out", Path(folder, name)),
    )
    shares = [row["accuracy"] for row in run.result["certified_accuracy"]]
    return (
        name,
        run.seconds,
        run.result["draws"] / given.images,
        run.megabytes,
        shares,
        given.images,
    )


def main() -> None:
    given = parse()
    if given.child:
        print(json.dumps(run_peer(given)))
        return
    model = [given.model, *(["--weights", given.weights] if given.weights else [])]
    peers = {
        name: peer_row(name, given) for name in ("art", "plain") if getattr(given, f"{name}_images")
    }
    with tempfile.TemporaryDirectory() as folder:
        rows = [*peers.values(), certmark_row("certmark", model, given, folder)]
        if given.int8:
            small = Path(folder, "int8.onnx")
            noise = f"gaussian:{given.sigma}"
            export = processes.certmark(
                "export", *model, "--int8", "--data", given.data, "--noise", noise, "--out", small
            )
            name, seconds, *rest = certmark_row("certmark int8", [str(small)], given, folder)
            rows.append((name, seconds + export.seconds, *rest))

    table = Table(
        "", "seconds", "draws an image", "peak MB", f"certified at {given.radii}", "run on"
    )
    for name in peers:
        table.add_column(f"× {name}")
    for name, seconds, draws, megabytes, shares, timed_on in rows:
        ratios = (f"{peer[1] / seconds:.1f}" for peer in peers.values())
        accuracy = ", ".join(f"{share:.1%}" for share in shares)
        images = f"{timed_on} images" + ", scaled" * (timed_on != given.images)
        table.add_row(
            name, f"{seconds:,.0f}", f"{draws:,.0f}", f"{megabytes:,.0f}", accuracy, images, *ratios
        )
    Console(width=140).print(table)


if __name__ == "__main__":
    main()
