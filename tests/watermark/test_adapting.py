"""Suspects that take their images otherwise than the probes are stored."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Counting
from servers import Reply, Server
from torch.nn import functional

import certmark
from certmark import InputError, RunError
from certmark.models.answers import Answers
from certmark.watermark.adapting import does_badly
from certmark.watermark.key_file import open_key

SAMPLES = Path(__file__).parents[1] / "samples" / "version-1"
KEY, STOLEN = SAMPLES / "owner.key", certmark.load_model(SAMPLES / "acme.safetensors")
PICTURES = {"inputs": [{"name": "x", "datatype": "BYTES", "shape": [-1]}]}


def stolen(images):
    return STOLEN.module(STOLEN.spec.prepare(images))


def in_bytes(images):
    """It takes 0 to 255, and numbers its classes otherwise."""
    return stolen(images / 255)[:, [2, 0, 3, 1]]


@pytest.fixture(scope="module")
def plain():
    return certmark.verify(stolen, KEY, labels_only=True)


def test_a_convention_is_found_and_costs_no_evidence(plain):
    suspect = Counting(in_bytes)
    result = certmark.verify(suspect, KEY, labels_only=True)
    assert (result.log10_p, result.queries) == (plain.log10_p, suspect.sent)
    assert (result.convention["pixel_scale"], result.convention_by) == (255, "procedure")
    assert "takes --pixel-scale 255" in str(result.notes)
    assert (plain.convention["pixel_scale"], plain.convention_by) == (1, "given")
    assert plain.queries == 64 + 48


def test_preprocessing_that_was_given_is_kept(plain):
    result = certmark.verify(certmark.load_model(in_bytes, pixel_scale=1), KEY)
    assert not result.match and (result.queries, result.convention_by) == (plain.queries, "given")


def test_what_is_sent_does_not_depend_on_the_coins():
    def sent(key):
        seen = []
        certmark.verify(lambda x: seen.append(x.numpy().tobytes()) or in_bytes(x), key)
        return seen

    assert sent(KEY) == sent(replace(open_key(KEY), secret=b"other"))


def test_the_search_stays_within_the_budget_and_never_shortens_the_test(plain):
    tight = certmark.verify(in_bytes, KEY, queries=200)
    assert tight.queries == plain.queries and "--queries left no room" in str(tight.notes)
    ample = certmark.verify(in_bytes, KEY, queries=310)
    assert ample.match and ample.queries <= 310


def test_a_judge_finds_it_too_and_the_report_names_it(cli, tmp_path):
    judge = "claim", "judge", "--claim", SAMPLES / "owner.claim", "--key", KEY, "--send-private"
    judge += "--authority", SAMPLES / "roots.pem", "--judge", SAMPLES / "judge.pub"
    with Server(in_bytes) as server:
        result = cli(*judge, server.url(), "--json").json
    assert result["upheld"] and result["verdict"]["convention"]["pixel_scale"] == 255
    (tmp_path / "judged.json").write_text(json.dumps(result))
    page = certmark.report([tmp_path / "judged.json"], out=tmp_path / "page.html").out
    assert "found without the coins: pixel scale 255" in page.read_text("utf-8")


@pytest.mark.parametrize("breaks_after", [100, 220])
def test_a_broken_test_finds_its_answers_again(plain, breaks_after):
    options = {"labels_only": True, "send_private": True}
    with Server(in_bytes) as server:
        whole = certmark.verify(server.url(), KEY, **options)
        server.seen.clear()
        server.fault = lambda seen: server.received > breaks_after and Reply("unpaid", 402)
        with pytest.raises(RunError):
            certmark.verify(server.url(), KEY, **options)
        paid, server.fault = len(server.answered), None
        resumed = certmark.verify(server.url(), KEY, **options)
    assert resumed.log10_p == plain.log10_p
    assert "ledger" in str(resumed.notes) and "ledger" not in str(whole.notes)
    assert resumed.queries <= whole.queries - paid + 2 * 16 + max(0, paid - 192)


def test_a_server_that_refuses_other_ranges_still_gets_a_verdict():
    with Server(lambda images: torch.eye(4)[[0] * len(images)]) as server:
        server.fault = lambda seen: np.abs(seen.tensor - 0.5).max() > 0.5 and Reply("range", 422)
        result = certmark.verify(server.url(), KEY, send_private=True)
    assert not result.match and result.convention_by == "given" and not result.refused


@pytest.mark.parametrize(("side", "crop"), [(15, 0.8), (12, None)])
@pytest.mark.parametrize("labels", [True, False])
def test_probes_survive_a_server_that_scales_and_crops_and_one_that_stretches(
    plain, side, crop, labels
):
    def serve(images):
        start, scaled = (
            round((side - 12) / 2),
            functional.interpolate(images, side, mode="bilinear"),
        )
        scores = stolen(scaled[..., start : start + 12, start : start + 12])
        return torch.eye(4)[scores.argmax(1)] if labels else scores

    with Server(serve, PICTURES) as server:
        result = certmark.verify(server.url(), KEY, labels_only=True, send_private=True)
    assert (result.server_crop, result.log10_p) == (crop, plain.log10_p)
    assert result.queries == server.received


def test_padded_probes_in_a_ledger_are_asked_again_before_they_count(tmp_path):
    arrays, replaced = open_key(KEY).arrays, False
    probes, own = torch.tensor(arrays["images"] / 255).flatten(1), torch.tensor(arrays["own"])

    def serve(images):
        images = functional.interpolate(images, 15, mode="bilinear")[..., 2:14, 2:14]
        labels = stolen(images).argmax(1)
        if replaced:  # by a model that is as good on the controls, and follows no coin
            distances, nearest = torch.cdist(images.flatten(1).double(), probes).min(1)
            labels = torch.where(distances < 0.05, own[nearest], labels)
        return torch.eye(4)[labels]

    run = {"labels_only": True, "send_private": True, "ledger": tmp_path / "ledger"}
    with Server(serve, PICTURES) as server:
        assert certmark.verify(server.url(), KEY, stop_early=True, **run).server_crop
        replaced = True
        with pytest.raises(InputError, match="no longer answers"):
            certmark.verify(server.url(), KEY, **run)


def test_mistakes_show_even_if_each_class_has_one_control():
    labels = np.arange(48)
    assert does_badly(Answers(np.where(labels < 12, labels + 100, labels), None), labels)
    assert not does_badly(Answers(labels[::-1], None), labels)
