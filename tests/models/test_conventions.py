"""`inspect` names preprocessing that does clearly better, and only then."""

import numpy as np
import pytest
import torch
from helpers import Counting, within
from PIL import Image
from servers import Reply, Server

import certmark
from certmark import InputError, load_model

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PATTERNS = np.random.default_rng(0).integers(256, size=(6, 3, 8, 8), dtype=np.uint8)
LABELS = np.arange(300) % 6
DATA = PATTERNS[LABELS], LABELS


def taking(**options):
    """It knows the patterns as these options prepare them, and calls all else class 0."""
    known = load_model(len, **options).spec.prepare(torch.tensor(PATTERNS / 255).float())

    def model(images):
        distances = (images[:, None] - known).abs().mean((2, 3, 4))
        return (distances < 0.05 * known.std()) * 9.0 - torch.arange(6)

    return model


@pytest.mark.parametrize(
    "options",
    [
        {"pixel_scale": 255},
        {"channels": "bgr"},
        {"mean": MEAN, "std": STD},
        {"pixel_scale": 255, "mean": (123.68, 116.779, 103.939), "channels": "bgr"},
    ],
)
def test_forgotten_options_are_named_and_the_accuracy_stays_that_of_the_given(options):
    result = certmark.inspect(taking(**options), DATA)
    assert result.better_options == options and round(300 * result.accuracy) == 50
    assert "to 100.0%" in result.notes[0]
    mended = certmark.inspect(load_model(taking(**options), **options), DATA)
    assert (mended.accuracy, mended.better_options, mended.notes) == (1, None, ())


def test_options_that_were_given_in_error_are_undone():
    result = certmark.inspect(load_model(taking(), mean=MEAN, std=STD), DATA)
    assert "--mean 0 --std 1 " in result.notes[0]


def test_a_missing_crop_is_named(tmp_path):
    for number, label in enumerate(LABELS[:120]):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        margin = 0 if number % 5 < 2 else 4  # on the square ones, the colours alone are wrong
        wide = np.pad(PATTERNS[label].transpose(1, 2, 0), ((0, 0), (margin, margin), (0, 0)))
        Image.fromarray(wide).save(tmp_path / str(label) / f"{number}.png")
    model = load_model(taking(channels="bgr"), input_shape=(3, 8, 8))
    assert certmark.inspect(model, tmp_path).better_options == {"channels": "bgr", "crop": 1}


def test_luck_is_seldom_named_and_costs_little():
    """Under every convention, the model is right about a random 70%."""
    random, labels = np.random.default_rng(0), np.arange(1000) % 2

    def model(images):
        truth = (images[:, 0, 0, 0] > images[:, 0, 0, 1]).numpy()
        return (truth ^ (random.random(len(images)) < 0.3)).astype(int)

    data, counted = (
        (np.uint8([[0, 255], [255, 0]])[labels][:, None, :, None].repeat(3, 3), labels),
        Counting(model),
    )
    named = sum(certmark.inspect(counted, data).better_options is not None for _ in range(40))
    assert within(named, 40, 0.01) and 40 * 1000 < counted.sent < 40 * 2200


def test_a_model_with_few_mistakes_is_asked_nothing_more():
    model = Counting(taking())
    certmark.inspect(model, (DATA[0], np.where(np.arange(300) < 5, 5, LABELS)))
    assert model.sent == 300


def test_a_url_is_asked_only_what_was_allowed():
    with Server(taking(channels="bgr")) as server:
        for queries, found in (None, None), (310, None), (1000, {"channels": "bgr"}):
            server.seen.clear()
            result = certmark.inspect(server.url(), DATA, queries=queries)
            assert result.queries == server.received <= (queries or 300)
            assert result.better_options == found
            assert ("--queries" in result.notes[-1]) == (found is None)
        server.fault = lambda seen: np.abs(seen.tensor).max() > 1 and Reply("range", 422)
        assert certmark.inspect(server.url(), DATA, queries=1000).better_options == found


def test_swapped_colours_are_not_taken_for_another_numbering():
    names = np.array(["blue", "green", "red"])
    colours = (255 * np.eye(3, dtype=np.uint8))[::-1, :, None, None].repeat(4, 2).repeat(4, 3)
    data = colours[LABELS % 3], names[LABELS % 3]
    result = certmark.inspect(lambda images: images.mean((2, 3)), data)
    assert result.better_options == {"channels": "bgr"}
    with pytest.raises(InputError, match="number its classes otherwise"):
        certmark.inspect(lambda images: images.mean((2, 3))[:, [1, 2, 0]], data)
