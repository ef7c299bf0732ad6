import numpy as np
import pytest
from servers import HF, TF, V2, Reply, Server, v2_reply

import certmark
from certmark import InputError, RunError
from certmark.errors import CertmarkError
from certmark.models.endpoints import dispatch
from certmark.models.meter import Meter

COUNT = 400
# An image's first pixel is its number, and its class is that number modulo 4.
IMAGES = np.arange(COUNT, dtype=np.float32).reshape(-1, 1, 1, 1) * np.ones((1, 1, 2, 2), "f4")


@pytest.fixture(autouse=True)
def _short_backoff(monkeypatch):
    monkeypatch.setattr(dispatch, "_LONGEST_BACKOFF", 0.002)


def numbers(seen):
    return seen.tensor[:, 0, 0, 0].astype(int)


def picky(bad, refusal):
    def fault(seen):
        scores, hit = np.eye(4)[numbers(seen) % 4], np.isin(numbers(seen), list(bad))
        if hit.any():
            return refusal(scores, hit) if callable(refusal) else refusal
        return (
            v2_reply(scores)
            if seen.path.startswith(V2)
            else Reply({"predictions": [*map(list, scores)]})
        )

    return fault


def with_nan(scores, hit):
    return v2_reply(np.where(hit[:, None], np.nan, scores), binary=True)


def with_rows(blank):
    return lambda scores, hit: Reply(
        {"predictions": [blank if each else [*row] for row, each in zip(scores, hit, strict=True)]}
    )


def ask(backend, images=IMAGES):
    labels, refused, meter = [], [], Meter()

    def keep(rows, outputs):
        labels.extend(zip(range(len(images))[rows], outputs.argmax(1), strict=True))

    backend.ask(images, meter, keep, refused.append)
    assert all(label == images[row, 0, 0, 0] % 4 for row, label in labels)
    assert sorted([*dict(labels), *refused]) == [*range(len(images))]
    return sorted(refused), meter.sent


@pytest.mark.parametrize(
    ("path", "refusal"),
    [
        (V2, Reply({"error": "not sure enough"}, 422)),
        (V2, Reply("no", 400)),
        (V2, Reply("oops", 500)),
        (V2, Reply({"message": "Prediction failed"}, 503)),
        (V2, Reply(b"", 204)),
        (V2, Reply(b"")),
        (V2, Reply({"outputs": []})),
        (V2, with_nan),
        (TF, with_rows(None)),
        (TF, with_rows([])),
        (TF, with_rows([None] * 4)),
        (TF, Reply({"error": "not sure enough"})),
    ],
)
def test_only_the_refused_images_are_lost_and_little_is_paid_twice(path, refusal):
    bad = range(0, COUNT, 50)
    with Server(None, fault=picky(bad, refusal)) as server:
        refused, sent = ask(certmark.endpoint(server.url(path)).runtime)
        assert refused == [*bad] and sent == server.received < 1.35 * COUNT
        assert path == TF or server.seen[-1].binary
        with pytest.raises(CertmarkError):
            certmark.endpoint(server.url(path)).runtime.ask(IMAGES[1:], Meter(), lambda *_: None)


def test_a_server_that_refuses_most_images_is_still_read():
    bad = np.flatnonzero(np.random.default_rng(0).random(COUNT) < 0.8)
    with Server(None, fault=picky(bad, Reply("", 422))) as server:
        refused, sent = ask(certmark.endpoint(server.url()).runtime)
    assert refused == [*bad] and sent < 1.1 * COUNT


def test_a_lone_first_image_may_be_refused_and_json_is_still_found():
    answer = picky([0], Reply("", 422))
    with Server(None, fault=lambda seen: Reply("", 500) if seen.binary else answer(seen)) as server:
        backend = certmark.endpoint(server.url()).runtime
        assert ask(backend, IMAGES[:1])[0] == ask(backend, IMAGES[:9])[0] == [0]


def test_a_fixed_batch_is_halved():
    metadata = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [16, 1, 2, 2]}]}
    with Server(None, metadata, picky([21], Reply("", 422))) as server:
        assert ask(certmark.endpoint(server.url()).runtime, IMAGES[:32]) == ([21], 16 * (2 + 2 * 4))


def test_an_outage_that_passes_loses_no_image():
    answer = picky([], None)
    with Server(None) as server:
        server.fault = lambda seen: Reply("", 500) if 5 < seen.number < 20 else answer(seen)
        assert ask(certmark.endpoint(server.url()).runtime)[0] == []


@pytest.mark.parametrize(
    ("reply", "error", "words", "most"),
    [
        (Reply({"error": "wrong shape"}, 400), InputError, "in a row.*wrong shape.*--input-", 40),
        (Reply("oops", 500), RunError, "refused 20 images in a row: HTTP 500", 40),
        (Reply(b""), RunError, "refused 20 images in a row.*empty", 40),
        (Reply("who?", 401), InputError, "--token-env", 1),
        (Reply("down", 503), RunError, "HTTP 503", 11),
        (v2_reply(np.eye(4)[:2]), RunError, "was sent 1 images", 1),
    ],
)
@pytest.mark.parametrize("at_once", [1, COUNT])
def test_a_server_that_answers_nothing_is_one_cheap_error(reply, error, words, most, at_once):
    with Server(None, fault=lambda seen: reply) as server, pytest.raises(error, match=words):
        backend = certmark.endpoint(server.url()).runtime
        for start in range(COUNT):
            ask(backend, IMAGES[start : start + at_once])
    assert server.received <= most


@pytest.mark.parametrize("status", [400, 500])
def test_a_server_that_stops_answering_has_refused_no_image(status):
    answer, refused = picky([], None), []
    with Server(None) as server, pytest.raises(RunError, match="in a row"):
        server.fault = lambda seen: Reply("quota", status) if seen.number > 4 else answer(seen)
        backend = certmark.endpoint(server.url(), concurrency=1).runtime
        backend.ask(IMAGES, Meter(), lambda *_: None, refused.append)
    assert refused == []


def test_an_api_may_leave_out_what_is_to_be_read():
    def fault(seen):
        return Reply({"top": "cat"} if seen.tensor.max() else {"message": "too dark"})

    kept, refused = [], []
    with Server(None, fault=fault) as server:
        backend = certmark.endpoint(server.url(HF), send="body", read="top").runtime
        batch = IMAGES[:3].transpose(0, 2, 3, 1)
        backend.ask(batch, Meter(), lambda rows, _: kept.append(rows.start), refused.append)
    assert (refused, sorted(kept), server.received) == ([0], [1, 2], 3)
