"""Needs `chromium` on PATH, and Playwright for Python, which needs no browser of its own."""

import json
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import certmark

SAMPLES = Path(__file__).parents[1] / "samples" / "results"
NASTY = "<img src=https://example.invalid/x onerror=alert(1)>$\\x$\a" + "long" * 30
CUT_TABLES = "[...document.querySelectorAll('.scroll')].some(e => e.scrollWidth > e.clientWidth)"
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "install Chromium, and put it on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


def faults(browser, path, whole_tables=True):
    """At desktop and phone width, and in print."""
    found = []
    for width in 1200, 360:
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
        page.set_default_timeout(120_000)
        page.on("console", lambda message: found.append(f"console: {message.text}"))
        page.on("pageerror", lambda error: found.append(f"error: {error}"))
        page.on(
            "request",
            lambda request: request.url == path.as_uri() or found.append(f"request: {request.url}"),
        )
        page.goto(path.as_uri())
        if not page.evaluate("[...document.images].every(image => image.naturalWidth > 0)"):
            found.append("a broken picture")
        if page.evaluate("document.documentElement.scrollWidth") > width:
            found.append(f"wider than {width}")
        if page.evaluate(CUT_TABLES) and whole_tables:
            found.append(f"a table is cut off at {width}")
        if not page.locator(".verdict").first.is_visible():
            found.append("no verdict")
        if not page.locator(".chart img:visible").count():
            found.append("no chart")
        assert page.pdf().startswith(b"%PDF")
        page.close()
    return found


@pytest.mark.parametrize(
    "command",
    [
        "verify {model} --key {key}",
        "attack {model} --key {key} --data {data} --attacks none,blur,flip,prune --out {out}",
        "certify {model} --data {data} --noise gaussian:0.25 --limit 20 --draws 300 --out {out}",
        "certify {model} --data {data} --noise gaussian:0.25 --limit 20 --draws 300 --out {out} "
        "--attack --require 0.1:0.2",
        "audit-privacy {model} --data {data} --limit 200",
    ],
    ids=lambda command: command.split()[0],
)
def test_each_commands_report_opens_cleanly(browser, cli, owner, marked, data, tmp_path, command):
    model, page = f"{owner.code} --weights {marked.out}", tmp_path / "report.html"
    words = command.format(model=model, key=marked.key, data=data, out=tmp_path / "out").split()
    assert cli(*words, "--report", page).status == 0
    assert faults(browser, page) == []


@pytest.mark.parametrize("name", ["claim-judge", "claim-dispute"])
def test_a_report_on_claims_opens_cleanly(browser, tmp_path, name):
    page = certmark.report(SAMPLES / f"{name}.json", out=tmp_path / "report.html").out
    assert faults(browser, page) == []


def test_a_report_on_all_kinds_together_opens_cleanly_whatever_the_names(browser, tmp_path):
    results = {f"{NASTY}{path.name}": path for path in sorted(SAMPLES.iterdir())}
    traced = json.loads((SAMPLES / "verify.json").read_text()) | {"recipients": [NASTY]}
    page = certmark.report(results, traced, out=tmp_path / "report.html", title=NASTY).out
    assert faults(browser, page, whole_tables=False) == []


def test_an_exhibits_page_and_that_of_its_check_open_cleanly(browser, marked, tmp_path):
    signer, file = certmark.claim.identity(tmp_path / "examiner.pem"), tmp_path / "case.zip"
    names = dict.fromkeys(("case", "examiner", "owner_name"), NASTY.replace("\a", '"</style>'))
    certmark.verify(marked.model, marked.key, exhibit=file, identity=signer.private, **names)
    shutil.unpack_archive(file, tmp_path)
    checked = certmark.check_exhibit(
        file, signer=signer.public, key=marked.key, suspect=marked.model
    )
    for page in tmp_path / "report.html", certmark.report(checked, out=tmp_path / "c.html").out:
        assert faults(browser, page) == []


def test_the_check_notices_a_page_that_is_not_self_contained(browser, tmp_path):
    page = tmp_path / "page.html"
    page.write_text("<img src=missing.png><script>undeclared()</script><p style='width:900px'>x")
    kinds = {fault.split(":")[0] for fault in faults(browser, page)}
    assert kinds >= {"request", "console", "error", "a broken picture", "wider than 360"}
