"""The manual's examples run, its references are current, and its links lead somewhere.

The tutorials need timm, so they run in integration/test_tutorials.py.
"""

import re
import runpy
import shutil
from pathlib import Path

import pytest
import typer
from helpers import task
from manual import DOCS, blocks, commands
from PIL import Image
from services import Authority, on_loopback

import certmark
from certmark.cli import app

PAGES = [*sorted(DOCS.glob("*.md")), DOCS.parent / "README.md", DOCS.parent / "CHANGELOG.md"]
RUN_SMALL = (
    "watermarking",
    "hardening",
    "certifying",
    "auditing",
    "claims",
    "reports",
    "exhibits",
    "data",
    "models",
)
# These need a server, a model hub or hours. Their own tests run them; here they are parsed.
ELSEWHERE = re.compile(r"https?://|timm:|hf:")
SHRUNK = {
    "mark": "--max-loss 0.2",
    "attack": "--attacks none,jpeg",
    "harden": "--queries 300 --epochs 1",
    "distil": "--queries 300 --epochs 1",
    "tune-noise": "--queries 300 --epochs 1 --shapes 2 --sigmas 0.5",
    "certify": "--limit 4 --draws 1000",
    "audit-privacy": "--limit 200",
}


def page_commands(page):
    return [words for kind, block in blocks(page) if kind == "sh" for words in commands(block)]


@pytest.fixture(scope="module")
def named_files(tmp_path_factory, owner, own_file, data, marked):
    """What the examples suppose that the reader has."""
    folder = tmp_path_factory.mktemp("manual")
    given = {"net.py": owner.code.rpartition(":")[0], "net.safetensors": owner.weights}
    for name, source in (given | {"model.safetensors": own_file, "data.npz": data}).items():
        shutil.copy(source, folder / name)
    for name, model in ("model.onnx", own_file), ("suspect.onnx", own_file):
        certmark.export(model, out=folder / name)
    for name in "photos", "few-photos", "unseen":
        (folder / name).mkdir()
        for number, pixels in enumerate(task(80, seed=3)[0]):
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    shutil.copy(folder / "photos/0.png", folder / "photo.png")
    run = {"model": own_file, "noise": "gaussian:0.25", "epochs": 1}
    certmark.harden(**run, via="weights", data=data, out=folder / "hardened-weights.safetensors")
    certmark.harden(**run, via="denoiser", queries=300, out=folder / "denoiser.safetensors")
    for sigma in 25, 50:
        out = folder / f"sigma-{sigma}.jsonl"
        certmark.certify(own_file, data, noise=f"gaussian:0.{sigma}", limit=3, draws=500, out=out)
    return folder


@pytest.mark.parametrize("name", RUN_SMALL)
def test_a_pages_examples_run_in_order(name, named_files, marked, data, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(shutil.copytree(named_files, tmp_path / "work"))
    authority = Authority(tmp_path / "authority")
    shutil.copy(authority.root, "roots.pem")
    if name == "exhibits":
        shutil.copy(marked.key, "owner.key")
        certmark.export(marked.model, out="rival.onnx", data=data)
    if name == "reports":
        shutil.copy(marked.key, "owner.key")
        certmark.attack(marked.model, marked.key, data, attacks=["none"], out="attacks.json")
    examples = [
        each for each in page_commands(DOCS / f"{name}.md") if not ELSEWHERE.search(str(each))
    ]
    assert examples
    with on_loopback(lambda _, request: authority.reply(request).read_bytes()) as url:
        for words in examples:
            if words[:2] == ["claim", "dispute"]:  # a party against itself
                for source, end in (
                    ("model.claim", "claim"),
                    ("claimed.key", "key"),
                    ("model.safetensors", "safetensors"),
                ):
                    shutil.copy(shutil.copy(source, f"a.{end}"), f"b.{end}")
            words, saved = (words[:-2], words[-1]) if ">" in words else (words, None)
            words = [url if each == "$AUTHORITY_URL" else each for each in words]
            run = cli(*words, *SHRUNK.get(words[0], "").split())
            # Nor can so few images meet a requirement.
            innocent = "suspect.onnx" in words or "dispute" in words or "--require" in words
            assert run.status == innocent, (words, run.err)
            if saved:
                Path(saved).write_text(run.out)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_parses_and_every_link_leads_somewhere(page):
    for words in page_commands(page):
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        options = {name for each in command.params for name in each.opts}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= options
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")
    ):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles
            ]


def test_the_references_are_current():
    for name, page in runpy.run_path(DOCS / "reference.py")["PAGES"].items():
        assert (DOCS / name).read_text("utf-8") == page(), "run `make docs`"
