import base64
import gzip
import io
import json
import queue
import random
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager

import httpx
import numpy as np
import pytest
import torch
from helpers import floats, half_space, task
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from servers import NAMES, Server

import certmark
from certmark import InputError
from certmark.serving import admission, listening

INFER = "/v2/models/model/infer"
PIXELS, LABELS = task(6)
IMAGES = floats(PIXELS).numpy()
GREY = np.full((1, 1, 12, 12), 128, np.uint8)


@pytest.fixture(autouse=True)
def _no_token(monkeypatch):
    monkeypatch.delenv("CERTMARK_SERVE_TOKEN", raising=False)


@contextmanager
def serving(model, noise="gaussian:0.25", stop=None, classes=None, side=12, **options):
    started, stop = queue.Queue(), stop or threading.Event()
    # As a function, a module is not exported, which takes seconds.
    model = model.forward if isinstance(model, torch.nn.Module) else model
    model = certmark.load_model(model, input_shape=(1, side, side), classes=classes)
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(
            certmark.serve, model, port=0, noise=noise, ready=started.put, stop=stop, **options
        )
        job.add_done_callback(started.put)
        try:
            first = started.get(timeout=120)
            url = (job.result() if first is job else first).url
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                yield client
        finally:
            stop.set()
        job.result()


@pytest.fixture(scope="module")
def client(owner):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CERTMARK_SERVE_TOKEN", raising=False)
        with serving(owner.module, "splitting:0.1", classes=NAMES, max_batch=6, max_body=0.1) as it:
            yield it


def request(array, datatype="FP32", **fields):
    tensor = {"name": "image", "datatype": datatype, "shape": list(np.shape(array))}
    return {"inputs": [tensor | {"data": np.ravel(array).tolist()}], **fields}


def outputs(response):
    assert response.status_code == 200, response.text
    return {each["name"]: each["data"] for each in response.json()["outputs"]}


def png(image, side=12):
    Image.fromarray(image).resize((side, side)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_every_way_in_gives_certifys_answers(client, owner, tmp_path):
    """Splitting noise is not random, so the answers can be compared exactly."""
    files = [png(image, 31) for image in PIXELS]
    for number, file in enumerate(files):
        (tmp_path / f"{number}.png").write_bytes(file)
    model = certmark.load_model(owner.module.forward, input_shape=(1, 12, 12))
    encoded = [base64.b64encode(file).decode() for file in files]
    for data, body in [
        (IMAGES, request(IMAGES)),
        (IMAGES, request(PIXELS[..., None], "UINT8")),
        (tmp_path, request(encoded, "BYTES")),
    ]:
        rows = certmark.certify(model, data, noise="splitting:0.1").certificates
        answers = outputs(client.post(INFER, json=body))
        assert answers["prediction"] == [row.prediction for row in rows] == LABELS.tolist()
        assert answers["radius"] == [row.radius for row in rows]
        at_input = [row.model_input_radius or row.radius for row in rows]
        assert answers["model_input_radius"] == at_input
        assert min(answers["radius"]) > 0
    for how in {"content": files[0]}, {"files": {"file": ("a.png", files[0])}}:
        answer = client.post("/classify", **how).json()
        assert (answer["class_name"], answer["radius"]) == (NAMES[LABELS[0]], answers["radius"][0])
        assert answer["alpha"] == 0 and answer["classifier"]["noise"] == "splitting:0.1"


def test_certmark_itself_can_call_it_past_its_batch_limit(client):
    pixels, labels = task(20)
    url = f"{client.base_url}/v2/models/model"
    assert certmark.inspect(url, (pixels, labels)).accuracy == 1


def test_the_protocols_other_routes(client):
    for path in "health/live", "health/ready", "models/model/ready", "models/model/versions/1":
        assert client.get(f"/v2/{path}").status_code == 200
    assert client.get("/v2").json()["extensions"] == ["binary_tensor_data"]
    assert client.get("/v2/models/model").json()["inputs"][0]["shape"] == [-1, 1, 12, 12]
    assert "error" in client.get("/v2/models/other/ready").json()
    body = request(IMAGES[:1], id="7", outputs=[{"name": "radius"}])
    packed = gzip.compress(json.dumps(body).encode())
    reply = client.post(INFER, content=packed, headers={"Content-Encoding": "gzip"})
    assert reply.json()["id"] == "7" and list(outputs(reply)) == ["radius"]
    paths = client.get("/openapi.json").json()["paths"]
    assert "multipart/form-data" in paths["/classify"]["post"]["requestBody"]["content"]
    assert "429" in paths[INFER]["post"]["responses"] and client.get("/docs").status_code == 200


BOMB = {"content": gzip.compress(b" " * 10**6), "headers": {"Content-Encoding": "gzip"}}
FORM = {"Content-Type": "multipart/form-data; boundary=b"}


@pytest.mark.parametrize(
    ("path", "how", "status", "words"),
    [
        (INFER, {"content": b"{"}, 400, "not JSON"),
        (INFER, {"json": {"inputs": []}}, 400, "one input"),
        (INFER, {"json": request(IMAGES * 255)}, 400, "floats from 0 to 1"),
        (INFER, {"content": json.dumps(request(IMAGES * np.nan))}, 400, "nan"),
        (INFER, {"json": request(IMAGES / 7)}, 400, "8-bit"),
        (INFER, {"json": request(IMAGES[..., :8])}, 400, "1×12×12"),
        (INFER, {"json": request(0.5)}, 400, "shape"),
        (INFER, {"json": request(IMAGES, outputs=[{"name": "votes"}])}, 400, "outputs are"),
        (INFER, {"json": request(IMAGES, id=7)}, 400, "id"),
        (INFER, {"json": request(["a"], "BYTES")}, 400, "base64"),
        (INFER, {"json": request(["abcd"] * 7, "BYTES")}, 413, "limit of 6"),
        (INFER, {"json": request(IMAGES[[0] * 7])}, 413, "limit of 6"),
        (INFER, {"content": b" " * 10**6}, 413, "104,857 bytes"),
        (INFER, {"content": [b" " * 10**4] * 100}, 413, "104,857 bytes"),
        (INFER, BOMB, 413, "104,857 bytes"),
        ("/classify", {"content": png(PIXELS[0])[:60]}, 400, "the image"),
        ("/classify", {"content": b"P5 9000 9000 255 "}, 400, "64,000,000"),
        ("/classify", {"files": {"a": b"1", "b": b"2"}}, 400, "Too many files"),
        ("/classify", {"content": b"--b--", "headers": FORM}, 400, "no file"),
        ("/classify", {"content": b"no form", "headers": FORM}, 400, "cannot be read"),
        ("/classify", {"headers": {"Host": "rebound.example"}}, 403, "token"),
        ("/classify", {"headers": {"Origin": "https://page.example"}}, 403, "token"),
    ],
)
def test_a_bad_request_is_told_why(client, path, how, status, words):
    response = client.post(path, **how)
    assert response.status_code == status and words in response.json()["error"]


def test_each_request_has_fresh_noise_and_a_sound_radius():
    plane, seen = half_space(np.ones(144), 0.4), []

    def model(images):
        seen.extend(image.tobytes() for image in images.numpy())
        return plane(images)

    with serving(model, alpha=1e-9) as client:
        seen.clear()
        body = request(GREY, "UINT8")
        answers = [outputs(client.post(INFER, json=body)) for _ in range(2)]
    assert len(set(seen)) >= sum(each["draws"][0] for each in answers)
    for each in answers:
        assert (each["prediction"], each["alpha"]) == ([1], [1e-9])
        assert 0 < each["radius"][0] <= 0.4


def test_no_seed_of_the_process_decides_the_noise():
    plane, seen = half_space(np.ones(144), 0.4), []

    def model(images):
        seen.extend(image.tobytes() for image in images.numpy())
        return plane(images)

    runs = []
    for _ in range(2):
        with torch.random.fork_rng(), serving(model) as client:
            torch.manual_seed(0), np.random.seed(0), random.seed(0)  # noqa: NPY002
            seen.clear()
            draws = client.post("/classify", content=png(GREY[0, 0])).json()["draws"]
            runs.append((set(seen), draws))
    (first, _), (second, draws) = runs
    assert len(second - first) >= draws > 0


@pytest.mark.parametrize(
    ("noise", "norm"), [("gaussian:0.25", 2), ("gaussian:0.25", np.inf), ("splitting:0.1", 1)]
)
def test_a_small_pictures_radius_holds_in_its_own_pixels(noise, norm):
    """Enlarging doubles L2 distances. Two pictures of different classes must be out of reach."""
    darker, lighter = (np.full((14, 14), level, np.uint8) for level in (126, 130))
    plane = half_space(np.ones(784), 0)
    apart = np.linalg.norm(np.full(196, 4 / 255), norm)
    files = [png(darker, 14), png(lighter, 14)]
    with serving(plane, noise, side=28, norm=norm, draws=4000, alpha=1e-6) as client:
        one, other = (client.post("/classify", content=file).json() for file in files)
        encoded = [base64.b64encode(file).decode() for file in files]
        both = outputs(client.post(INFER, json=request(encoded, "BYTES")))
    assert [one["prediction"], other["prediction"]] == both["prediction"] == [0, 1]
    assert 0 < one["radius"] + other["radius"] <= apart and 0 < sum(both["radius"]) <= apart
    if norm == 2:
        assert one["radius"] == pytest.approx(one["model_input_radius"] / 2, rel=1e-3)
        assert sum(both["model_input_radius"]) > apart


def test_an_abstention_is_no_class():
    with serving(half_space(np.ones(144), 0), alpha=1e-9) as client:
        answers = outputs(client.post(INFER, json=request(GREY, "UINT8")))
        upload = client.post("/classify", content=png(GREY[0, 0])).json()
        with pytest.raises(InputError, match="abstains"):
            certmark.inspect(f"{client.base_url}/v2/models/model", GREY)
    assert (answers["prediction"], answers["abstained"], answers["radius"]) == ([-1], [True], [0])
    assert (upload["prediction"], upload["abstained"], upload["radius"]) == (None, True, 0)


def test_a_full_queue_is_refused_and_shutdown_finishes_the_request_under_way(owner):
    free, working, stop = threading.Event(), threading.Event(), threading.Event()

    def model(images):
        working.set()
        assert free.wait(120)
        return owner.module(images)

    free.set()
    with serving(model, stop=stop, max_queue=2) as client, ThreadPoolExecutor(5) as pool:
        free.clear(), working.clear()
        first = pool.submit(client.post, INFER, json=request(IMAGES[:1]))
        assert working.wait(120)
        others = as_completed(
            [pool.submit(client.post, INFER, json=request(IMAGES)) for _ in "abcd"]
        )
        refused = [next(others).result(), next(others).result()]
        alive = client.get("/v2/health/ready")
        stop.set(), free.set()
        waited = [each.result() for each in others]
    assert [each.status_code for each in (alive, *refused, *waited)] == [200, 429, 429, 503, 503]
    assert all("Retry-After" in each.headers for each in refused)
    assert outputs(first.result())["prediction"] == [LABELS[0]]


def test_a_stalled_upload_gives_up_its_place(owner, monkeypatch):
    with serving(owner.module, max_queue=0) as client:
        address = client.base_url.host, client.base_url.port
        with monkeypatch.context() as patch, socket.create_connection(address, 120) as stalled:
            patch.setattr(admission, "SECONDS_FOR_A_BODY", 0.1)
            stalled.sendall(
                b"POST /classify HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n"
            )
            assert b" 408 " in stalled.recv(100)
        assert client.post("/classify", content=png(PIXELS[0])).status_code == 200


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_other_addresses_need_a_token(own_file, host, monkeypatch):
    def must_not_bind(*address):
        raise AssertionError(address)

    monkeypatch.setattr(listening, "listen", must_not_bind)
    monkeypatch.setenv("CERTMARK_SERVE_TOKEN", " ")
    with pytest.raises(InputError, match="CERTMARK_SERVE_TOKEN"):
        certmark.serve(own_file, host=host, noise="gaussian:0.25")


def test_a_token_guards_all_but_health_and_docs(owner, monkeypatch):
    monkeypatch.setenv("CERTMARK_SERVE_TOKEN", "open-sesame")
    with serving(owner.module) as client:
        for given in "", "Bearer open", "Basic open-sesame", "Bearer é".encode():
            for method, path in ("POST", INFER), ("POST", "/classify"), ("GET", "/v2/models/model"):
                reply = client.request(method, path, headers={"Authorization": given})
                assert reply.status_code == 401
        assert client.get("/v2/health/ready").status_code == 200
        assert "open-sesame" not in client.get("/openapi.json").text
        url = f"{client.base_url}/v2/models/model"
        model = certmark.endpoint(url, token_env="CERTMARK_SERVE_TOKEN")
        assert model.query(IMAGES[:1]).labels == LABELS[:1]


def test_a_url_is_served_within_a_budget_and_only_while_it_is_unchanged(owner):
    with Server(owner.module) as box:
        with pytest.raises(InputError, match="--queries"), serving(box.url()):
            pass
        with serving(box.url(), queries=500, draws=100) as client:
            answer = client.post("/classify", content=png(PIXELS[0])).json()
            assert answer["classifier"]["endpoint"]["address"] == box.url()
            box.model = lambda images: -owner.module(images)
            replies = [client.post("/classify", content=png(PIXELS[0])) for _ in range(8)]
            assert client.get("/v2/health/ready").status_code == 503
    assert {each.status_code for each in replies} == {503} and box.received <= 500
    assert "model failed" in replies[0].text and "budget" in replies[-1].text


def test_the_command_serves_certifys_classifier_until_a_signal(own_file):
    command = [sys.executable, "-m", "certmark", "serve", own_file, "--noise=gaussian:0.1"]
    with subprocess.Popen([*command, "--port=0", "--json"], stdout=subprocess.PIPE) as process:
        try:
            expected = certmark.certify(own_file, IMAGES[:1], noise="gaussian:0.1", draws=100)
            started = json.loads(process.stdout.readline())
            with httpx.Client(timeout=120, trust_env=False) as client:
                answer = client.post(f"{started['url']}/classify", content=png(PIXELS[0])).json()
            process.send_signal(signal.SIGTERM)
            assert process.wait(120) == 0 and process.stdout.read() == b""
        finally:
            process.kill()
    assert started["url"].startswith("http://127.0.0.1:")
    assert answer["classifier"]["sha256"] == expected.classifier.sha256
    assert answer["prediction"] == expected.certificates[0].prediction


def test_metrics_count_what_was_answered_and_hold_no_callers_text():
    plane = half_space([1] + [0] * 143, 0.5 / 255)
    with serving(plane, queries=10_000, draws=300) as client:
        answers = outputs(client.post(INFER, json=request(np.r_[GREY, GREY * 0], "UINT8")))
        assert client.post("/classify", content=b"no picture").status_code == 400
        assert client.get("/private-name").status_code == 404
        text = client.get("/metrics").text
        assert client.get("/metrics", headers={"Origin": "http://other.example"}).status_code == 403
    found = {
        (each.name.removeprefix("certmark_"), *each.labels.values()): each.value
        for family in text_string_to_metric_families(text)
        for each in family.samples
    }
    replies = {key[1:]: value for key, value in found.items() if key[0] == "requests_total"}
    assert replies == {(INFER, "200"): 1, ("/classify", "400"): 1, ("other", "404"): 1}
    assert (found["images_total",], found["abstentions_total",], found["queue",]) == (2, 1, 0)
    assert found["radius_sum",] == sum(answers["radius"]) > 0
    assert found["draws_total",] == sum(answers["draws"]) < 10_000 - found["queries_left",]
