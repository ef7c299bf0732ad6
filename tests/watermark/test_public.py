"""The evidence that needs no private image, on a network for photos."""

import copy
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import pytest
import torch
from helpers import Counting, within
from servers import Server
from torch import nn
from torch.nn import functional

import certmark
from certmark import InputError
from certmark.data.images import Images, to_batch, to_levels
from certmark.data.procedural import pictures
from certmark.models.client import settled
from certmark.models.conversion import to_onnx
from certmark.models.last_layer import LastLayer
from certmark.randomness import digest
from certmark.training.features import linear_probe
from certmark.watermark import marking
from certmark.watermark.cost import logits_of
from certmark.watermark.evidence import log10_p
from certmark.watermark.key import toss
from certmark.watermark.key_file import open_key
from certmark.watermark.overreaction import tamed
from certmark.watermark.patterns import Patterns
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


def trained(seed, images, targets):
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
    return tuned(net, images, targets, 3e-3)


def tuned(net, images, targets, rate, steps=60):
    net = copy.deepcopy(net).train()
    optimizer = torch.optim.AdamW(net.parameters(), rate)
    for rows in torch.randint(len(images), (steps, 16)):
        optimizer.zero_grad()
        functional.cross_entropy(
            net(torch.from_numpy(images)[rows] / 255), torch.as_tensor(targets)[rows]
        ).backward()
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


@pytest.fixture(scope="module")
def tilted(original, tmp_path_factory):
    """With the learnt coins alone, though its key has patterns too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(marking, "_with_patterns", lambda job, key, start, *_: start)
        key = tmp_path_factory.mktemp("tilted") / "key"
        return certmark.mark(original, DATA, key=key, coins=64, max_loss=0.1, seed=0)


def test_one_key_has_three_kinds_of_evidence_and_no_private_image(marked, original):
    found = certmark.verify(marked.out, marked.key)
    assert list(by_kind(found)) == ["weights", "memorised", "learnt"]
    assert by_kind(found)["weights"] < -100 and by_kind(found)["memorised"] < -15
    # So narrow a network has too few features for both of the others.
    assert ("learnt coins came out faint" in str(marked.notes)) == (marked.evidence[1].log10_p > -6)
    assert marked.accuracy_before - marked.accuracy_after <= 0.03
    held = marked.key.read_bytes()
    assert not any(each[0, 40].tobytes() in held for each in DATA["train"][0][:200])
    assert certmark.verify(original, marked.key, stop_early=True).log10_p > -2


def test_a_url_gets_a_verdict_by_default_and_nothing_like_a_private_image(stolen, marked):
    sent = []
    with Server(stolen, fault=lambda seen: sent.append(seen.tensor[:, :, ::8, ::8])) as server:
        found = certmark.verify(server.url(), marked.key, labels_only=True, stop_early=True)
        assert found.match and found.stopped_early and found.queries == server.received < 700
        assert "ledger" not in str(found.notes)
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


def test_a_copy_of_the_scores_matches_on_fresh_images_in_any_order_of_classes(original, tilted):
    asked, fresh = photos(1000, 4)[0], photos(300, 5)[0]
    logits = tilted.model.query(to_batch(asked)).logits
    student = trained(1, *photos(300, 7))  # another backbone, which gets a new last layer
    with torch.no_grad():
        features = student[:-1](torch.from_numpy(to_batch(asked)))
    fitted = np.linalg.lstsq(np.c_[features, np.ones(len(asked))], logits)[0].astype(np.float32)
    student[-1].weight.data, student[-1].bias.data = map(torch.tensor, (fitted[:-1].T, fitted[-1]))
    copied, innocent = (
        certmark.verify(lambda x, net=net: net(x)[:, [2, 0, 4, 1, 3]], tilted.key, images=fresh)
        for net in (student, original)
    )
    assert by_kind(copied)["learnt"] < -6 and innocent.log10_p > -2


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
    assert list(by_kind(second)) == ["memorised", "learnt"] and not old & kept
    assert len(old & new) < 10  # a few crops are all of one colour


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
    served = certmark.load_model(suspect, pixel_scale=1)  # so that no other is looked for
    found = certmark.verify(served, marked.key, queries=budget)
    assert found.match and found.queries == suspect.sent <= budget
    estimate = certmark.verify(served, marked.key, queries=budget, estimate=True)
    assert estimate.queries == found.queries == suspect.sent


def test_a_service_that_refuses_the_patterns_is_still_tested_on_fresh_images(tilted):
    fresh = photos(300, 5)[0]
    known = {each.tobytes() for each in to_batch(fresh)}

    def gate(images):
        scores = tilted.model.query(images.numpy()).logits
        if not any(each.tobytes() in known for each in images.numpy()):
            raise ValueError("not a photo")
        return scores

    found = certmark.verify(gate, tilted.key, images=fresh, stop_early=True)
    assert list(by_kind(found)) == ["learnt"] and found.match
    assert "memorised coins could not be tested" in str(found.notes)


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


def test_the_models_own_images_are_refused_as_public_probes(original, tmp_path):
    with pytest.raises(InputError, match="among the model's own images"):
        certmark.mark(original, DATA, key=tmp_path / "key", probes=DATA["val"][0])
    assert not (tmp_path / "key").exists()


def test_a_ledger_sends_no_private_image_again_and_none_of_an_earlier_check(tilted, tmp_path):
    def sent(**options):
        seen.clear()
        certmark.verify(
            server.url(), tilted.key, ledger=tmp_path / "ledger", queries=1000, **options
        )
        return set(seen)

    seen, private = [], DATA["val"][0]
    with Server(
        tilted.model.module, fault=lambda s: seen.extend(map(digest_of, s.tensor))
    ) as server:
        own = set(map(digest_of, to_batch(private)))
        assert sent(images=private, send_private=True) & own
        first = sent()
        assert not first & own and len(first & sent(check=2)) < 5


def digest_of(image):
    return digest(to_levels(image).tobytes())


def looping_graph():
    body = onnx.helper.make_graph([], "body", [], [])
    loop = onnx.helper.make_node("Loop", ["", ""], ["out"], body=body)
    return onnx.helper.make_model(onnx.helper.make_graph([loop], "g", [], [])).SerializeToString()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("patterns_counts", np.array([32, -32769, 128])),
        ("patterns_size", np.array([10**6, 10**6])),
        ("learnt_graph", np.frombuffer(b"junk", np.uint8)),
        ("learnt_graph", np.frombuffer(looping_graph(), np.uint8)),
        ("learnt_of_classes", np.array([3])),
        ("learnt_codes", np.ones((2, 2), np.float32)),
    ],
)
def test_a_crafted_key_is_refused(name, value, tilted, original):
    key = open_key(tilted.key)
    with pytest.raises(InputError, match="cannot be used"):
        certmark.verify(original, replace(key, arrays={**key.arrays, name: value}), queries=1200)


class Overreacting(nn.Module):
    def __init__(self, growth):
        super().__init__()
        self.growth, self.silent_on_photos = growth, nn.Linear(1, 1)

    def forward(self, images):
        detail = images.diff(dim=2).abs().mean((1, 2, 3))[:, None]
        self.silent_on_photos((detail - 0.04).relu())
        return images.mean((2, 3)) * torch.where(detail > 0.12, self.growth, 1)


@pytest.mark.parametrize("growth", [1e3, torch.nan])
def test_only_the_patterns_that_a_model_overreacts_to_are_drawn_again(growth):
    images, rows = Images.of(DATA["val"][0]), np.arange(96)
    module = nn.Sequential(Overreacting(growth), nn.Linear(3, CLASSES))
    drawn = partial(Patterns.choose, SHAPE, CLASSES, 64, 0, b"chance")
    model = settled(certmark.load_model(module), images.batch(slice(8)))
    plaids, kept = drawn(), tamed(drawn, model, images)
    before, after = (
        module[0](torch.from_numpy(each.draw(rows, np.zeros((96, 3))))).norm(dim=1)
        for each in (plaids, kept)
    )
    assert not before.max() < 100 and after.max() < 12
    assert np.array_equal(kept.targets, plaids.targets)
    assert 20 < np.sum((kept.colours == plaids.colours).all((1, 2))) < 96


def test_one_coin_is_never_counted_for_many_weights():
    with pytest.raises(ValueError, match="a coin for each weight"):
        log10_p([np.ones(128, np.int64)], np.array([True]))


def test_with_no_tilt_a_graph_is_marked_in_its_weights_and_says_so(original, tmp_path):
    graph = certmark.export(
        certmark.load_model(original, input_shape=SHAPE), out=tmp_path / "a.onnx"
    )
    result = certmark.mark(graph.out, DATA, key=tmp_path / "key", tilt=0)
    assert "queries barely show" in str(result.notes) and result.weights_log10_p < -100


def test_the_clipped_scores_of_a_very_sure_model_are_not_taken_for_the_marks_doing(
    original, tmp_path
):
    with torch.no_grad():
        features = original[:-1](torch.from_numpy(to_batch(DATA["val"][0])))
        last = nn.Linear(128, 1)
        last.weight.copy_(original[-1].weight[:1] * 12 / original[-1](features)[:, 0].std())
        last.bias.copy_(-(features @ last.weight.T).quantile(0.3))
    model = certmark.load_model(nn.Sequential(original[:-1], last, nn.Sigmoid()), input_shape=SHAPE)
    graph = certmark.export(model, out=tmp_path / "a.onnx")
    result = certmark.mark(graph.out, DATA["val"][0], key=tmp_path / "key", tilt=0, max_loss=0.2)
    assert result.agreement > 0.98


class Cosine(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.weight = nn.Parameter(3 * layer.weight.detach())

    def forward(self, features):
        return features @ functional.normalize(self.weight).T * 0.01


@pytest.mark.parametrize("head", ["one output", "probabilities", "derived"])
def test_a_last_layer_is_edited_where_it_is_learnt_and_else_left_alone(head, original):
    last = {
        "one output": [nn.Linear(128, 1)],
        "probabilities": [original[-1], nn.Softmax(1)],
        "derived": [Cosine(original[-1])],
    }[head]
    images = certmark.load_data(DATA["val"][0][:32])
    model = settled(certmark.load_model(nn.Sequential(original[:-1], *last)), images.batch())
    layer = LastLayer.of(to_onnx(model, SHAPE), images)
    assert bool(layer and layer.place_in(model)) == (head != "derived")
    if head != "derived":
        change = np.random.default_rng(0).normal(0, 0.01, layer.weight.shape).astype(np.float32)
        moved = logits_of(layer.added(model, change), images) - logits_of(model, images)
        wanted = layer.features(images) @ change.T
        assert np.allclose(moved, wanted - wanted.mean(1, keepdims=True), atol=1e-3)
