"""`certmark serve` under many clients on loopback: are its answers right, and its memory flat?

    python benchmarks/serving.py HARDENED DATA [--clients 32] [--seconds 60] [-- SERVE OPTIONS]

The model is hardened for Gaussian noise. Each client sends a random image, as a tensor or a PNG,
as soon as it has its last reply. An answer is wrong if its class or radius is ruled out by votes
that are counted here, with other noise. Memory is read from /proc, so this needs Linux.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
from PIL import Image
from scipy.stats import beta, norm

import certmark
from certmark.data.images import to_levels
from certmark.models.endpoints import wire

IMAGES, VOTES, ALPHA = 16, 4000, 1e-6


def largest_radii(model, images: np.ndarray) -> np.ndarray:
    """For each image and class, an upper bound on the true radius. Below 0, it is not the top."""
    sigma, random, radii = model.noise_or_own(None).sigma, np.random.default_rng(0), []
    for image in images:
        noisy = np.rint((image + random.normal(0, sigma, (VOTES, *image.shape))) * 255) / 255
        votes = np.bincount(model.query(np.float32(noisy)).labels, minlength=model.classes)
        most = np.where(votes < VOTES, beta.isf(ALPHA, votes + 1, VOTES - votes), 1)
        radii.append(sigma * norm.ppf(most))
    return np.array(radii)


def ask(client: httpx.Client, image: np.ndarray, as_file: bool) -> tuple[httpx.Response, dict]:
    if as_file:
        file = io.BytesIO()
        Image.fromarray(to_levels(image).transpose(1, 2, 0).squeeze()).save(file, "PNG")
        reply = client.post("/classify", files={"file": file.getvalue()})
        return reply, reply.json()
    message = wire.encode({}, "inputs", {"image": image[None]}, binary=["image"])
    reply = client.post("/v2/models/model/infer", content=message.body, headers=message.headers)
    return reply, {each["name"]: each["data"][0] for each in reply.json().get("outputs", ())}


def run_client(number: int, url: str, images, radii, end: float) -> list[tuple[str, float]]:
    random, outcomes = np.random.default_rng(number), []
    with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
        while (start := time.monotonic()) < end:
            place = random.integers(len(images))
            reply, answer = ask(client, images[place], as_file=number % 2 == 0)
            if reply.status_code != 200:
                clear = reply.status_code in (429, 503) and reply.json()["error"]
                outcome = f"{reply.status_code}: {clear or 'WRONG'}"
            elif answer["abstained"]:
                outcome = "abstained"
            else:
                outcome = (
                    "right" if answer["radius"] <= radii[place, answer["prediction"]] else "WRONG"
                )
            outcomes.append((outcome, time.monotonic() - start))
    return outcomes


def megabytes(process: subprocess.Popen) -> float:
    pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("options", nargs="*")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=60)
    given = parser.parse_args()
    model = certmark.load_model(given.model)
    images = model.open_data(given.data).load("test", ()).batch(slice(IMAGES))
    radii = largest_radii(model, images)

    command = [sys.executable, "-m", "certmark", "serve", given.model, "--port=0", "--json"]
    command += [f"--alpha={ALPHA}", *given.options]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            url, memory = json.loads(server.stdout.readline())["url"], []
            end = time.monotonic() + given.seconds
            with ThreadPoolExecutor(given.clients) as pool:
                clients = [
                    pool.submit(run_client, number, url, images, radii, end)
                    for number in range(given.clients)
                ]
                for _ in range(12):
                    time.sleep(given.seconds / 12)
                    memory.append(megabytes(server))
        finally:
            server.terminate()
    outcomes = [each for client in clients for each in client.result()]
    for outcome, count in Counter(outcome for outcome, _ in outcomes).most_common():
        wait = np.median([seconds for each, seconds in outcomes if each == outcome])
        print(f"{count:>7,}  {outcome}; median {wait:.2f} s")
    print("MB:", *(f"{each:.1f}" for each in memory), f"\nExit status: {server.returncode}")
    if server.returncode or any("WRONG" in outcome for outcome, _ in outcomes):
        raise SystemExit("failed")


if __name__ == "__main__":
    main()
