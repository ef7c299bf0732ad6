"""Reading the examples in the manual."""

import re
import shlex
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def lines(block):
    return [shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines()]


def commands(block):
    return [words[words.index("certmark") + 1 :] for words in lines(block) if "certmark" in words]
