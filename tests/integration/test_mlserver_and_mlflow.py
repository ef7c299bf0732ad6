"""certmark against two real servers that say nothing of their models' inputs."""

import numpy as np
import pytest
from servers import first_line, peer

import certmark

# The servers' class is the brightest quarter.
LABELS = np.arange(20) % 4
QUARTERS = np.float32([0.2, 0.8])[np.eye(4, dtype=int)[LABELS]].reshape(-1, 1, 2, 2)
IMAGES = QUARTERS.repeat(6, 2).repeat(6, 3)


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    with (
        first_line(*peer("mlserver", "mlserver_server.py")) as first,
        first_line(*peer("mlflow", "mlflow_server.py"), tmp_path_factory.mktemp("saved")) as second,
    ):
        yield {
            "mlserver": f"http://127.0.0.1:{int(first)}/v2/models/{{}}".format,
            "mlflow": f"http://127.0.0.1:{int(second)}/{{}}/invocations".format,
        }


@pytest.mark.parametrize(
    ("server", "name", "options", "has_scores"),
    [
        ("mlserver", "images", {}, False),
        ("mlserver", "images", {"output_name": "predict_proba"}, True),
        ("mlserver", "flat", {"send": "float64:-1,144"}, False),
        ("mlserver", "files", {"send": "file"}, False),
        ("mlflow", "images", {}, True),
        ("mlflow", "named", {"send": "uint8:-1,12,12"}, True),
        ("mlflow", "named", {"send": "uint8:-1,12,12", "input_name": "pixels"}, True),
        ("mlflow", "files", {"send": "file"}, False),
    ],
)
def test_each_kind_of_input_is_answered(urls, server, name, options, has_scores):
    answers = certmark.endpoint(urls[server](name), **options).query(IMAGES)
    assert np.array_equal(answers.labels, LABELS)
    assert (answers.logits is not None) == has_scores
    assert not has_scores or np.allclose(
        answers.logits, QUARTERS.reshape(-1, 4) * 10 - 5, atol=0.01
    )


@pytest.mark.parametrize("server", ["mlserver", "mlflow"])
def test_certify(urls, server):
    options = {"noise": "gaussian:0.25", "draws": 200, "queries": 3000, "seed": 0}
    rows = certmark.certify(urls[server]("images"), IMAGES[:4], **options).certificates
    assert [row.prediction for row in rows] == [0, 1, 2, 3]
    assert min(row.radius for row in rows) > 0.25


@pytest.mark.parametrize(
    ("server", "words"), [("mlserver", "[1, 12, 12]"), ("mlflow", "(-1, 1, 12, 12)")]
)
def test_the_servers_own_complaint_is_shown(urls, server, words, cli):
    run = cli("inspect", urls[server]("images"), "--input-shape=3,9,9")
    assert run.status == 2 and "HTTP 400" in run.err and words in run.err and "--send" in run.err
