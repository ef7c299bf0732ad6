"""Any ordinary way of returning an answer is read rightly, or refused."""

from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import floats, task
from servers import Reply, Server
from torch import nn

import certmark
from certmark import InputError, load_model
from certmark.models.answers import REFUSED
from certmark.models.client import Client

IMAGES, LABELS = task(60, seed=3)
BATCH = floats(IMAGES).numpy()
NAMES = np.array(["ant", "bee", "cat", "dog"])
Pair = namedtuple("Pair", "features logits")


@dataclass
class Output:
    loss: object
    logits: torch.Tensor


class Returning(nn.Module):
    def __init__(self, net, pack):
        super().__init__()
        self.net, self.pack, self.other = net, pack, nn.Linear(96, 4)

    def forward(self, images):
        net = self.net
        features = net.hidden(net.norm(net.conv(images)).relu().flatten(1)).relu()
        return self.pack(features, net.head(features), self.other)


def top(scores, count=3):
    return scores.topk(count).indices


PACKED = {
    "features first": lambda f, y, _: (f, y),
    "features last": lambda f, y, _: [y, f],
    "named": lambda f, y, _: Pair(f, y),
    "dict": lambda f, y, _: {"embedding": f, "out": y},
    "dataclass": lambda f, y, _: Output(y.sum(), y),
    "and probabilities": lambda f, y, _: (y.softmax(1), y),
    "and labels": lambda f, y, _: (y.argmax(1), y),
    "and a map": lambda f, y, _: (f.view(-1, 6, 4, 4), y, None),
    "class and confidence": lambda f, y, _: y.softmax(1).max(1),
    "best numbers": lambda f, y, _: top(y),
    "best numbers as floats": lambda f, y, _: top(y).float(),
    "one-hot": lambda f, y, _: nn.functional.one_hot(y.argmax(1), 4),
    "bytes": lambda f, y, _: (y.softmax(1) * 255).byte(),
    "a list of rows": lambda f, y, _: list(y),
}


@pytest.mark.parametrize("kind", PACKED)
def test_the_answer_is_found(owner, kind):
    expected = owner.module(torch.tensor(BATCH)).argmax(1).tolist()
    assert (
        load_model(Returning(owner.module, PACKED[kind])).query(BATCH).labels.tolist() == expected
    )


def test_the_chosen_output_is_also_the_one_that_is_exported_and_trained(owner, data):
    model = Returning(owner.module, PACKED["features first"])
    result = certmark.certify(model, (IMAGES[:4], LABELS[:4]), noise="gaussian:0.05", draws=50)
    assert result.certified_accuracy[0].accuracy == 1 and "ONNX" in result.classifier.runtime
    assert certmark.harden(model, "gaussian:0.1", via="weights", data=data, epochs=1).accuracy > 0.9


def test_between_two_heads_the_user_chooses(owner, cli):
    model = Returning(owner.module, lambda f, y, other: (other(f), y))
    with pytest.raises(InputError, match=r"'0', '1'.*--output-name"):
        certmark.inspect(model, (IMAGES, LABELS))
    assert certmark.inspect(load_model(model, output_name="1"), (IMAGES, LABELS)).accuracy > 0.9
    with pytest.raises(InputError, match="no output '7'"):
        certmark.inspect(load_model(model, output_name="7"), IMAGES)


@pytest.mark.parametrize(
    ("table", "options", "labels"),
    [
        (np.uint8([3, 200, 131]), {"outputs": "logits", "threshold": 128}, [0, 1, 1]),
        (np.array([[1, 0], [0, 1], [1, 0]]), {"outputs": "labels"}, [1, 0, 1]),
        (np.array([[200, 30, 9], [4, 180, 77], [1, 2, 250]]), {"outputs": "logits"}, [0, 1, 2]),
    ],
)
def test_whole_numbers_that_could_mean_two_things_are_not_guessed_at(table, options, labels):
    with pytest.raises(InputError, match="classes or quantised scores; give --outputs"):
        load_model(lambda _: table).query(BATCH[:3])
    assert load_model(lambda _: table, **options).query(BATCH[:3]).labels.tolist() == labels


def test_a_server_that_gives_its_best_class_numbers(owner):
    def best(seen):
        numbers = top(owner.module(torch.tensor(seen.tensor)))
        output = {"name": "y", "datatype": "INT64", "shape": [*numbers.shape]}
        return Reply({"outputs": [output | {"data": numbers.flatten().tolist()}]})

    with Server(None, fault=best) as server:
        result = certmark.inspect(server.url(), (IMAGES, LABELS))
    assert result.accuracy > 0.9 and result.outputs == "labels"


@pytest.mark.parametrize(
    "form",
    [
        lambda names: names,
        lambda names: names.tolist(),
        lambda names: [[each, "ant"] for each in names],
        lambda names: [{"label": each, "score": 0.9} for each in names],
        lambda names: [[("n0", each, 0.9), ("n1", each, 0.01)] for each in names],
    ],
)
def test_a_function_may_name_its_classes_as_the_data_does(owner, form):
    def named(images):
        return form(NAMES[owner.module(images).argmax(1).numpy()])

    assert certmark.inspect(named, (IMAGES, NAMES[LABELS])).accuracy > 0.9
    run = {"noise": "gaussian:0.02", "draws": 50, "limit": 4}
    result = certmark.certify(named, (IMAGES, NAMES[LABELS]), **run)
    assert result.certified_accuracy[0].accuracy == 1
    assert result.classifier.spec.class_names == tuple(NAMES)


def test_a_name_that_two_classes_share_keeps_its_best_score_and_is_never_scored():
    row = [{"label": n, "score": s} for n, s in (("crane", 0.6), ("ant", 0.3), ("crane", 0.1))]
    model = load_model(lambda x: [row] * len(x), classes=["ant", "crane", "bee", "crane"])
    assert model.query(BATCH[:1]).labels == [1]
    assert certmark.inspect(model, (IMAGES[:2], [0, 2])).accuracy == 0
    with pytest.raises(InputError, match="two classes that are called 'crane'"):
        certmark.inspect(model, (IMAGES[:2], [0, 3]))


@pytest.mark.parametrize("how", ["nan", "error"])
def test_a_suspect_may_refuse_some_images_and_no_other_model_may(owner, how):
    def choosy(images):
        refuses = images[:, 0, 0, 0] > 0.75
        if how == "error" and refuses.any():
            raise ValueError("not confident")
        return owner.module(images).masked_fill(refuses[:, None], torch.nan)

    answers = Client(load_model(choosy), lenient=True).query(BATCH)
    refused = BATCH[:, 0, 0, 0] > 0.75
    assert 0 < refused.sum() < 30 and np.array_equal(answers.labels == REFUSED, refused)
    assert np.array_equal(
        answers.labels[~refused], load_model(choosy).query(BATCH[~refused]).labels
    )
    assert np.isfinite(answers.logits).all()
    with pytest.raises(certmark.CertmarkError):
        load_model(choosy).query(BATCH)


def test_a_model_is_not_changed_by_being_asked(owner):
    model = load_model(owner.module)
    before = dict(vars(model))
    certmark.inspect(model, IMAGES), model.query(BATCH)
    assert vars(model) == before
