import json
from contextlib import suppress

import numpy as np
import pytest
import torch
from helpers import floats, task
from hypothesis import given
from hypothesis import strategies as st
from servers import NAMES, V2, Reply, Server

import certmark
from certmark import InputError, RunError
from certmark.errors import CertmarkError
from certmark.models.endpoints.replies import Reader
from certmark.models.endpoints.wire import Malformed
from certmark.models.outputs import answer_in, by_name, choose

IMAGES = floats(task(5)[0]).numpy()
API, TORCHSERVE = "/api/classify", "/predictions/net"
SCORES = [0.1, 0.2, 0.6, 0.1]


def opened(server, path=API, **options):
    return certmark.load_model(certmark.endpoint(server.url(path), **options), classes=NAMES)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"send": "body"}, b"\x89PNG"),
        ({"send": "multipart:photo"}, b'name="photo"; filename="image.png"'),
        ({"send": "json:photo"}, b'{"photo":"iVBOR'),
        ({"send": "json:photo"}, b'{"photo":"data:image/png;base64,iVBOR'),
        ({"send": "json:instances[0].image.b64"}, b'{"instances":[{"image":{"b64":"iVBOR'),
        ({"protocol": "http"}, b'name="file"'),
        ({"protocol": "http"}, b'{"image":"iVBOR'),
    ],
)
def test_a_picture_is_sent_as_the_api_wants_it(owner, options, wanted):
    with Server(owner.module) as server:
        server.fault = lambda seen: wanted not in seen.body and Reply({"detail": "missing"}, 422)
        model = opened(server, **options)
        labels = model.query(IMAGES).labels
    assert np.array_equal(labels, owner.module(torch.tensor(IMAGES)).argmax(1))
    assert model.runtime.takes_pictures and server.received <= len(IMAGES) + 2


@pytest.mark.parametrize(
    ("content", "read", "second"),
    [
        (2, None, None),
        ("cat", None, None),
        (["cat", "bee"], None, None),
        (["cat", 0.6], None, None),
        ([SCORES], None, "bee"),
        ({"ant": 0.1, "cat": 0.6, "bee": 0.2}, None, "bee"),
        ({"class_id": 2, "confidence": 0.6}, None, None),
        ({"className": "cat", "score": 0, "time": 12}, None, None),
        ({"prediction": "cat", "classes": NAMES}, None, None),
        ({"label": "cat", "data": {"seconds": 0.2, "load": 0.1}}, None, None),
        ({"success": True, "label": "cat", "probabilities": SCORES}, None, "bee"),
        ({"labels": ["cat", "bee"], "scores": [0.6, 0.2]}, None, "bee"),
        ({"top_indices": [2, 1], "probs": [0.6, 0.2]}, None, "bee"),
        ({"status": 200, "result": {"logits": [-1, 2, 6, 0]}}, None, "bee"),
        ([["bee", 0.2], ["cat", 0.6]], None, "bee"),
        ([[0.2, "bee"], [0.6, "cat"]], None, "bee"),
        ([[1, 0.2], [2, 0.6]], None, "bee"),
        ([[["n02", "bee", 0.2], ["n01", "cat", 0.6]]], None, "bee"),
        ([{"bee": 0.2}, {"cat": 0.6}], None, "bee"),
        (
            {"Labels": [{"Name": "bee", "Confidence": 20}, {"Name": "cat", "Confidence": 60}]},
            None,
            "bee",
        ),
        (
            {
                "predictions": [
                    {"tagName": n, "probability": p} for n, p in [("bee", 0.2), ("cat", 0.6)]
                ]
            },
            None,
            "bee",
        ),
        ({"a": {"b": [{"c": 2}]}}, "a.b[0].c", None),
        ({"a": {"bee": 3.5, "cat": 7, "ant": -2}}, "a", "bee"),
        (
            {"a": [{"k": "bee", "v": "0.2"}, {"k": "cat", "v": "0.6"}]},
            "a[].[k, to_number(v)]",
            "bee",
        ),
        (b"cat\n", "@", None),
    ],
)
def test_an_answer_is_read_in_the_usual_spellings(content, read, second):
    with Server(None, fault=lambda seen: Reply(content)) as server:
        answers = opened(server, protocol="http", read=read).query(IMAGES[:1])
    assert answers.labels == [2]
    assert second is None or NAMES[answers.logits[0].argsort()[-2]] == second


@pytest.mark.parametrize(
    ("content", "read", "shown"),
    [
        ({"a": {"b": [{"c": 2}] * 3}}, None, '{"a": {"b": [{"c": number}, 2 more]}}'),
        (
            {"label": "cat"},
            "lable",
            'finds nothing; give --read a JMESPath to the class or the scores in {"label": text}',
        ),
        ({"digit": 2, "milliseconds": 12}, None, '{"digit": number, "milliseconds": number}'),
        ({"result": "ok", "animal": "cat"}, None, '"animal": text'),
        ({"best": "cat", "classes": NAMES}, None, '"best": text'),
        ({"dog": 0.2}, None, "may not be classes"),
        ([{"dog": 0.2}], None, "may not be classes"),
        ({"is_cat": 1, "seconds": 0.3}, None, "may not be classes"),
        ([2, 0.6], None, "a class and its score"),
        (b"Invalid key", None, "--read @"),
    ],
)
def test_an_unclear_reply_is_refused_with_its_shape(content, read, shown):
    with (
        Server(None, fault=lambda seen: Reply(content)) as server,
        pytest.raises(RunError) as raised,
    ):
        opened(server, protocol="http", read=read).query(IMAGES)
    assert shown in str(raised.value) and server.received == 1


KEYS = st.sampled_from(["label", "scores", "predictions", "class_id", "cat", "result", "name"])
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | KEYS


@given(st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner)))
def test_any_json_is_one_answer_or_a_clear_error(content):
    with suppress(Malformed, CertmarkError):
        assert len(Reader(None).answer(content)) == 1
    with suppress(Malformed, CertmarkError):
        outputs = by_name(Reader(None).predictions({"predictions": [content] * 2}, 2), 2)
        assert len(answer_in(outputs, choose(outputs, 2, lambda: None), 2)) == 2


@pytest.mark.parametrize("content", [{"cat": 6.1, "dog": -2.0}, b"2", b"cat"])
def test_torchserve_is_recognised(content):
    with Server(None, fault=lambda seen: Reply(content)) as server:
        model = opened(server, TORCHSERVE + "/2.0")
        assert model.query(IMAGES[:1]).labels == [2] and model.runtime.name == "TorchServe"
    assert server.seen[0].body.startswith(b"\x89PNG") and server.gets == []


def test_a_class_may_be_called_label():
    (row,) = Reader(None).answer(json.loads('{"label": 0.25, "invoice": 0.75}'))
    assert row == {"label": 0.25, "invoice": 0.75}


def test_what_is_sent_and_read_is_part_of_the_models_name():
    with Server(None) as server:
        api, v2 = server.url(API), server.url(V2)
        assert certmark.endpoint(api).name == api
        assert certmark.endpoint(v2, output_name="y").name == f"{v2}, output y"
        choices = {}, {"send": "body"}, {"send": "json:a"}, {"read": "a"}, {"read": "b"}
        assert len({certmark.endpoint(api, **each).identity for each in choices}) == len(choices)
        assert certmark.endpoint(api, read="a").arguments == (api, "--read=a")


@pytest.mark.parametrize(
    ("path", "options", "words"),
    [
        (API, {"send": "form"}, "multipart:FIELD"),
        (API, {"send": "json:"}, "json:FIELD"),
        (API, {"read": "a["}, "no JMESPath"),
        (API, {"output_name": "y"}, "--read"),
        (V2, {"read": "a"}, "--output-name"),
        (V2, {"send": "body"}, "--protocol http"),
        (V2, {"send": "float32:-1,0"}, "float32:-1,784"),
    ],
)
def test_options_that_cannot_work_are_refused_at_once(path, options, words):
    with Server(None) as server, pytest.raises(InputError, match=words):
        certmark.endpoint(server.url(path), **options)
    assert server.seen == []
