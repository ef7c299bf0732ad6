"""certmark against other people's server and client."""

import json
import subprocess
import sys

import numpy as np
import pytest
from helpers import floats, task
from PIL import Image
from servers import first_line, peer

import certmark


@pytest.fixture(scope="module")
def stolen(marked, data, folder):
    return certmark.export(marked.model, folder / "stolen.onnx", data=data).out


@pytest.fixture(scope="module")
def server(stolen):
    with first_line(*peer("kserve", "kserve_server.py"), stolen) as port:
        yield f"http://127.0.0.1:{int(port)}"


@pytest.mark.parametrize("path", ["/v2/models/net", "/v1/models/net:predict"])
def test_verify(server, path, stolen, marked, cli):
    options = "--key", marked.key, "--layout=nchw", "--send-private", "--queries-only", "--json"
    run, from_file = cli("verify", server + path, *options), cli("verify", stolen, *options)
    assert run.status == 0 and run.json["queries"] == from_file.json["queries"]
    assert run.json["log10_p"] == pytest.approx(from_file.json["log10_p"], rel=0.01)


def test_harden(server, data, cli, tmp_path):
    out = tmp_path / "hardened.safetensors"
    command = "harden", f"{server}/v2/models/net", "--noise=gaussian:0.25", "--images", data
    command += "--queries=1000", "--epochs=5", "--seed=0", "--out", out, "--json"
    assert cli(*command).json["queries"] == 1000
    assert (
        certmark.certify(out, data, draws=500, limit=50, seed=0).certified_accuracy[1].accuracy
        > 0.8
    )
    assert cli(*command, "--overwrite").json["queries"] == 0


def test_certify(server, stolen, data, cli, tmp_path):
    def rows(model, out):
        options = "--noise=gaussian:0.25", "--draws=500", "--limit=10", "--queries=6000", "--seed=0"
        assert cli("certify", model, "--data", data, "--out", out, *options).status == 0
        run, *rest = map(json.loads, out.read_text().splitlines())
        return run["classifier"], [(row["prediction"], row["radius"]) for row in rest]

    about, answers = rows(f"{server}/v2/models/net", tmp_path / "url.jsonl")
    assert about["endpoint"]["address"] == f"{server}/v2/models/net"
    assert answers == rows(stolen, tmp_path / "file.jsonl")[1]
    assert max(radius for _, radius in answers) > 0.25


@pytest.mark.parametrize("name", [None, "image"])
def test_pictures_in_base64(server, stolen, name):
    images = floats(task(20)[0]).numpy()
    model = certmark.endpoint(f"{server}/v1/models/pictures:predict", send="file", input_name=name)
    expected = certmark.load_model(stolen).query(images).labels
    assert np.array_equal(model.query(images).labels, expected)


def test_an_output_by_name(server):
    model = certmark.endpoint(f"{server}/v2/models/net", output_name="scores")
    assert model.query(floats(task(3)[0]).numpy()).logits.shape == (3, 4)


def test_mistakes_are_named(server, cli):
    wrong_shape = cli("inspect", f"{server}/v2/models/net", "--input-shape=3,9,9")
    assert wrong_shape.status == 2 and "--input-shape" in wrong_shape.err
    wrong_name = cli("inspect", f"{server}/v2/models/other", "--input-shape=1,12,12")
    assert wrong_name.status == 2 and "404" in wrong_name.err


def test_tritonclient_calls_serve(stolen, tmp_path, monkeypatch):
    monkeypatch.setenv("CERTMARK_SERVE_TOKEN", "open-sesame")
    pixels, _ = task(3)
    np.save(images := tmp_path / "images.npy", floats(pixels).numpy())
    Image.fromarray(pixels[0]).save(file := tmp_path / "image.png")
    noise = "splitting:0.1"  # not random, so the answers can be compared exactly
    command = sys.executable, "-m", "certmark", "serve", stolen, "--noise", noise
    with first_line(*command, "--port=0", "--json") as line:
        address = json.loads(line)["url"].removeprefix("http://")
        client = *peer("kserve", "triton_client.py"), address, images, file
        said = json.loads(subprocess.check_output(client, timeout=600))
    rows = certmark.certify(stolen, pixels, noise=noise).certificates
    assert (said["healthy"], said["server"]) == ([True] * 3, "certmark")
    assert said["shape"] == [-1, 1, 12, 12]
    assert said["binary"] == said["json"] == said["gzip"]
    assert said["binary"]["prediction"] == [row.prediction for row in rows]
    assert said["binary"]["radius"] == [row.radius for row in rows]
    assert said["file"]["radius"] == [rows[0].radius]
    assert said["wrong shape"].startswith("400: wrong shape") and said["no token"].startswith("401")
