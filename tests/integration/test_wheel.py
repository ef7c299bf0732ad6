"""The wheel holds the whole package, and works away from the checkout."""

import subprocess
import sys
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

ROOT = Path(__file__).parents[2]
REPORT = """
import sys
sys.path.insert(0, "unpacked")
import certmark
print(certmark.__file__)
certmark.report(sys.argv[1], out="report.html")
"""


def test_the_wheel_holds_every_file_and_writes_a_report(tmp_path):
    build = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT]
    subprocess.run(build, check=True)
    (wheel,) = tmp_path.glob("certmark-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(unpacked := tmp_path / "unpacked")

    def files(folder):
        found = (each.relative_to(folder) for each in folder.rglob("*") if each.is_file())
        return {each for each in found if "__pycache__" not in each.parts}

    assert files(unpacked / "certmark") == files(ROOT / "src/certmark")
    (command,) = PathDistribution(*unpacked.glob("*.dist-info")).entry_points
    assert command.name == "certmark" and callable(command.load())

    saved = ROOT / "tests/samples/results/verify.json"
    home = subprocess.check_output([sys.executable, "-c", REPORT, saved], cwd=tmp_path, text=True)
    assert "unpacked" in home
    assert "watermark" in (tmp_path / "report.html").read_text("utf-8")
