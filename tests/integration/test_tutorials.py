"""Both tutorials, as they are written, but on small made-up photos. Needs the timm extra."""

import re
import runpy
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from string import Template

import numpy as np
from manual import DOCS, blocks, lines
from PIL import Image

PORT = "8123"
SMALLER = {"SIZE": "72", "SOURCE": "source"}  # just too large to count as small pictures
SHRUNK = {
    "harden": "--queries 100 --epochs 1",
    "certify": "--limit 4 --draws 200",
    "recheck": "--limit 2",
}


def make_photos(folder):
    """Blotches in each class's colour."""
    random = np.random.default_rng(0)
    colours = {"red": (200, 60, 60), "green": (60, 200, 60), "blue": (60, 60, 200), "grey": (128,)}
    for split, count in ("train", 30), ("val", 20):
        for name, colour in colours.items():
            (place := folder / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = random.normal(colour, 25, (6, 6, 3)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).resize((96, 80)).save(place / f"{number}.jpg")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def wait_for(server, port):
    while server.poll() is None:
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", int(port))) == 0:
                return
        time.sleep(0.2)
    raise AssertionError("the tutorial's API did not start")


def shape_of(text):
    """Its words, without the figures that change from run to run."""
    return " ".join(re.sub(r"-?\d[\d.,e-]*", "", text).split())


def test_both_tutorials_work_as_written(tmp_path, monkeypatch, cli, capfd):
    monkeypatch.chdir(tmp_path)
    make_photos(Path("source"))
    port, variables, runs = free_port(), {}, []

    def run(words):
        if all("=" in each for each in words):
            variables.update(dict(each.split("=") for each in words) | SMALLER)
        elif words[-1] == "&":
            server = running.enter_context(subprocess.Popen([sys.executable, *words[1:-3]]))
            running.callback(server.kill)
            wait_for(server, port)
        elif words[0] == "python":
            monkeypatch.setattr(sys, "argv", words[1:])
            runpy.run_path(words[1])
            variables["printed"] = capfd.readouterr().out
        elif words[0] == "kill":
            running.close()
        else:
            trains = words[1] == "mark" and "--data" in words
            shrunk = "--coins 96 --max-loss 0.1" if trains else SHRUNK.get(words[1], "")
            runs.append(result := cli(*words[1:], *shrunk.split()))
            innocent = words[1] == "verify" and "tuned.pt" in words
            assert result.status == innocent, (words, result.out, result.err)

    with ExitStack() as running:
        for kind, block in blocks(DOCS / "tutorials.md"):
            block = block.replace(PORT, port)
            if kind == "python":
                Path(block.split()[1]).write_text(block)
            elif kind == "sh":
                for words in lines(Template(block).safe_substitute(variables)):
                    run(words)
            elif kind == "text":
                assert shape_of(block.splitlines()[0]) in shape_of(runs[-1].out)

    assert "CROP={CROP} MEAN={MEAN} STD={STD}".format(**variables) in variables["printed"]
    assert any("the copy made for: Bolt." in each.out for each in runs)
    assert all(Path(name).exists() for name in ("api.html", "case-1.zip", "audit.html"))
