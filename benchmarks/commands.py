"""Every command, from the shell and from Python, beside its floor and its `--estimate`.

    python benchmarks/commands.py --case NAME DATA MODEL [WEIGHTS] ... [--only inspect,verify-url]

MODEL is a PyTorch model, and DATA has a training split and another; a few of its images are used.
Commands that can do without the weights get the model as an ONNX file, or at a URL on loopback.
Where images are large, or a command takes minutes, some run only if `--only` names them.

From Python, in a process that has made its imports, the floor is the time inside the model's
runtime. From the shell it is that, and the time for a new process to load the runtime. So it counts
all the passes that a job makes, its checks too, and for `export` PyTorch's exporter. `mark` gets
too few steps, so it tries again, which its estimate gives only in a note. Each run starts with
an empty cache.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, redirect_stdout
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import processes
from passes import Passes

NOISE = "gaussian:0.12"
CLIENTS = 4
LOADING = {
    "nothing": "import numpy",
    "onnx": "import onnxruntime, onnx",  # the second reads and checks the file
    "torch": "import torch; torch.optim.SGD([torch.zeros(1)])",  # which imports as much again
    "exporter": "import torch._dynamo, torch.onnx, onnxscript, onnxruntime",
}
ARGUMENTS = "model", "results"
ESTIMATED = "train mark verify attack distil harden certify predict tune-noise audit-privacy"
IF_LARGE = "inspect mark verify verify-url certify predict serve"
ONLY_BY_NAME = "demo", "reproduce"


def commands(case: dict, large: bool, url: str) -> dict[str, dict]:
    """Each one's options, in order: a later one may read the files of an earlier one."""
    own = {name: case[name] for name in ("model", "weights") if case.get(name)}
    file, data, key = {"model": "../model.onnx"}, {"data": case["data"]}, {"key": "k.key"}
    smooth = data | {"noise": NOISE, "limit": 4 if large else 10}
    brief = {"epochs": 2, "seed": 0}
    copy = file | data | brief | {"queries": 2000, "arch": "small-cnn", "allow_chance": True}
    search = {"via": "weights", "shapes": [2], "sigmas": [0.12], "limit": 20, "draws": 200}
    return {
        "export": own | data | {"out": "exported.onnx"},
        "inspect": file | data,
        "inspect-url": {"model": url} | data,
        "train": data | brief | {"arch": "resnet8", "out": "trained.safetensors"},
        "mark": own | data | key | {"out": "m.safetensors", "steps": 2 if large else 5, "seed": 0},
        "key": key,
        "verify": file | key,
        "verify-url": {"model": url, "send_private": True} | key,
        "attack": own | data | key | brief | {"attacks": ["fine-tune"], "out": "attacks.json"},
        "distil": copy | {"out": "distilled.safetensors"},
        "harden": copy | {"noise": NOISE, "out": "hardened.safetensors"},
        "certify": file | smooth | {"draws": 200 if large else 2000, "out": "rows.jsonl"},
        "certify-url": {"model": url} | smooth | {"queries": 4000, "out": "url.jsonl"},
        "predict": file | smooth,
        "serve": file | {"noise": NOISE, "draws": 100 if large else 1000, "port": 0},
        "tune-noise": own | data | brief | search | {"epochs": 1, "out": "trials.json"},
        "audit-privacy": file | data,
        "radius": {"noise": "laplace:0.5", "dim": 150_528 if large else 3072, "p": 0.99},
        "report": {"results": ["rows.jsonl"], "out": "report.html"},
        "demo": {"out": "demo", "seed": 0},
        "reproduce": {"name": "nbcd-table-2", "trial": True, "data": case.get("papers")},
    }


def runtime_of(job: str, options: dict) -> str:
    if job in ("train", "distil", "harden", *ONLY_BY_NAME):
        return "torch"
    model = options.get("model", "http:")
    if job == "export":
        return "exporter"
    return "nothing" if model.startswith("http:") else "onnx" if ".onnx" in model else "torch"


def as_words(job: str, options: dict) -> list[str]:
    words = [job, "--json"]
    for name, value in options.items():
        flag, text = "--" + name.replace("_", "-"), str(value)
        text = ",".join(map(str, value)) if isinstance(value, list) else text
        if name in ARGUMENTS or name == job or (job, name) == ("reproduce", "name"):
            words.append(text)
        elif value is not None:
            words.append(flag if value is True else f"{flag}={text}")
    return words


def fetch(url: str, body: bytes | None = None):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, body, {"Content-Type": "image/png"})) as reply:
        return json.load(reply)


def load(url: str) -> None:
    """Clients that each send `serve` two pictures."""
    pictures = [each.read_bytes() for each in sorted(Path("..").glob("*.png"))]
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(lambda picture: fetch(f"{url}/classify", picture), pictures))


# These three run in processes of their own, since a process's peak memory starts at its parent's.


def prepare(case: dict) -> dict:
    """Write the ONNX file, the data, and the pictures for `serve`."""
    import numpy as np
    from PIL import Image

    import certmark
    from certmark.data.images import to_levels
    from certmark.data.sampling import limited

    model = certmark.load_model(case["model"], weights=case.get("weights"))
    source, arrays = model.open_data(case["data"]), {}
    parts = {"train": source.load("train", ()), "test": source.load(None, ("test", "val"))}
    large = parts["train"].shape[1] > 64
    counts = (600, 100) if large else (2000, 1000)  # `mark` needs 512
    for (split, images), count in zip(parts.items(), counts, strict=True):
        few, _ = limited(images, count)
        arrays |= {f"x_{split}": to_levels(few.batch()), f"y_{split}": few.labels}
        for file in map(Path, few.files or ()):  # they stay pictures, which take time to decode
            (folder := Path("data", split, file.parent.name)).mkdir(exist_ok=True, parents=True)
            shutil.copy(file, folder)
    if not few.files:
        np.savez("data.npz", **arrays)
    for number, image in enumerate(arrays["x_test"][: 2 * CLIENTS]):
        Image.fromarray(image.transpose(1, 2, 0).squeeze()).save(f"{number}.png")
    certmark.export(certmark.load_model(model, input_shape=few.shape), "model.onnx")
    return {"large": large, "data": "../data" if few.files else "../data.npz"}


def host(_: dict) -> None:
    """The ONNX file over Open Inference. Its metadata also has the seconds that it has run for."""
    import onnxruntime

    from certmark.models.endpoints import wire

    options, turn, spent = onnxruntime.SessionOptions(), threading.Lock(), []
    options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", "0"))
    session = onnxruntime.InferenceSession("model.onnx", options)
    (taken,) = session.get_inputs()

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self) -> None:
            inputs = [{"name": "x", "datatype": "FP32", "shape": [-1, *taken.shape[1:]]}]
            self.reply(
                wire.Message(json.dumps({"inputs": inputs, "spent": sum(spent)}).encode(), {})
            )

        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["content-length"]))
            _, tensors = wire.decode(wire.Message(body, self.headers), "inputs")
            with turn:
                start = time.perf_counter()
                scores = session.run(None, {taken.name: tensors["x"]})[0]
                spent.append(time.perf_counter() - start)
            self.reply(wire.encode({}, "outputs", {"scores": scores}, binary=["scores"]))

        def reply(self, message: wire.Message) -> None:
            self.send_response_only(200)
            for header in {**message.headers, "Content-Length": len(message.body)}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(message.body)

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(f"http://127.0.0.1:{server.server_port}/v2/models/net", file=sys.__stdout__, flush=True)
    server.serve_forever()


def call(options: dict) -> dict:
    """One job from Python."""
    import certmark

    job = options.pop("job")
    function, passes = getattr(certmark, job.replace("-", "_")), Passes(exports=job == "export")
    exec(options.pop("loading"))
    if "port" in options:

        def clients(url: str) -> None:
            try:
                load(url)
            finally:
                options["stop"].set()

        options["stop"] = threading.Event()
        options["ready"] = lambda at: threading.Thread(target=clients, args=[at.url]).start()
    passes.start()
    start = time.perf_counter()
    if weights := options.pop("weights", None):
        options["model"] = certmark.load_model(options["model"], weights=weights)
    try:
        function(*options.pop("results", ()), **options)
    except certmark.RunError as error:  # as when `mark` has too few steps, after all its stages
        print(error)
    return {"seconds": time.perf_counter() - start, "passes": passes.seconds}


class Bench:
    def __init__(self, given: argparse.Namespace, root: Path, model: str) -> None:
        self.given, self.root, self.loading = given, root, {}
        self.python = given.hub_python if model.startswith(("timm:", "hf:")) else sys.executable
        self.clock = "import time; time.perf_counter = time.process_time; " * given.cpu_time

    def command(self, code: str, *words: object) -> list[str]:
        path = f"import sys; sys.path.append({str(Path(__file__).parent.resolve())!r}); "
        return ["-c", self.clock + path + code, *map(str, words)]

    def run(self, folder: str, options: dict, command: list[str], **how) -> processes.Measurement:
        (self.root / folder).mkdir(exist_ok=True)
        os.chdir(self.root / folder)
        with tempfile.TemporaryDirectory() as cache:
            settings = {"CERTMARK_CACHE": cache, "XDG_STATE_HOME": cache}
            python = sys.executable if "port" in options else self.python  # which has `serve`
            return processes.measure(*command, settings=settings, python=python, **how)

    def child(self, folder: str, role: str, options: dict) -> dict:
        command = self.command("import commands; commands.child()", role, json.dumps(options))
        return self.run(folder, options, command).result

    def shell(self, job: str, options: dict) -> processes.Measurement:
        def clients(process: subprocess.Popen) -> None:
            try:
                load(json.loads(process.stdout.readline())["url"])
            finally:
                process.terminate()

        command = self.command("import certmark.__main__", *as_words(job, options))
        expect = {"verify": (0, 1), "mark": (0, 3)}.get(job, 0)
        use = clients if job == "serve" else None
        return self.run("shell", options, command, expect=expect, use=use)

    def seconds(self, run: processes.Measurement) -> float:
        return run.cpu_seconds if self.given.cpu_time else run.seconds

    @contextmanager
    def hosting(self):
        command = [sys.executable, *self.command("import commands; commands.child()", "host", "{}")]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=self.root) as server:
            try:
                yield server.stdout.readline().strip()
            finally:
                server.terminate()

    def row(self, job: str, options: dict, url: str) -> str:
        loading = LOADING[runtime_of(job, options)]
        loading += "; import timm" * options.get("model", "").startswith("timm:")
        if loading not in self.loading:
            runs = [self.run(".", options, ["-c", loading]) for _ in range(2)]
            self.loading[loading] = min(map(self.seconds, runs))
        estimated = job in ESTIMATED.split()
        estimate = self.shell(job, options | {"estimate": True}).result if estimated else None
        real, before = self.shell(job, options), fetch(url)["spent"]
        inside = self.child("python", "call", options | {"job": job, "loading": loading})
        served = fetch(url)["spent"] - before
        passes, waited = inside["passes"] + served, served * self.given.cpu_time
        shell, floor = self.seconds(real) + waited, self.loading[loading] + passes
        python = inside["seconds"] + waited
        text = f"{shell:7.1f}{floor:7.1f}{shell / floor:6.1f}{python:8.1f}{passes:7.1f}"
        text += f"{python / passes:6.1f}" if passes > 0.05 else f"{'':6}"
        text += f"{real.megabytes:7.0f}"
        if estimate:  # which cannot know a URL's own time
            seconds, megabytes = estimate["seconds"] + served, estimate["megabytes"]
            text += f"{seconds:10.1f}{seconds / shell:6.2f}{megabytes:7}"
            text += f"{megabytes / real.megabytes:6.2f}"
        return text + " (ended in an error)" * (real.status == 3)


def child() -> None:
    role = {"prepare": prepare, "host": host, "call": call}[sys.argv[1]]
    with redirect_stdout(sys.stderr):
        result = role(json.loads(sys.argv[2]))
    print(json.dumps(result))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", nargs="+", action="append", required=True)
    parser.add_argument("--only", type=lambda text: text.split(","))
    parser.add_argument("--hub-python", default=sys.executable, help="for timm: and hf: models")
    parser.add_argument("--papers", type=os.path.abspath, help="the --data of reproduce")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine")
    given = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled
    given.hub_python, cases, failed = str(Path(given.hub_python).absolute()), {}, False
    for name, *words in given.case:
        words = [str(Path(e).absolute()) if Path(e.split(":")[0]).exists() else e for e in words]
        cases[name] = dict(zip(("data", "model", "weights"), words, strict=False))
    print(f"{'':24}  shell  floor ratio  Python  floor ratio     MB  estimate ratio     MB ratio")
    for name, case in cases.items():
        with ExitStack() as stack:
            root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            bench = Bench(given, root, case["model"])
            stack.callback(os.chdir, Path.cwd())
            case |= bench.child(".", "prepare", case) | {"papers": given.papers}
            url = stack.enter_context(bench.hosting())
            table = commands(case, case["large"], url)
            usual = IF_LARGE.split() if case["large"] else table.keys() - ONLY_BY_NAME
            chosen = set(given.only or usual)
            if unknown := chosen - table.keys():
                parser.error(f"--only takes {', '.join(table)}, not {', '.join(unknown)}")
            chosen |= {"mark"} if any("key" in table[each] for each in chosen) else set()
            chosen |= {"certify"} if "report" in chosen else set()
            for each in filter(chosen.__contains__, table):
                try:
                    row = bench.row(each.removesuffix("-url"), table[each], url)
                except SystemExit:
                    row, failed = " failed", True
                print(f"{name:<10}{each:<14}{row}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
