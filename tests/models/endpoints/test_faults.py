import json
import sqlite3
import threading
import time
from contextlib import closing
from dataclasses import replace
from email.utils import formatdate

import numpy as np
import pytest
import torch
from helpers import floats, task
from PIL import Image
from servers import HANG_UP, HF, NAMES, Reply, Server

import certmark
from certmark import InputError, RunError
from certmark.data.sampling import limited
from certmark.errors import BudgetSpent
from certmark.models.canaries import fixed_canaries, telling_canaries
from certmark.models.client import Client
from certmark.models.endpoints import dispatch
from certmark.models.ledger import WITNESSES
from certmark.models.runtimes.denoised import DenoisedRuntime
from certmark.smoothing.certificates import read_certificates

IMAGES = floats(task(100)[0]).numpy()
CERTIFY = {"noise": "gaussian:0.25", "draws": 300, "limit": 6, "seed": 0}


@pytest.fixture(autouse=True)
def _short_backoff(monkeypatch):
    monkeypatch.setattr(dispatch, "_LONGEST_BACKOFF", 0.02)


class Unreliable(Server):
    """Throttles, fails one request in five, and restarts at its twelfth."""

    def __init__(self, model):
        super().__init__(model, fault=self._fault)
        self.restarts = 0

    def _fault(self, seen):
        if seen.number == 12:
            self.stop()
            time.sleep(0.1)
            self.start()
            self.restarts += 1
            return HANG_UP
        if seen.number % 5 == 2:
            return [Reply("oops", 500), Reply("busy", 503), HANG_UP][seen.number % 3]
        return seen.number % 7 == 3 and Reply("slow down", 429, {"Retry-After": 0})

    def patient(self):
        return certmark.endpoint(self.url(), retries=1000)


def verdicts(result):
    return [(row.prediction, row.radius, row.draws) for row in result.certificates]


def answers_in(ledger):
    with closing(sqlite3.connect(ledger)) as database:
        return dict(database.execute("SELECT image, label FROM answers"))


def test_an_unreliable_endpoint_is_certified_as_its_file_is(owner, data, tmp_path):
    with Unreliable(owner.module) as server:
        result = certmark.certify(
            server.patient(), data, queries=10_000, out=tmp_path / "rows.jsonl", **CERTIFY
        )
    assert verdicts(result) == verdicts(
        certmark.certify(owner.module, data, queries=10_000, **CERTIFY)
    )
    assert server.restarts == 1 and len(server.answered) < server.received <= result.queries
    run, *rows = map(json.loads, result.out.read_text().splitlines())
    assert run["classifier"]["endpoint"]["address"] == server.url()
    assert "its own input alone" in run["classifier"]["endpoint"]["assumption"]
    assert all(row["time"] >= run["started"] > "2" for row in rows)
    assert any(server.url() in note and "assumes" in note for note in result.notes)


def test_an_unreliable_suspect_gets_its_files_verdict(marked):
    with Unreliable(marked.model.module) as server:
        result = certmark.verify(server.patient(), marked.key, labels_only=True, send_private=True)
    from_file = certmark.verify(marked.model, marked.key, labels_only=True)
    assert result.match and result.log10_p == from_file.log10_p and server.restarts == 1


def test_an_unreliable_black_box_is_distilled_within_its_budget(owner, data, tmp_path):
    options = {"images": data, "queries": 900, "epochs": 1, "seed": 0}
    with Unreliable(owner.module) as server:
        result = certmark.distil(server.patient(), ledger=tmp_path / "url", **options)
    certmark.distil(owner.module, ledger=tmp_path / "file", **options)
    kept = answers_in(tmp_path / "url")
    assert server.received <= result.queries <= 900 and server.restarts == 1
    assert (
        len(kept) == len(server.answered) - WITNESSES
        and kept.items() <= answers_in(tmp_path / "file").items()
    )


@pytest.mark.parametrize("end", [Reply("down", 500), Reply({"outputs": []}), Reply("unpaid", 402)])
def test_answers_in_a_batch_that_fails_in_part_are_kept(owner, tmp_path, end):
    def ask():
        model = certmark.endpoint(server.url(), request_size=8, retries=1)
        with (client := Client(model, 1000)).keeping(tmp_path / "ledger"):
            client.follow("plan")
            return client.query(IMAGES), client.reused, client.meter.left

    with Server(owner.module) as server:
        server.fault = lambda seen: (seen.tensor == IMAGES[50]).all((1, 2, 3)).any() and end
        with pytest.raises(RunError):
            ask()
        paid, server.fault = len(server.answered), None
        answers, reused, left = ask()
    assert reused == paid > 40 and 1000 - left == server.received
    assert np.array_equal(answers.labels, owner.module(torch.tensor(IMAGES)).argmax(1))


def test_a_ledger_tells_apart_urls_that_differ_only_in_their_query(owner, tmp_path):
    def reused(query):
        client = Client(certmark.endpoint(server.url() + query), 100)
        with client.keeping(tmp_path / "ledger"):
            client.follow("plan")
            client.query(IMAGES[:5])
            return client.reused

    with Server(owner.module) as server:
        assert [reused(f"?model={each}") for each in "aba"] == [0, 0, 5]


def test_a_suspect_that_abstains_gets_a_verdict(marked):
    def abstaining(seen):
        labels = marked.model.module(torch.tensor(seen.tensor)).argmax(1).numpy()
        data = np.where(np.rint(seen.tensor[:, 0, 0, 0] * 255) % 10, labels, -1).tolist()
        abstentions.append(data.count(-1))
        return Reply(
            {"outputs": [{"name": "y", "datatype": "INT64", "shape": [len(data)], "data": data}]}
        )

    abstentions = []
    with Server(None, fault=abstaining) as server:
        assert (
            certmark.verify(server.url(), marked.key, send_private=True).match
            and sum(abstentions) > 0
        )


def test_certify_resumes_without_paying_for_a_vote_twice(owner, data, tmp_path):
    def certify(queries):
        model = certmark.endpoint(server.url(), retries=0, request_size=16)
        return certmark.certify(
            model, data, queries=queries, out=tmp_path / "rows.jsonl", **CERTIFY
        )

    with Server(owner.module, fault=lambda seen: seen.number == 50 and Reply("", 500)) as server:
        with pytest.raises(RunError, match="HTTP 500"):
            certify(3000)
        assert len(server.answered) > 400
        result = certify(3000)
    examples = limited(certmark.load_data(data), 6)[0].batch()
    canaries = *fixed_canaries((1, 12, 12)), *telling_canaries(examples, 16)
    fixed = {image.tobytes() for image in canaries}
    votes = [image for image in server.answered if image not in fixed]
    assert len(votes) == len(set(votes)) == result.draws + result.images
    assert verdicts(result) == verdicts(
        certmark.certify(owner.module, data, queries=3000, **CERTIFY)
    )
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".jsonl"]


def test_a_changed_or_batch_dependent_model_stops_certify(owner, data, tmp_path):
    options = {"queries": 10_000, "out": tmp_path / "rows.jsonl", **CERTIFY}
    with Server(lambda x: owner.module(x).roll(int(server.received > 300), 1)) as server:
        with pytest.raises(RunError, match="changed during the run"):
            certmark.certify(server.url(), data, **options)
        rows = read_certificates(options["out"])[1]
        assert {(row.prediction, row.radius, row.draws) for row in rows} == {(None, 0, 0)}
        assert answers_in(tmp_path / "rows.jsonl.votes") == {}
        server.model = lambda x: owner.module(x - x.mean(0) / 2)
        with pytest.raises(RunError, match="nothing can be proved"):
            certmark.certify(server.url(), data, **options)


def test_an_auditor_certifies_a_folder_of_photos_within_a_budget(owner, cli, tmp_path):
    images, labels = task(4)
    (photos := tmp_path / "photos").mkdir()
    for number, image in enumerate(images):
        Image.fromarray(image).resize((48 + 12 * number, 60), 0).save(photos / f"{number}.JPG")
    (names := tmp_path / "classes.txt").write_text("\n".join(NAMES))
    with Server(owner.module, fault=lambda seen: seen.number % 9 == 8 and Reply("", 500)) as server:
        command = "certify", server.url(HF), "--data", photos, "--out", tmp_path / "rows.jsonl"
        command += "--noise=gaussian:0.1", "--input-shape=1,12,12", "--classes", names, "--json"
        refused = cli(*command)
        assert refused.status == 2 and "--queries" in refused.err and server.seen == []
        run = cli(*command, "--queries=500")
    assert run.json["queries"] == server.received <= 500
    assert run.json["classifier"]["spec"]["clip"] == [0, 1]
    assert "8 bits" in run.json["classifier"]["endpoint"]["rounding"]
    _, *rows = map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines())
    assert [row["prediction"] for row in rows] == labels.tolist()


def test_retries_are_charged_also_behind_a_denoiser(owner, data):
    denoiser = certmark.harden(
        owner.module,
        "gaussian:0.1",
        via="denoiser",
        queries=100,
        images=data,
        epochs=1,
        allow_chance=True,
    ).model
    with Server(owner.module, fault=lambda seen: seen.number % 2 and Reply("", 500)) as server:
        runtime = DenoisedRuntime(denoiser.runtime.front, certmark.endpoint(server.url()))
        behind = replace(denoiser, runtime=runtime)
        with pytest.raises(BudgetSpent):
            Client(behind, 110).query(IMAGES)
        assert 60 < server.received <= 110
        assert np.array_equal(behind.query(IMAGES[:9]).labels, denoiser.query(IMAGES[:9]).labels)


def test_every_command_refuses_a_budget_that_is_too_small_before_paying(owner, data, cli):
    with Server(owner.module) as server:
        url = server.url()
        for run in (
            cli("inspect", url, "--data", data, "--queries=1999"),
            cli("inspect", url, "--data", data, "--against", url, "--limit=60", "--queries=100"),
            cli("predict", url, "--data", data, "--noise=gaussian:0.1", "--queries=1999"),
        ):
            assert run.status == 2 and "too few" in run.err
        with pytest.raises(InputError, match="give 2000 or more"):
            certmark.audit_privacy(url, data, queries=1999)
        assert server.seen == []
        assert certmark.audit_privacy(url, data, limit=200, queries=400).queries == server.received


@pytest.mark.parametrize(
    "refusal",
    [
        Reply("", 413),
        Reply({"error": "inference request batch-size must be <= 5 for 'net'"}, 400),
        Reply({"error": "Task size 8 is larger than maximum input batch size 5"}, 400),
    ],
)
def test_the_batch_shrinks_until_it_fits(owner, refusal):
    with Server(owner.module, fault=lambda seen: len(seen.tensor) > 5 and refusal) as server:
        model = Client(certmark.endpoint(server.url(), concurrency=1, retries=0))
        labels = model.query(IMAGES).labels
        assert model.queries == server.received == len(IMAGES) + 8
        server.fault = lambda seen: refusal
        with pytest.raises(RunError, match="HTTP 4"):
            model.query(IMAGES)
    assert np.array_equal(labels, owner.module(torch.tensor(IMAGES)).argmax(1))


@pytest.mark.parametrize("header", [lambda: "1", lambda: formatdate(time.time() + 2, usegmt=True)])
def test_retry_after_is_honoured_and_the_same_image_is_sent(owner, header):
    with Server(owner.module) as server:
        server.fault = lambda seen: seen.number == 0 and Reply("", 429, {"Retry-After": header()})
        certmark.endpoint(server.url()).query(IMAGES[:1])
    first, second = server.seen
    assert second.at - first.at >= 1 and np.array_equal(first.tensor, second.tensor)


def test_retries_and_waits_are_bounded(owner):
    released = threading.Event()
    with Server(owner.module, fault=lambda seen: Reply("busy", 503)) as server:
        with pytest.raises(RunError, match="failed 4 times: HTTP 503"):
            certmark.endpoint(server.url(), retries=3).query(IMAGES)
        assert server.received == 4
        server.fault = lambda seen: Reply("quota", 429, {"Retry-After": 86400})
        with pytest.raises(RunError, match="wait of 86,400 s"):
            certmark.endpoint(server.url()).query(IMAGES)
        server.fault = lambda seen: released.wait() and HANG_UP
        with pytest.raises(RunError, match=r"--timeout 0\.1 s"):
            certmark.endpoint(server.url(HF), timeout=0.1, retries=0).query(IMAGES)
        released.set()
        model = Client(certmark.endpoint(server.url(HF)))
    with pytest.raises(RunError, match="cannot connect"):
        model.query(IMAGES)
    assert model.queries == 0


def test_concurrency_and_rate_are_kept_to(owner):
    meeting, inside, most = threading.Barrier(3, timeout=60), set(), []

    def meet(seen):
        inside.add(seen.number)
        most.append(len(inside))
        if seen.number:
            meeting.wait()
        inside.remove(seen.number)

    with Server(owner.module, fault=meet) as server:
        certmark.endpoint(server.url(), concurrency=3, request_size=1).query(IMAGES[:10])
        assert max(most) == 3
        server.fault, start = None, time.monotonic()
        certmark.endpoint(server.url(), rate=20, request_size=1).query(IMAGES[:10])
    assert server.seen[-1].at - start >= 10 / 20


def test_requests_can_be_held_to_a_size_that_was_answered(owner):
    with Server(owner.module) as server:
        model = certmark.endpoint(server.url(), concurrency=1)
        assert [model.runtime.batch_size(each) for each in (144, 3 * 224 * 224)] == [64, 6]
        model.query(IMAGES[:15])
        model.runtime.hold_batch_size()
        model.query(IMAGES)
    assert model.runtime.batch_size(144) == max(len(each.tensor) for each in server.seen) == 8


def test_bad_settings_are_refused(owner, cli):
    with Server(None) as server:
        for option in "--concurrency=0", "--rate-limit=0", "--timeout=nan", "--protocol=grpc":
            run = cli("inspect", server.url(), option)
            assert run.status == 2 and option.split("=")[0] in run.err
    assert "http(s) URL" in cli("inspect", owner.code, "--retries=3").err
