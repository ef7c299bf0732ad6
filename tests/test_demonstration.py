import html
import re
import shlex
from pathlib import Path

import pytest
from PIL import Image

import certmark

README = Path(__file__).parents[1] / "README.md"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return certmark.demo(tmp_path_factory.mktemp("checkout") / "certmark-demo", seed=0)


def test_the_demo_catches_the_thief_and_certifies_the_substitute(demo):
    assert demo.stolen.match and not demo.innocent.match
    before, after = (run.certified_accuracy[1].accuracy for run in (demo.unhardened, demo.hardened))
    assert after > max(0.8, before)
    assert Image.open(demo.plot).width > 1000


def test_the_demo_ends_with_a_report_whose_commands_repeat_it(demo, cli):
    page = html.unescape(demo.report.read_text("utf-8"))
    assert "The stolen model carries the watermark" in page
    assert "The innocent model shows no evidence" in page
    assert "The hardened model: sample images" in page and "Best of the runs" in page
    commands = [re.sub("<.*?>", "", each) for each in re.findall("<pre>(.*?)</pre>", page)]
    stolen, _, _, hardened = (cli(*shlex.split(each)[1:], "--json").json for each in commands)
    assert (stolen["log10_p"], hardened["draws"]) == (demo.stolen.log10_p, demo.hardened.draws)


def test_the_command_prints_the_summary(demo, cli, monkeypatch):
    monkeypatch.setattr("certmark.demonstration.demo", lambda *_, **__: demo)
    assert "Stolen and fine-tuned: MATCH" in cli("demo").out
    assert cli("demo", "--json").json["innocent"]["log10_p"] == demo.innocent.log10_p


def test_the_readmes_examples_run_on_the_demos_files(demo, monkeypatch):
    monkeypatch.chdir(demo.out.parent)
    names = {}
    text = "".join(each.read_text("utf-8") for each in (README, README.parent / "docs/radii.md"))
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, names)
    assert names["verdict"].match and names["result"].certified_accuracy[0].accuracy > 0.5


def test_a_second_demo_keeps_the_first_unless_asked_and_always_its_key(tmp_path, monkeypatch):
    monkeypatch.setattr("certmark.demonstration._run", lambda folder, *_: folder)
    for name in "marked.safetensors", "owner.key", "notes.txt":
        (tmp_path / name).write_text(name)
    assert certmark.demo(tmp_path) == tmp_path / "run-2"
    assert (tmp_path / "marked.safetensors").exists()
    assert certmark.demo(tmp_path, overwrite=True) == tmp_path
    kept = {each.name: each.read_text() for each in tmp_path.glob("*.*")}
    assert kept == {"owner-2.key": "owner.key", "notes.txt": "notes.txt"}
