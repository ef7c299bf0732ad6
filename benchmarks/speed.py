"""certmark in int8 and in float32, against ART, on the CPU.

    python benchmarks/speed.py HARDENED.safetensors --data DATA [--code FILE.py:CLASS]

Each runs in a process of its own. certmark is timed on all the images, with its start-up and an
empty cache. A peer's cost is the same for every draw of every image, so it is timed on a few and
scaled, without its start-up and at its best batch size.
"""

import argparse
import json
import platform
import re
import sys
import tempfile
import time
from pathlib import Path

import processes
from rich.console import Console
from rich.table import Table

ALPHA = 0.001
BATCH_SIZES = 16, 32, 64, 128, 256, 512
# For the peers alone. By default glibc returns their buffers to the system after every batch, which
# costs them up to half their speed, and makes a short trial a poor guide to the best batch size.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="from `harden`, under Gaussian noise, for pixels in [0, 1]")
    parser.add_argument("--code", help="its class, if that is not certmark's: ART needs a module")
    parser.add_argument("--data", required=True)
    parser.add_argument("--radii", help="by default σ, 2σ and 3σ")
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--draws", type=int, default=100_000)
    parser.add_argument("--precisions", nargs="*", default=["int8", "float32"])
    parser.add_argument("--peers", nargs="*", default=["ART", "ART-autocast"], help="or plain")
    parser.add_argument("--peer-images", type=int, default=3)
    parser.add_argument("--peer-draws", type=int, default=4000)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    return parser.parse_args()


def time_peer(given: argparse.Namespace, sigma: float) -> dict[str, float]:
    """In a child process."""
    from peers import PEERS, SELECTION_DRAWS

    import certmark
    from certmark.data.loading import FOR_TESTING

    weights = given.model if given.code else None
    model = certmark.load_model(given.code or given.model, weights=weights)
    images = model.open_data(given.data).load(None, FOR_TESTING)
    pixels = images.batch(slice(given.peer_images))
    certify = PEERS[given.child](model.module.eval(), images.shape, model.classes, sigma, ALPHA)

    def seconds_a_draw(image, draws, batch_size):
        certify(image, batch_size, batch_size)  # kernels are chosen at the first call
        start = time.perf_counter()
        certify(image, draws, batch_size)
        return (time.perf_counter() - start) / (draws + SELECTION_DRAWS)

    size = min(BATCH_SIZES, key=lambda size: seconds_a_draw(pixels[0], 1024, size))
    each = min(seconds_a_draw(image, given.peer_draws, size) for image in pixels)
    draws = given.draws + SELECTION_DRAWS
    return {"batch": size, "draws": draws, "seconds": each * draws * given.images}


def certify(given: argparse.Namespace, radii: str, precision: str) -> processes.Measurement:
    with tempfile.TemporaryDirectory() as folder:
        return processes.measure(
            *("-m", "certmark", "certify", given.model, "--data", given.data, "--json"),
            *("--radii", radii, "--draws", given.draws, "--alpha", ALPHA, "--limit", given.images),
            *("--precision", precision, "--device", "cpu", "--out", Path(folder, "rows.jsonl")),
            settings={"CERTMARK_CACHE": folder},
        )


def processor() -> str:
    import torch

    from certmark.models.runtimes.processor import instruction_set

    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    threads = torch.get_num_threads()
    return f"{name[1] if name else platform.processor()}, {instruction_set()}, {threads} threads"


def main() -> None:
    import certmark

    given = parse()
    noise = certmark.load_model(given.model).noise or ""
    if not noise.startswith("gaussian:"):
        raise SystemExit(f"{given.model} was not hardened under Gaussian noise")
    sigma = float(noise.removeprefix("gaussian:"))
    if given.child:
        print(json.dumps(time_peer(given, sigma)))
        return
    radii = given.radii or ",".join(f"{times * sigma:g}" for times in (1, 2, 3))
    peers = {
        name: processes.measure(
            __file__, *sys.argv[1:], "--child", name, settings=KEEP_MEMORY
        ).result
        for name in given.peers
    }
    columns = "", "seconds", "draws an image", f"certified at {radii}", *(f"× {n}" for n in peers)
    table = Table(*columns, title=f"{given.images} images on {processor()}")

    def add(name: str, seconds: float, draws: float, accuracy: str) -> None:
        ratios = (f"{peer['seconds'] / seconds:.1f}" for peer in peers.values())
        table.add_row(name, f"{seconds:,.0f}", f"{draws:,.0f}", accuracy, *ratios)

    for name, peer in peers.items():
        add(f"{name}, batch {peer['batch']}, scaled", peer["seconds"], peer["draws"], "")
    for precision in given.precisions:
        run = certify(given, radii, precision)
        about, rows = run.result["classifier"], run.result["certified_accuracy"]
        if run.result["images"] != given.images:
            raise SystemExit(f"{given.data} has only {run.result['images']} images")
        name = f"certmark, {about['precision']}, {about['runtime']}"
        accuracy = ", ".join(f"{row['accuracy']:.1%}" for row in rows)
        add(name, run.seconds, run.result["draws"] / given.images, accuracy)
    Console(width=150).print(table)


if __name__ == "__main__":
    main()
