import base64
import csv
import json
import re
import shutil
from dataclasses import replace
from datetime import UTC, datetime
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import task
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from servers import Server

import certmark
from certmark.attacks.table import ATTACKS
from certmark.randomness import new_secret
from certmark.rendering.saving import as_saved
from certmark.watermark.key_file import open_key

SAMPLES = Path(__file__).parents[1] / "samples" / "results"
NAMES = ["<script>alert(1)</script>", "=1+1", '"><img src=x>', " @SUM(A1);=2", "$\\x$ 猫"]
JOBS = "verify", "attack", "certify", "audit-privacy", "claim-judge", "claim-dispute"
QUICK = "--noise", "gaussian:0.25", "--limit", 8, "--draws", 300


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.text, self.tags, self.links = path.read_text("utf-8"), "", set(), []
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text += text

    def pictures(self, kind):
        starts = f"data:image/{kind};base64,"
        return [
            base64.b64decode(each[len(starts) :]) for each in self.links if each.startswith(starts)
        ]

    @property
    def chart_text(self):
        return [
            t for svg in self.pictures("svg+xml") for t in ElementTree.fromstring(svg).itertext()
        ]


def sample(name, **changes):
    return json.loads((SAMPLES / f"{name}.json").read_text()) | changes


@pytest.fixture
def page(tmp_path):
    return lambda *results, **options: Page(
        certmark.report(*results, out=tmp_path / "page.html", overwrite=True, **options).out
    )


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("file", "verdict"),
    [
        ("verify.json", "stolen.safetensors carries the watermark."),
        ("claim-judge.json", "copy.safetensors carries the watermark of the copy made for “Acme”."),
        ("claim-dispute.json", "The test favours the first party."),
        ("attack.json", "The watermark survived 2 of 4 attacks."),
        ("trials.json", "The watermark survived 2 of 4 attacks."),
        (
            "certify.json",
            "rows: 83.3% of 6 images are answered rightly and certified at L2 radius 0.5",
        ),
        ("certify-audit.json", "audit: the certified accuracy at radius 0.5 must be at least 40%"),
        (
            "rows.jsonl",
            "rows: 100.0% of 6 images are answered rightly and certified at L2 radius 0.25",
        ),
        (
            "audit-privacy.json",
            "On the original model, no attack did clearly better than guessing.",
        ),
    ],
)
def test_saved_results_keep_opening_as_one_page_that_leads_with_the_verdict(cli, file, verdict):
    assert (
        cli("report", SAMPLES / file, "--out", "r.html", "--json")
        .json["verdicts"][0]
        .startswith(verdict)
    )
    shown = Page(Path("r.html"))
    parts = verdict, "What this does not prove", "Figure 1", "How to repeat it"
    assert sorted(parts, key=shown.text.index) == list(parts) and shown.chart_text
    assert "script" not in shown.tags and all(each.startswith("data:") for each in shown.links)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_result_opens_as_a_shell_on_windows_saves_it(encoding):
    Path("v.json").write_text(json.dumps(sample("verify"), indent=2), encoding, newline="\r\n")
    expected = certmark.report(sample("verify"), out="expected.html").verdicts
    assert certmark.report("v.json").verdicts == expected


def test_certify_writes_a_report_with_samples_and_no_secret(cli, own_file, data):
    words = "certify", own_file, "--data", data, "--out", "rows.jsonl", *QUICK, "--seed", 918273645
    ran = cli(*words, "--report", "r.html", "--json")
    shown, secret = Page(Path("r.html")), new_secret("noise", 918273645).hex()
    assert len(shown.pictures("png")) == 8 and ran.json["provenance"]["command"] in shown.text
    assert ran.json["provenance"]["files"][str(data)] in shown.text
    assert cli("report", "rows.jsonl", "--out", "rows.html", "--csv", "rows.csv").status == 0
    for text in (
        ran.out,
        shown.source,
        *(Path(f"rows.{end}").read_text() for end in ("html", "csv", "jsonl")),
    ):
        assert secret not in text and "918273645" not in text


def test_verify_writes_a_report_with_neither_secret_nor_probe(cli, owner, marked):
    for weights, status, verdict in (marked.out, 0, "carries"), (owner.weights, 1, "no evidence"):
        ran = cli(
            "verify", owner.code, "--weights", weights, "--key", marked.key, "--report", "r.html"
        )
        shown = Page(Path("r.html"))
        assert ran.status == status and verdict in shown.text and "the suspect" in shown.chart_text
        assert ("owner's honesty" in shown.text) == (status == 0)
        assert open_key(marked.key).secret.hex() not in shown.source and not shown.pictures("png")
        Path("r.html").unlink()


def test_a_verdict_from_python_has_its_suspect_and_its_time(page, owner, marked):
    before = datetime.now(UTC).replace(microsecond=0)
    for suspect, name in (
        (owner.module, "The suspect (Net)"),
        (lambda images: owner.module(images), "The suspect (Python function)"),
        (certmark.load_model(lambda images: owner.module(images), name="rival"), "rival"),
        (certmark.load_model(owner.code, weights=marked.out), "marked.safetensors"),
    ):
        result = certmark.verify(suspect, marked.key, reserve=True)
        time = datetime.fromisoformat(result.time)
        assert result.suspect == name and before <= time <= datetime.now(UTC)
    text = page(replace(result, time="2021-03-04T05:06:07+01:00")).text
    assert "Finished2021-03-04 04:06 UTC" in text and f"Suspect{name}" in text
    assert "the time, the software" not in text


def test_attack_and_audit_privacy_write_reports(cli, owner, marked, data):
    model = owner.code, "--weights", marked.out, "--data", data, "--report", "r.html"
    assert cli("attack", *model, "--key", marked.key, "--attacks", "none,bit-depth").status == 0
    assert "survived 1 of 1 attack." in Page(Path("r.html")).text
    audit = "audit-privacy", *model, "--limit", 200, "--seed", 0
    assert [cli(*audit).status, cli(*audit, "--overwrite").status] == [2, 0]
    assert "Guessing gives 50%" in Page(Path("r.html")).text


def test_training_images_are_never_shown_since_probes_are_among_them(page, own_file, data):
    options = {"noise": "gaussian:0.25", "limit": 8, "draws": 300, "seed": 0}
    result = certmark.certify(own_file, data, split="train", out="rows.jsonl", **options)
    unsplit, unrecorded = task(1000), task(50, seed=7)
    lone = {"val": unrecorded}
    certmark.certify(own_file, unsplit, out="unsplit.jsonl", **options)
    for shown in (
        page("rows.jsonl", data=data),
        page(certmark.certify(own_file, unsplit, **options), data=unsplit),
        page("unsplit.jsonl", data=unsplit),
        page(certmark.certify(own_file, unrecorded, **options), data=unrecorded),
        page(certmark.certify(own_file, lone, **options), data=lone),
    ):
        assert not shown.pictures("png") and "these may be training images" in shown.text
    for data_shown in {"train": unsplit, "val": unrecorded}, unrecorded[0]:
        run = certmark.certify(own_file, data_shown, **options)
        assert page(run, data=data_shown).pictures("png")
    with pytest.raises(certmark.InputError, match="does not hold the images"):
        page(result, data=task(50, seed=5))


def test_names_stay_text_in_the_page_its_charts_and_the_csv(page, own_file):
    Path("pictures").mkdir()
    for number, image in enumerate(task(12, seed=3)[0]):
        Image.fromarray(image).save(f"pictures/<b>{number}&amp;.png")
    classes = NAMES[:4]
    result = certmark.certify(
        certmark.load_model(own_file, classes=classes),
        "pictures",
        noise="gaussian:0.25",
        draws=300,
        seed=0,
    )
    runs = dict.fromkeys([*NAMES, "_first", "bell\a\u202e"], result)
    shown = page(runs, sample("verify", recipients=NAMES), csv="t.csv", title=NAMES[0])
    assert all(name in shown.text for name in NAMES) and not {"script", "b"} & shown.tags
    assert all(each.startswith("data:") for each in shown.links) and "\u202e" not in shown.text
    assert {f" {name}" for name in (*NAMES, "_first")} <= set(shown.chart_text)

    with Path("t.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    inert = {NAMES[0], "'=1+1", NAMES[2], "' @SUM(A1);=2"}
    assert {row["prediction_name"] for row in rows} - {""} == inert
    assert {row["run"] for row in rows} >= inert and float(rows[0]["log10_p"]) < -6
    assert [float(row["radius"]) for row in rows[1:13]] == [r.radius for r in result.certificates]

    shown = page(result, data="pictures")
    assert re.search(r"<b>\d+&amp;\.png", shown.text) and any(c in shown.text for c in classes)
    assert not {"script", "b"} & shown.tags


def test_a_report_on_an_endpoint_names_its_address_and_time_but_no_credential(cli, owner, data):
    with Server(owner.module) as server:
        url = server.url().replace("//", "//ann:hunter2@") + "?key=hunter2"
        words = "--data", data, "--out", "rows.jsonl", "--noise", "gaussian:0.1", "--limit", 1
        ran = cli("certify", url, *words, "--queries", 500, "--report", "r.html", "--json")
    shown = Page(Path("r.html"))
    row = json.loads(Path("rows.jsonl").read_text().splitlines()[1])
    assert f"certify '{server.url()}?HIDDEN'" in shown.text and row["time"] in shown.text
    assert "own input alone" in shown.text and "hunter2" not in shown.source + ran.out + ran.err


def test_a_urls_credentials_reach_no_page(page):
    url = "https://ann:hunter2@api.example/v2/models/m?key=hunter2"
    shown = page(sample("verify", suspect=url, notes=[f"{url} was slow"]), csv="t.csv")
    assert "https://api.example/v2/models/m" in shown.text
    assert "hunter2" not in shown.source + Path("t.csv").read_text("utf-8")


@pytest.mark.parametrize(
    ("changes", "said", "unsaid"),
    [
        (
            {"recipient": "A", "recipients": ["A"], "slots": 9},
            "of the copy made for “A”",
            "owner's watermark",
        ),
        ({"recipients": ["A", "B"], "slots": 9}, "and that of the copies made for", "No evid"),
        ({"recipient": None, "recipients": [], "slots": 3}, "cannot show whose copy", "own copy"),
        ({"convention": {"pixel_scale": 255}}, "or the defaults: pixel scale 255", "as given"),
        ({"mapping": [1, 0, None], "mapping_by": "owner"}, "The owner chose how", "No evidence"),
        ({"match": False, "log10_p": -5.99}, "not proved innocent", "carries"),
        ({"match": False, "log10_p": None, "spread": None}, "no proved error rate", "p ≤"),
    ],
)
def test_a_verdict_says_what_its_result_shows_and_no_more(page, changes, said, unsaid):
    text = page(sample("verify", **changes)).text
    assert said in text and unsaid not in text


def test_only_a_sound_claim_is_upheld_and_freed_of_the_owners_honesty(page):
    judged = sample("claim-judge")
    text = page(judged).text
    assert "Upheld" in text and "does not rest on" in text and "A match rests on" not in text
    judged["checks"][-1].update(passed=False, detail="too many recipients")
    for forged in judged, sample("claim-dispute", favours="second"):
        with pytest.raises(certmark.InputError, match="outcome does not follow"):
            page(forged)
    text = page(judged | {"upheld": False, "verdict": None}).text
    assert "Not upheld" in text and "FAILED" in text and "carries" not in text


def test_a_leak_is_called_one_only_beyond_chance(page):
    audit = sample("audit-privacy")
    success = audit["models"][0]["attacks"][0]["success"]
    for low, verdict in (0.499, "No leak found"), (0.501, "Leak found"):
        success.update(value=0.55, interval=[low, 0.6])
        assert verdict in page(audit).text


def test_an_innocent_model_that_matches_is_not_passed_over(page):
    attack = sample("attack")
    attack["attacks"] = attack["attacks"][:2]
    assert "Survived" in page(attack).text
    attack["innocent"][0].update(match=True, log10_p=-9)
    assert "In doubt" in page(attack).text


def test_every_attack_is_explained(page):
    attack = sample("attack")
    attack["attacks"] = [attack["attacks"][0] | {"name": name} for name in ATTACKS]
    text = page(attack).text
    assert all(row.words and row.words in text for row in ATTACKS.values())


def test_a_report_replaces_another_only_if_asked(cli):
    words = "report", SAMPLES / "verify.json", "--csv", "t.csv"
    for name in "report.html", "t.csv":
        Path(name).write_text("theirs")
        ran = cli(*words)
        assert ran.status == 2 and f"{name} exists" in ran.err
        assert {each.name: each.read_text() for each in Path().iterdir()} == {name: "theirs"}
        Path(name).unlink()
    assert [cli(*words, *more).status for more in ([], [], ["--overwrite"])] == [0, 2, 0]


def test_a_resumed_run_replaces_its_own_page_and_no_other(cli, own_file, data):
    words = "certify", own_file, "--data", data, *QUICK, "--report", "r.html"
    assert cli(*words, "--out", "rows.jsonl").status == 0
    assert cli(*words, "--out", "rows.jsonl", "--limit", 9).status == 0
    ran = cli(*words, "--out", "other.jsonl")
    assert ran.status == 2 and "r.html exists" in ran.err and not Path("other.jsonl").exists()
    assert "of 9 images" in Page(Path("r.html")).text


def test_a_saved_result_finds_its_sample_among_the_rows_of_a_larger_one(page, own_file, data):
    options = {"noise": "gaussian:0.25", "draws": 300, "seed": 0}
    whole = certmark.certify(own_file, data, out="rows.jsonl", limit=6, **options)
    part = replace(whole, certificates=whole.certificates[1::2], images=3)
    shown = page(as_saved(part, None), csv="t.csv")
    with Path("t.csv").open(encoding="utf-8-sig", newline="") as file:
        indices = [int(row["index"]) for row in csv.DictReader(file)]
    assert "not found" not in shown.text and indices == [row.index for row in part.certificates]


def test_only_runs_in_one_norm_on_the_same_images_are_combined(page, own_file, data):
    def run(noise, norm=2, limit=8):
        return certmark.certify(
            own_file, data, noise=noise, norm=norm, limit=limit, draws=300, seed=0
        )

    first = run("gaussian:0.25")
    assert "Best of the runs" in page(first, run("gaussian:0.5")).text
    assert "not combined" in page([first, run("gaussian:0.5", limit=9)]).text
    text = page(first, run("gaussian:0.5", norm=np.inf)).text
    assert "against L∞ radius" in text and "against L2" in text and "Best of" not in text


def test_a_saved_result_uses_only_its_own_certificate_file(page):
    shutil.copy(SAMPLES / "certify.json", "certify.json")
    assert "certificate file was not found" in page("certify.json").text
    lines = (SAMPLES / "rows.jsonl").read_text().splitlines(keepends=True)
    Path("rows.jsonl").write_text("".join(lines[:2] + lines[3:]))
    assert "certificate file was not found" in page("certify.json").text
    assert "was interrupted" in page("rows.jsonl").text
    Path("rows.jsonl").write_text("".join(lines))
    assert "not found" not in page("certify.json").text
    assert len(certmark.report("certify.json", "rows.jsonl").verdicts) == 1


@pytest.mark.parametrize("path", ["page.txt", "folder.html", "file/page.html", "rows.html"])
def test_a_bad_report_path_is_refused_before_the_work(cli, own_file, data, path):
    Path("folder.html").mkdir()
    Path("file").touch()
    ran = cli("certify", own_file, "--data", data, "--out", "rows.html", *QUICK, "--report", path)
    assert ran.status == 2 and path in ran.err and not Path("rows.html").exists()


def test_a_failing_report_does_not_lose_the_result(cli, own_file, data, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("certmark.rendering.report.write_atomically", full_disk)
    words = "certify", own_file, "--data", data, "--out", "rows.jsonl", *QUICK
    ran = cli(*words, "--report", "r.html", "--json")
    assert ran.status == 3 and "the result stands" in ran.err and "No space" in ran.err
    assert json.loads(ran.out)["images"] == 8


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is not the --json output"),
        ("Match: p ≤ 1e-9", "is not the --json output"),
        ('{"accuracy": 0.9}', "lacks the format"),
        ('{"format": "certmark-result", "vers', "truncated or damaged"),
        ({"version": 2}, "newer certmark"),
        ({"log10_p": -2}, "its p-value does not reach α"),
        ({"queries": "many"}, "queries"),
        ('{"format": "certmark-attacks", "version": 1, "jobs": {}}', "no finished attack"),
    ],
)
def test_a_file_that_is_no_result_is_refused_with_the_cause(cli, content, cause):
    text = content if isinstance(content, str) else json.dumps(sample("verify", **content))
    Path("saved.json").write_text(text, "utf-8")
    ran = cli("report", "saved.json")
    assert ran.status == 2 and cause in ran.err and "saved.json" in ran.err
    assert not Path("report.html").exists()


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from([*JOBS, "certify-audit"]), st.data())
def test_a_damaged_result_gives_a_page_or_is_refused_as_bad_input(name, choose):
    value = saved = sample(name)
    while value is saved or (
        value and isinstance(value, dict | list) and choose.draw(st.booleans())
    ):
        parent = value
        place = choose.draw(st.sampled_from([*value] if isinstance(value, dict) else [0, -1]))
        value = parent[place]
    parent[place] = choose.draw(st.sampled_from([None, -1, "x", [], {}, [{}], float("nan"), 1e9]))
    try:
        assert certmark.report([saved], overwrite=True).verdicts
    except certmark.InputError as error:
        assert "the dict" in str(error)
