import gzip
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import floats, task
from servers import HF, NAMES, TF, V2, Reply, Server, v2_reply

import certmark
from certmark import InputError, RunError
from certmark.data.images import Images
from certmark.models import endpoints
from certmark.models.answers import Answers
from certmark.models.client import Client

IMAGES = floats(task(21)[0]).numpy()


def from_nhwc(images):
    return images.transpose(0, 3, 1, 2)


def with_channel(images):
    return images.reshape(-1, 1, 12, 12)


def v2_metadata(shape, datatype="FP32"):
    return {"name": "net", "inputs": [{"name": "pixels", "datatype": datatype, "shape": shape}]}


def tf_metadata(shape, dtype="DT_FLOAT"):
    declared = {"dtype": dtype, "tensor_shape": {"dim": [{"size": str(side)} for side in shape]}}
    signatures = {"serving_default": {"inputs": {"x": declared}}}
    return {"metadata": {"signature_def": {"signature_def": signatures}}}


@pytest.mark.parametrize(
    ("path", "metadata", "to_images", "shape"),
    [
        (V2, None, None, None),
        (V2 + "/infer", {"name": "net", "inputs": []}, None, None),
        (V2 + "/versions/3/", v2_metadata([-1, 1, 12, 12]), None, (1, 12, 12)),
        (V2, v2_metadata([-1, 12, 12, 1], "UINT8"), from_nhwc, (1, 12, 12)),
        (V2, v2_metadata([1, 1, 12, 12]), None, (1, 12, 12)),
        (V2, v2_metadata([4, 1, -1, -1]), None, None),
        (V2, v2_metadata([12, 12, 1]), with_channel, (1, 12, 12)),
        (V2, v2_metadata([-1, 12, 12]), with_channel, (1, 12, 12)),
        (V2, v2_metadata([-1, 144]), with_channel, None),
        (V2, v2_metadata([-1, 1], "BYTES"), None, None),
        (V2, v2_metadata([-1, -1], "UINT8"), None, None),
        (V2, v2_metadata([-1], "UINT8"), None, None),
        (TF + ":predict", None, from_nhwc, None),
        (TF + "/labels/stable", tf_metadata([-1, 12, 12, 1]), from_nhwc, (1, 12, 12)),
        (TF, tf_metadata([-1], "DT_STRING"), None, None),
    ],
)
def test_every_declared_input_gives_the_modules_answers(owner, path, metadata, to_images, shape):
    with Server(owner.module, metadata, to_images=to_images) as server:
        model = certmark.load_model(server.url(path))
        assert server.seen == [] and model.spec.input_shape == shape
        answers = (client := Client(model)).query(IMAGES)
    expected = certmark.load_model(owner.module).query(IMAGES)
    assert np.array_equal(answers.labels, expected.labels)
    assert np.allclose(answers.logits, expected.logits, atol=1e-4)
    root = path.rstrip("/").removesuffix("/infer").removesuffix(":predict")
    ends = ("", "/infer") if path.startswith(V2) else ("/metadata", ":predict")
    assert (server.gets, {each.path for each in server.seen}) == (
        [root + ends[0]],
        {root + ends[1]},
    )
    if metadata != v2_metadata([12, 12, 1]):  # which the server counts by its rows
        assert client.queries == server.received


@pytest.mark.parametrize("status", [400, 415, 422, 500])
def test_json_is_used_where_binary_tensors_fail(owner, status):
    with Server(owner.module, fault=lambda seen: seen.binary and Reply("no", status)) as server:
        model = Client(certmark.endpoint(server.url()))
        model.query(IMAGES)
    assert sorted(server.answered) == sorted(image.tobytes() for image in IMAGES)
    assert model.queries == server.received <= len(IMAGES) + 2


@pytest.mark.parametrize("wants", ["image/png", "application/json"])
def test_hugging_face_gets_clipped_pictures_and_gives_names(owner, wants):
    noisy = np.rint(IMAGES * 400 - 70) / np.float32(255)
    with Server(owner.module) as server:
        server.fault = lambda seen: seen.headers["content-type"] != wants and Reply("no", 415)
        model = certmark.load_model(server.url(HF), classes=NAMES[::-1])
        labels = model.query(noisy).labels
        sent = server.received
        with pytest.raises(InputError, match="takes 8-bit images"):
            certmark.load_model(model, mean=[0.5]).query(noisy)
        assert server.received == sent <= len(IMAGES) + 3
        with pytest.raises(InputError, match="list all of them in --classes"):
            certmark.load_model(server.url(HF)).query(noisy)
    assert model.spec.clip == (0, 1)
    assert np.array_equal(3 - labels, owner.module(torch.tensor(noisy).clip(0, 1)).argmax(1))


@pytest.mark.parametrize(
    ("send", "shape", "dtype"),
    [
        ("float64:-1,144", (144,), np.float64),
        ("UINT8:[-1, 12, 12]", (12, 12), np.uint8),
        ("fp16", (1, 12, 12), np.float16),
        ("file", (1, 12, 12), np.uint8),
    ],
)
def test_without_metadata_the_user_says_what_to_send(owner, send, shape, dtype):
    with Server(owner.module, to_images=with_channel) as server:
        labels = certmark.endpoint(server.url(), send=send).query(IMAGES).labels
    assert {(each.tensor.shape[1:], each.tensor.dtype.type) for each in server.seen} == {
        (shape, dtype)
    }
    assert np.array_equal(labels, owner.module(torch.tensor(IMAGES)).argmax(1))


def test_the_output_is_asked_for_by_name(owner):
    with Server(owner.module, fault=lambda seen: seen.binary and Reply("", 400)) as server:
        certmark.endpoint(server.url(), output_name="y").query(IMAGES[:1])
    assert [b'"outputs":[{"name":"y"}]' in each.body for each in server.seen] == [True, True]


def test_the_complaint_about_the_input_outlasts_a_format_that_is_not_understood():
    def fault(seen):
        return Reply("Internal", 500) if seen.binary else Reply({"error": "wrong shape"}, 400)

    useful = "times: HTTP 400: wrong shape.*--input-shape"
    with Server(None, fault=fault) as server, pytest.raises(InputError, match=useful):
        certmark.endpoint(server.url(), retries=3).query(IMAGES)


def test_passing_errors_do_not_cost_the_one_format_that_works(owner):
    def fault(seen):
        if seen.headers["content-type"] != "image/png":
            return Reply("no", 415)
        return seen.number < 2 and Reply("oops", 500)

    with Server(owner.module, fault=fault) as server:
        result = certmark.inspect(server.url(HF), IMAGES)
    assert (result.classes, result.class_names, result.queries) == (None, NAMES, len(IMAGES) + 3)


def test_columns_grow_as_names_appear_also_through_the_ledger(owner, tmp_path):
    def ask(images):
        client = Client(certmark.load_model(server.url(HF)), 100, lenient=True)
        with client.keeping(tmp_path / "ledger"):
            client.follow("plan")
            parts = [client.query(images[at : at + 1]) for at in range(len(images))]
        return client.decoder, client.decoder.in_name_order(Answers.join(parts))

    with Server(owner.module, top=1) as server:
        listed = certmark.load_model(server.url(HF), classes=NAMES).query(IMAGES)
        early, _ = ask(IMAGES[:1])
        late, answers = ask(IMAGES)
        free = Client(certmark.load_model(server.url(HF)), lenient=True)
        streamed = free.decoder.in_name_order(free.answers(Images.of(IMAGES)))
    assert len(early.names) == 1 and sorted(late.names) == list(NAMES)
    for each in answers, streamed:
        assert np.array_equal(each.labels, listed.labels)
        assert np.array_equal(each.logits, listed.logits)


def tensor(name, datatype, data):
    return {"name": name, "datatype": datatype, "shape": list(np.shape(data)), "data": data}


SCORES = tensor("y", "FP32", [[0.1, 0.2, 0.6, 0.1]])
FEATURES = tensor("features", "FP32", [[9.0, 0, 0, 0]])
TOP = tensor("top", "FP32", [[0.6, 0.2]])


@pytest.mark.parametrize(
    ("path", "content"),
    [
        (V2, {"outputs": [tensor("class", "INT64", [2])]}),
        (V2, {"outputs": [tensor("class", "BYTES", ["cat"])]}),
        (V2, {"outputs": [tensor("class", "INT64", [1]), SCORES]}),
        (V2, {"outputs": [tensor("class", "INT64", [2]), tensor("sure", "FP32", [0.4])]}),
        (V2, {"outputs": [FEATURES, SCORES | {"name": "logits"}]}),
        (V2, {"outputs": [tensor("classes", "INT32", [[2, 1]]), TOP]}),
        (V2, {"outputs": [TOP, tensor("classes", "BYTES", [["cat", "bee"]])]}),
        (TF, {"predictions": [{"classes": 1, "probabilities": [0.1, 0.2, 0.6, 0.1]}]}),
        (TF, {"predictions": ["cat"]}),
        (TF, {"predictions": [{"cat": 0.6, "ant": 0.3}]}),
        (TF, {"predictions": [[{"label": "ant", "score": 0.3}, {"label": "cat", "score": 0.6}]]}),
        (TF, {"predictions": {"features": [[9.0, 0, 0]], "logits": [[0.1, 0.2, 0.6, 0.1]]}}),
        (HF, [[{"label": n, "score": s} for n, s in [("cat", 0.6), ("ant", 0.3), ("cat", 0.1)]]]),
    ],
)
def test_the_answer_is_found_among_the_outputs(path, content):
    with Server(None, fault=lambda seen: Reply(content)) as server:
        assert certmark.load_model(server.url(path), classes=NAMES).query(IMAGES[:1]).labels == [2]


def test_unclear_inputs_and_outputs_are_named_by_the_user():
    metadata = {"inputs": [*v2_metadata([-1, 1, 12, 12])["inputs"], tensor("mask", "FP32", [1])]}
    with Server(
        None, metadata, lambda seen: Reply({"outputs": [FEATURES | {"name": "x"}, SCORES]})
    ) as server:
        with pytest.raises(InputError, match=r"'pixels', 'mask'.*--input-name"):
            certmark.endpoint(server.url())
        model = certmark.endpoint(server.url(), input_name="pixels")
        with pytest.raises(InputError, match=r"takes 1×12×12.*1×6×12"):
            model.query(IMAGES[:, :, :6])
        assert server.received == 0
        with pytest.raises(InputError, match=r"'x', 'y'.*--output-name"):
            model.query(IMAGES[:1])
        model = certmark.endpoint(server.url(), input_name="pixels", output_name="y")
        assert model.query(IMAGES[:1]).labels == [2]


TWO_ROWS = np.eye(4, dtype=np.float32)[:2]
GOOD = json.dumps(v2_reply(TWO_ROWS).content).encode()
BINARY = v2_reply(TWO_ROWS, binary=True)


@pytest.mark.parametrize(
    ("path", "reply"),
    [
        (V2, v2_reply(TWO_ROWS[:1])),
        (V2, v2_reply(np.eye(4)[:3])),
        (V2, v2_reply(np.eye(5)[:2])),
        (V2, v2_reply(TWO_ROWS * np.nan)),
        (V2, v2_reply(TWO_ROWS * np.nan, binary=True)),
        (V2, v2_reply(TWO_ROWS - np.inf)),
        (V2, replace(BINARY, content=BINARY.content[:-4])),
        (V2, replace(BINARY, content=BINARY.content + b"more")),
        (V2, Reply(GOOD[:-5])),
        (V2, Reply(GOOD.replace(b"1.0", b"null"))),
        (V2, Reply(GOOD.replace(b"1.0", b'"1"'))),
        (V2, Reply(GOOD.replace(b"1.0, ", b"", 1))),
        (V2, Reply(b"[" * 100_000)),
        (V2, Reply(b"<html>Log in</html>")),
        (V2, Reply(b"", 204)),
        (V2, Reply({"outputs": []})),
        (V2, Reply({"error": "but with status 200"})),
        (V2, Reply(GOOD, headers={"Content-Encoding": "br"})),
        (V2, v2_reply(TWO_ROWS, model_version="2")),
        (TF, Reply({"predictions": [[1, 0, 0, 0]]})),
        (TF, Reply({"predictions": [[1, 0, 0, 0], [1, 0]]})),
        (TF, Reply({"predictions": [[1, 0, 0, 0], [np.nan] * 4]})),
        (TF, Reply({"predictions": [{"y": [1, 0, 0, 0]}, {}]})),
        (HF, Reply([])),
        (HF, Reply({"error": "loading"})),
        (HF, Reply([{"label": "cat"}, {"label": "ant"}])),
        (HF, Reply([{"label": "cat", "score": np.nan}, {"label": "ant", "score": 0.1}])),
    ],
)
def test_a_bad_reply_is_an_error(path, reply):
    first = {
        V2: v2_reply(TWO_ROWS[:1], model_version="1"),
        TF: Reply({"predictions": [[1, 0, 0, 0]]}),
        HF: Reply([{"label": "cat", "score": 1}]),
    }
    with Server(None, fault=lambda seen: reply if seen.number else first[path]) as server:
        model = Client(certmark.load_model(server.url(path), classes=NAMES))
        model.query(IMAGES[:1])
        with pytest.raises(RunError):
            model.query(IMAGES[:2])


def test_replies_are_limited_in_size_packed_or_not(monkeypatch):
    monkeypatch.setattr(endpoints, "MOST_REPLY_BYTES", 2**20)
    small = json.dumps(v2_reply(TWO_ROWS[1:]).content).encode()
    large, packed = small + b" " * 2**20, {"Content-Encoding": "gzip"}
    with Server(None, fault=lambda seen: reply) as server:
        model, reply = certmark.endpoint(server.url()), Reply(gzip.compress(small), 200, packed)
        assert model.query(IMAGES[:1]).labels == [1]
        for reply in Reply(large), Reply(gzip.compress(large), 200, packed):  # noqa: B007
            with pytest.raises(RunError, match="over the limit of 1 MiB"):
                model.query(IMAGES[:1])
