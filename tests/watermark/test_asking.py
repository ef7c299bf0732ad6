"""Suspects that refuse probes or answer at random, and URLs that must not see private images."""

import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import task, within
from servers import Reply, Server

import certmark
from certmark import InputError, RunError
from certmark.data.images import to_batch
from certmark.randomness import digest
from certmark.settings.watermark import Querying
from certmark.watermark.evidence import log10_p
from certmark.watermark.key import toss
from certmark.watermark.key_file import open_key
from certmark.watermark.parts import Parts
from certmark.watermark.scheme import Plan
from certmark.watermark.schemes import SCHEMES
from certmark.watermark.verify import open_suspect, verdict

SAMPLES = Path(__file__).parents[1] / "samples" / "version-1"
KEY = open_key(SAMPLES / "broad.key")
PARTS, SCHEME = Parts.of(KEY.arrays), SCHEMES["unlearning"]()
STOLEN = SAMPLES / "broad.safetensors"


def one_in(count):
    return lambda images: np.array([zlib.crc32(each.tobytes()) % count == 0 for each in images])


def refusing(model, refuses, filler=0.0, **options):
    suspect = open_suspect(Querying(model, device="cpu"), False, **options)

    def buy(images):
        answers, refused = suspect.client.fresh(images), refuses(images)
        if answers.logits is not None:
            answers.logits[refused] = filler * np.arange(answers.width)
        return replace(answers, labels=np.where(refused, -1, answers.labels))

    suspect.client.query = buy
    return suspect


def by_name(images):
    scores = certmark.load_model(STOLEN).module(images).softmax(1).tolist()
    return [dict(zip("dbca", row, strict=True)) for row in scores]


@pytest.mark.parametrize(
    ("model", "options"), [(STOLEN, {}), (STOLEN, {"mapping": range(4)}), (by_name, {})]
)
def test_a_refused_probe_has_no_weight_and_its_filler_no_effect(model, options):
    first, second = (
        SCHEME.examine(KEY.arrays, refusing(model, one_in(4), filler, **options))
        for filler in (0, 99)
    )
    refused = one_in(4)(to_batch(PARTS.single.images))
    assert len(first.statistics) == 6 and np.array_equal(first.statistics, second.statistics)
    assert refused.any() and not np.array(first.statistics)[:, :64][:, refused].any()
    assert not first.excuses


def test_a_suspect_that_refuses_some_probes_gets_a_verdict_that_counts_them():
    result = verdict(SCHEME, KEY, refusing(STOLEN, one_in(4)), [Plan()], KEY.slots, 1e-6)
    sent = np.concatenate([PARTS.single.images, PARTS.single.controls, PARTS.broad.images])
    assert result.refused == one_in(4)(to_batch(sent)).sum()
    assert result.log10_p < -20 and result.score > 0.9 and result.mapping is None
    assert f"refused {result.refused} probes" in str(result.notes)


def test_a_server_that_refuses_some_probes_gets_a_verdict():
    key, stolen = SAMPLES / "owner.key", certmark.load_model(SAMPLES / "acme.safetensors").module
    single = Parts.of(open_key(key).arrays).single
    with Server(
        stolen, fault=lambda seen: one_in(8)(seen.tensor).any() and Reply("no", 422)
    ) as api:
        result = certmark.verify(api.url(), key, send_private=True)
    refused = one_in(8)(to_batch(np.concatenate([single.images, single.controls]))).sum()
    assert result.recipient == "Acme" and result.refused == refused > 0
    assert result.queries == api.received


def test_two_runs_at_once_on_one_url_get_the_same_verdict():
    key, stolen = SAMPLES / "owner.key", certmark.load_model(SAMPLES / "acme.safetensors").module
    with Server(stolen) as api, ThreadPoolExecutor(2) as pool:
        options = {"labels_only": True, "send_private": True}
        first, second = pool.map(lambda _: certmark.verify(api.url(), key, **options), range(2))
    assert first == second and first.match and api.received == 2 * first.queries


@pytest.mark.parametrize("kind", ["single", "broad"])
def test_either_kind_of_coin_gives_a_match_if_all_the_others_probes_are_refused(kind):
    gone = {each.tobytes() for each in to_batch(getattr(PARTS, kind).images)}
    suspect = refusing(STOLEN, lambda images: np.array([e.tobytes() in gone for e in images]))
    assert verdict(SCHEME, KEY, suspect, [Plan()], KEY.slots, 1e-6).match


def test_refusals_leave_p_values_no_smaller_than_uniform(owner):
    statistics = SCHEME.examine(KEY.arrays, refusing(owner.module, one_in(2), 99)).statistics
    heads = np.stack([toss(digest(number), b"", len(statistics[0])) for number in range(3000)])
    p_values = 10 ** log10_p(statistics, heads)
    assert all(within((p_values <= level).sum(), 3000, level) for level in (0.001, 0.01, 0.1))


def test_a_suspect_that_refuses_everything_gets_no_verdict():
    with pytest.raises(RunError, match="refused all"):
        SCHEME.examine(KEY.arrays, refusing(STOLEN, one_in(1)))


@pytest.mark.parametrize("name", ["adi", "ptynet", "published"])
def test_a_baselines_score_is_of_the_probes_that_were_answered(name):
    images = task(100)[0][:, None]
    arrays = {"images": images, "labels": np.ones(100, int), "label": np.array([1])}
    arrays |= {"forgotten": images[:50], "recovered": images[50:]}
    scores = [
        SCHEMES[name]().examine(arrays, refusing(lambda x: np.ones(len(x), int), rule)).score
        for rule in (one_in(3), lambda images: np.zeros(len(images), bool))
    ]
    assert scores[0] == scores[1]


def test_no_image_goes_to_a_url_unless_the_owner_says_so(marked, own_file, data, tmp_path, cli):
    denoiser = tmp_path / "denoiser.safetensors"
    certmark.harden(own_file, "gaussian:0.25", via="denoiser", queries=100, epochs=1, out=denoiser)
    judge = "claim", "judge", "--claim", SAMPLES / "owner.claim", "--key", SAMPLES / "owner.key"
    judge += "--authority", SAMPLES / "roots.pem", "--judge", SAMPLES / "judge.pub"
    with Server(certmark.load_model(SAMPLES / "acme.safetensors").module) as server:
        verify = "verify", "--key", SAMPLES / "owner.key"
        for job in verify, judge:
            for model in [server.url()], [denoiser, "--base", server.url()]:
                run = cli(*job, *model, "--decoys", data)
                assert run.status == 2 and "--send-private" in run.err
        with pytest.raises(InputError):
            certmark.attack(marked.model, marked.key, data, innocent=[server.url()])
        party = certmark.claim.Party(SAMPLES / "owner.claim", SAMPLES / "owner.key", server.url())
        with pytest.raises(InputError, match="cannot be a URL"):
            certmark.claim.dispute(party, party, authority=SAMPLES / "roots.pem", beacon="quicknet")
        assert server.received == 0
        assert [cli(*job, server.url(), "--send-private").status for job in (verify, judge)] == [
            0,
            0,
        ]


def test_each_new_chance_that_a_url_gets_costs_a_share_of_alpha(owner):
    """The service changes its answers, as one that draws them at random does."""
    key, stolen = SAMPLES / "owner.key", certmark.load_model(SAMPLES / "acme.safetensors").module
    with Server(stolen) as server:

        def verify(model):
            server.model = model
            return certmark.verify(server.url(), key, labels_only=True, send_private=True)

        first = verify(stolen)
        assert verify(stolen).log10_p == first.log10_p
        assert verify(owner.module).notes == verify(owner.module).notes
        assert not verify(lambda images: torch.eye(4)[0].repeat(len(images), 1)).match
        third = verify(stolen)
    assert third.log10_p == pytest.approx(first.log10_p + np.log10(9))
    assert "earlier tests of the URL: 2" in str(third.notes)


def test_a_rerun_sends_the_same_decoys_and_the_reserve_others():
    def sent(**options):
        seen = []

        def suspect(images):
            seen.extend(each.numpy().tobytes() for each in images)
            return images.flatten(1)[:, :4]

        certmark.verify(suspect, SAMPLES / "owner.key", decoys=task(2000, seed=7)[0], **options)
        return seen

    assert sent() == sent() and len(set(sent()) & set(sent(reserve=True))) < 20
