"""Two jobs that meet at one file: neither spends, cuts short or replaces the other's work."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import Counting, grey, half_space, task
from servers import Server

import certmark
from certmark import InputError

SAMPLES = Path(__file__).parent / "samples" / "version-1"
STOLEN = SAMPLES / "acme.safetensors"


def side_by_side(job):
    with ThreadPoolExecutor(2) as pool:
        return [*pool.map(job, range(2))]


def test_one_ledger_holds_both_runs_to_one_budget(tmp_path):
    box, images = Counting(certmark.load_model(STOLEN).module), task(400)[0]
    run = {"ledger": tmp_path / "ledger", "epochs": 1, "allow_chance": True, "seed": 0}
    model = certmark.load_model(box, name="api", input_shape=(1, 12, 12))
    side_by_side(lambda _: certmark.distil(model, images=images, queries=300, **run))
    assert 200 < box.sent <= 300


def test_two_tests_of_one_url_share_the_cache():
    with Server(certmark.load_model(STOLEN).module) as server:
        first, second = side_by_side(
            lambda _: certmark.verify(server.url(), SAMPLES / "owner.key", send_private=True)
        )
    assert first.match and first.log10_p == second.log10_p


def test_a_certificate_file_takes_one_run_at_a_time(tmp_path):
    out, plane, rivals = tmp_path / "rows", half_space([1, 1, 1, 1], 0.3), []

    def certify(answer):
        model = certmark.load_model(answer, name="p")
        return certmark.certify(model, grey(3), noise="gaussian:0.25", draws=300, out=out)

    def interrupted(images):
        if out.exists() and not rivals:
            with ThreadPoolExecutor() as pool:
                rivals.append(pool.submit(certify, Counting(plane)).exception())
        return plane(images)

    assert certify(interrupted).images == 3 and "another run is using" in str(rivals[0])


def test_no_training_replaces_another_runs_model(data, tmp_path):
    (out := tmp_path / "model.safetensors").write_bytes(STOLEN.read_bytes())
    with pytest.raises(InputError, match="--overwrite"):
        certmark.train("mlp", data, out=out)
    with pytest.raises(InputError, match="--overwrite"):
        certmark.harden(STOLEN, "gaussian:0.25", data=data, out=out)
    assert out.read_bytes() == STOLEN.read_bytes()
