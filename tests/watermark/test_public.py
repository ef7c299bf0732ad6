"""The evidence that needs no private image, on a network for photos."""

import copy
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import Counting, within
from servers import Reply, Server
from torch import nn
from torch.nn import functional

import certmark
from certmark import InputError
from certmark.data.images import to_levels
from certmark.data.procedural import pictures
from certmark.randomness import digest
from certmark.training.features import linear_probe
from certmark.watermark.evidence import log10_p
from certmark.watermark.key import toss
from certmark.watermark.key_file import open_key
from certmark.watermark.scheme import Plan
from certmark.watermark.schemes.unlearning import Unlearning
from certmark.watermark.suspect import Suspect

SHAPE, CLASSES = (3, 80, 80), 5


def photos(count, seed):
    """Pictures of nothing, each with a tint that tells its class."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (count,), generator=generator)
    small = pictures(count, (3, 20, 20), generator).float()
    small -= small.mean((2, 3), keepdim=True)
    angles = 2 * torch.pi * (labels[:, None] / CLASSES + torch.arange(3) / 3)
    small = 128 + 0.7 * small + 30 * angles.cos()[:, :, None, None]
    large = functional.interpolate(small, SHAPE[1:], mode="bilinear")
    return large.clamp(0, 255).byte().numpy(), labels.numpy()


DATA = {"train": photos(600, 0), "val": photos(300, 1)}


def trained(seed, images, targets, loss=functional.cross_entropy, steps=60):
    torch.manual_seed(seed)
    layers = []
    for inputs, outputs, side, stride in (
        (3, 32, 5, 3),
        (32, 64, 3, 2),
        (64, 128, 3, 2),
        (128, 128, 1, 1),
    ):
        layers += nn.Conv2d(inputs, outputs, side, stride), nn.BatchNorm2d(outputs), nn.ReLU()
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, CLASSES))
    return tuned(net, images, targets, 3e-3, loss, steps)


def tuned(net, images, targets, rate, loss=functional.cross_entropy, steps=60):
    net = copy.deepcopy(net).train()
    optimizer = torch.optim.AdamW(net.parameters(), rate)
    for rows in torch.randint(len(images), (steps, 16)):
        optimizer.zero_grad()
        loss(net(torch.from_numpy(images)[rows] / 255), torch.as_tensor(targets)[rows]).backward()
        optimizer.step()
    return net.eval()


def by_kind(result):
    return {each.kind: each.log10_p for each in result.evidence}


@pytest.fixture(scope="module")
def original():
    return trained(0, *DATA["train"])


@pytest.fixture(scope="module")
def marked(original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("public")
    files = {"key": folder / "key", "out": folder / "marked.onnx"}
    return certmark.mark(original, DATA, coins=96, reserve=48, max_loss=0.03, seed=0, **files)


@pytest.fixture(scope="module")
def stolen(marked):
    return copy.deepcopy(marked.model.module).cpu()


def test_one_key_has_three_kinds_of_evidence_and_no_private_image(marked, original):
    found = certmark.verify(marked.out, marked.key)
    assert list(by_kind(found)) == ["weights", "memorised", "learnt"]
    assert max(by_kind(found).values()) < -12
    assert marked.accuracy_before - marked.accuracy_after <= 0.03
    held = marked.key.read_bytes()
    assert not any(each[0, 40].tobytes() in held for each in DATA["train"][0][:200])
    assert certmark.verify(original, marked.key, stop_early=True).log10_p > -2


def test_a_url_gets_a_verdict_by_default_and_nothing_like_a_private_image(stolen, marked):
    sent = []
    with Server(stolen, fault=lambda seen: sent.append(seen.tensor[:, :, ::8, ::8])) as server:
        found = certmark.verify(server.url(), marked.key, labels_only=True, stop_early=True)
        assert found.match and found.stopped_early and found.queries == server.received < 300
        for options in {"images": DATA["val"][0]}, {"decoys": photos(60, 5)[0]}:
            with pytest.raises(InputError, match="--send-private"):
                certmark.verify(server.url(), marked.key, **options)
        assert server.received == found.queries
    own = torch.from_numpy(DATA["train"][0][:, :, ::8, ::8]).flatten(1) / 255
    distances = torch.cdist(torch.from_numpy(np.concatenate(sent)).flatten(1), own).amin(1)
    assert distances.min() > torch.cdist(own, own).topk(2, largest=False).values[:, 1].median()


def test_the_patterns_outlast_tuning_and_other_classes(stolen, marked):
    images = photos(300, 2)[0]
    brighter = torch.from_numpy(images.mean((2, 3)).argmax(1))  # a task with three classes
    other = copy.deepcopy(stolen)
    other[-1] = linear_probe(other[:-1](torch.from_numpy(images) / 255).detach(), brighter, 3)
    suspects = tuned(stolen, *photos(300, 3), 1e-4), other, lambda x: stolen(x.flip(3))
    for suspect in suspects:
        assert certmark.verify(suspect, marked.key, labels_only=True, queries=500).log10_p < -9


def test_a_copy_of_the_scores_matches_on_fresh_images_and_one_of_the_originals_does_not(
    stolen, original, marked
):
    asked, fresh = photos(1500, 4)[0], photos(500, 5)[0]
    found = []
    for teacher in stolen, original:
        with torch.no_grad():
            logits = teacher(torch.from_numpy(asked) / 255)
        student = trained(1, asked, logits, functional.mse_loss, 250)
        shuffled = Counting(lambda images, net=student: net(images)[:, [2, 0, 4, 1, 3]])
        found.append(by_kind(certmark.verify(shuffled, marked.key, images=fresh))["learnt"])
    assert found[0] < -6 and found[1] > -2


def test_each_check_and_the_reserve_have_probes_of_their_own(stolen, marked):
    def asked(**options):
        seen = set()

        def suspect(images):
            seen.update(each.tobytes() for each in to_levels(images.numpy()))
            return stolen(images)

        return certmark.verify(suspect, marked.key, **options), seen

    (first, old), (second, new) = asked(queries=1200), asked(queries=1200, check=2)
    reserve, kept = asked(reserve=True)
    assert first.match and second.match and reserve.match and reserve.reserve
    assert list(by_kind(second)) == ["memorised", "learnt"] and not old & new and not old & kept


def test_a_later_check_pays_for_its_number(marked):
    def shifting(images):  # the same answers to any probes, in the order in which they are sent
        return np.zeros(len(images), int)

    key, scheme = open_key(marked.key), Unlearning()
    heads = key.heads(2**15 + 96)[2**15 :]
    scheme.looks = lambda *_: iter(
        [certmark.Finding(statistics=(2 * heads - 1,), first_coin=2**15)]
    )
    one, three = (certmark.verify(shifting, key, scheme=scheme, check=each) for each in (1, 3))
    assert one.log10_p == pytest.approx(-96 * np.log10(2) + np.log10(2), abs=1e-3)
    assert three.log10_p == pytest.approx(one.log10_p + np.log10(9))


@pytest.mark.parametrize("budget", [130, 500, 1200])
def test_a_budget_is_kept_and_estimated(stolen, marked, budget):
    suspect = Counting(stolen)
    found = certmark.verify(suspect, marked.key, queries=budget)
    assert found.match and found.queries == suspect.sent <= budget
    estimate = certmark.verify(suspect, marked.key, queries=budget, estimate=True)
    assert estimate.queries == found.queries == suspect.sent


def test_a_service_that_refuses_the_patterns_is_still_tested_on_fresh_images(stolen, marked):
    def gate(seen):
        return np.abs(np.diff(seen.tensor)).mean() > 0.03 and Reply("no", 422)

    with Server(stolen, fault=gate) as server:
        found = certmark.verify(server.url(), marked.key, images=photos(300, 5)[0], stop_early=True)
    assert by_kind(found)["learnt"] < -6


@pytest.mark.parametrize("kind", ["memorised", "learnt"])
@pytest.mark.parametrize("who", ["original", "sibling", "the copy of another key", "constant"])
def test_p_values_are_no_smaller_than_uniform(kind, who, original, stolen, marked):
    model = {
        "original": lambda: original,
        "sibling": lambda: tuned(original, *DATA["train"], 1e-3, steps=20),
        "the copy of another key": lambda: stolen,
        "constant": lambda: lambda images: torch.ones(len(images), 1) * torch.arange(7),
    }[who]()
    suspect, arrays = Suspect(certmark.load_model(model), False), open_key(marked.key).arrays
    (found,) = Unlearning().looks(arrays, suspect, Plan(kind=kind, probes=300))
    heads = np.stack([toss(digest(each), b"", len(found.statistics[0])) for each in range(2000)])
    p_values = 10 ** log10_p(found.statistics, heads)
    assert all(within((p_values <= level).sum(), 2000, level) for level in (0.001, 0.01, 0.1))
    assert (p_values.min() < 0.01) == np.any(found.statistics)


def test_the_probes_do_not_depend_on_the_coins(stolen, marked):
    key, sent = open_key(marked.key), []

    def suspect(images):
        sent[-1].append(digest(images.numpy().tobytes()))
        return stolen(images)

    for secret in key.secret, b"other":
        sent.append([])
        certmark.verify(suspect, replace(key, secret=secret), queries=1200)
    assert sent[0] == sent[1]


def test_customers_copies_start_from_the_shipped_file(marked, tmp_path):
    key, out = shutil.copy(marked.key, tmp_path), tmp_path / "acme.onnx"
    certmark.mark(marked.out, key=key, recipient="Acme", steps=0, out=out)
    assert certmark.verify(out, key, queries=200).recipients == ("Acme",)
    asked = certmark.verify(out, key, queries_only=True, queries=200)
    assert asked.match and asked.recipients == ()


def test_an_onnx_file_and_a_few_unlabelled_photos_give_a_mark_that_scores_show(
    original, tmp_path, caplog
):
    graph = certmark.export(
        certmark.load_model(original, input_shape=SHAPE), out=tmp_path / "a.onnx"
    )
    run = {"key": tmp_path / "key", "out": tmp_path / "b.onnx", "recipient": "Acme"}
    with caplog.at_level("INFO", "certmark"):
        result = certmark.mark(graph.out, DATA["train"][0][:200], probes=photos(100, 6)[0], **run)
    assert "not expected to show in the answers of a copy with a new last layer" in caplog.text
    assert result.agreement > 0.9 and result.out.stat().st_size == graph.out.stat().st_size
    found = certmark.verify(result.out, result.key, queries_only=True, stop_early=True)
    assert found.recipients == ("Acme",) and list(by_kind(found)) == ["learnt"]
    with pytest.raises(InputError, match="--steps 0 needs none"):
        certmark.mark(graph.out, DATA["train"][0][:40], key=tmp_path / "other")
