"""Faults that users of other tools trip over, where no test beside the source covers them whole."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from data_files import encoded, write
from helpers import Counting, floats, grey, half_space, task

import certmark
from certmark import InputError
from certmark.watermark.key_file import open_key

NOISE = "gaussian:0.1"


@pytest.mark.parametrize(
    ("scale", "found"),
    [
        (lambda x: (x - 0.5) / 0.25, "from -2 to 2"),
        (lambda x: x * 255, "from 0 to 255"),
        (lambda x: x * 2 - 1, "from -1 to 1"),
    ],
)
def test_floats_on_another_scale_are_refused_before_any_query(owner, scale, found, tmp_path):
    images, labels = task(300)
    data, box = (scale(floats(images)), labels), Counting(owner.module)
    for job in (
        lambda: certmark.certify(box, data, noise=NOISE),
        lambda: certmark.distil(box, images=data, queries=300),
        lambda: certmark.mark(owner.module, data, key=tmp_path / "k"),
    ):
        with pytest.raises(InputError, match=f"{found}; expected floats from 0 to 1"):
            job()
    assert box.sent == 0


@pytest.fixture
def normalised_twice(owner):
    """It already takes pixels from 0 to 1, and is given figures meant for 0 to 255."""
    return certmark.load_model(owner.module, mean=[128], std=[64])


def test_a_model_that_normalises_twice_is_neither_marked_nor_hardened(
    normalised_twice, data, tmp_path
):
    out = tmp_path / "out.safetensors"
    with pytest.raises(InputError, match=r"near chance.*--mean"):
        certmark.mark(normalised_twice, data, key=tmp_path / "k", out=out)
    with pytest.raises(InputError, match=r"near chance.*--mean"):
        certmark.harden(normalised_twice, NOISE, via="weights", data=data, out=out)
    assert not any(tmp_path.iterdir())


def test_the_other_jobs_name_preprocessing_as_the_likely_cause(normalised_twice, data, marked):
    smoothing = {"noise": NOISE, "draws": 100, "limit": 60, "seed": 0}
    assert "--mean 0 --std 1 raises" in certmark.inspect(normalised_twice, data).notes[0]
    for result in (
        certmark.certify(normalised_twice, data, **smoothing),
        certmark.predict(normalised_twice, data, **smoothing),
    ):
        assert any("near chance" in note and "--mean" in note for note in result.notes)
    notes = certmark.verify(normalised_twice, marked.key).notes
    assert any("preprocessing" in note or "--mean" in note for note in notes)


@pytest.mark.parametrize("job", [certmark.certify, certmark.predict])
def test_too_few_draws_for_alpha_are_refused_with_enough(job):
    box, run = Counting(half_space([1] * 4, 9)), {"noise": NOISE, "alpha": 1e-9, "seed": 0}
    with pytest.raises(InputError, match=r"needs --draws \d+") as refusal:
        job(box, (grey(1), [1]), draws=10, **run)
    assert box.sent == 0
    needed = int(re.search(r"--draws (\d+)", str(refusal.value))[1])
    assert job(box, (grey(1), [1]), draws=needed, **run).abstained == 0


def test_an_abstention_is_not_class_0_in_print_or_json(cli, tmp_path):
    coin = write(
        tmp_path / "coin.py",
        b"import torch\n"
        b"def make():\n"
        b"    return lambda x: torch.eye(2)[(x[:, 0, 0, 0] > 128.5 / 255).long()]\n",
    )
    np.savez(tmp_path / "d.npz", x=grey(3), y=[0] * 3)
    run = "predict", f"{coin}:make", "--data", tmp_path / "d.npz", "--noise", NOISE, "--seed", 0
    printed, result = cli(*run).out, cli(*run, "--json").json
    assert printed.count(": abstained") == 3 and "class 0" not in printed
    assert result["predictions"] == [None] * 3 and result["accuracy"] == 0


def test_copies_of_a_few_images_are_not_enough_to_mark_with(owner, tmp_path):
    images, labels = task(12)
    splits = {"train": (images.repeat(100, 0), labels.repeat(100)), "test": task(300, seed=1)}
    with pytest.raises(InputError, match="too little data"):
        certmark.mark(owner.module, splits, key=tmp_path / "k", seed=0)


def test_a_key_gives_the_same_verdict_in_another_process_with_other_generators(
    owner, marked, tmp_path
):
    here = certmark.verify(marked.model, marked.key, labels_only=True)
    code = (
        "import random, sys, numpy, torch; from certmark.cli import main\n"
        "random.seed(5), numpy.random.seed(5), torch.manual_seed(5), torch.set_num_threads(1)\n"
        "main(sys.argv[1:])"
    )
    key = shutil.copy(marked.key, tmp_path / "moved.key")
    arguments = "verify", owner.code, "--weights", marked.out, "--key", key, "--labels-only"
    run = subprocess.run(
        [sys.executable, "-c", code, *arguments, "--device", "cpu", "--json"],
        env=os.environ | {"PYTHONHASHSEED": "5", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        check=True,
    )
    there = json.loads(run.stdout)
    assert here.match and (there["match"], there["log10_p"]) == (True, here.log10_p)


def test_the_coins_do_not_depend_on_how_a_machine_lays_out_numbers(marked):
    key = open_key(marked.key)
    foreign = {
        name: np.array(each, each.dtype.newbyteorder(">"), order="F")
        for name, each in key.arrays.items()
    }
    assert np.array_equal(replace(key, arrays=foreign).heads(256), key.heads(256))


def test_two_sets_with_the_same_file_names_share_no_answers_and_no_rows(owner, tmp_path):
    def fill(seed):
        for number, image in enumerate(task(120, seed=seed)[0]):
            path = write(tmp_path / "photos" / f"{number}.png", encoded(image, compress_level=0))
            os.utime(path, (0, 0))  # the same names, sizes and times
        return tmp_path / "photos"

    def distil(folder):
        out = tmp_path / "s.safetensors"
        return certmark.distil(
            owner.module, images=folder, queries=120, epochs=1, out=out, seed=0, overwrite=True
        )

    def certify(folder):
        certmark.certify(owner.module, folder, noise=NOISE, draws=50, limit=2, out=tmp_path / "r")

    first = distil(fill(1))
    certify(fill(1))
    assert distil(fill(1)).queries == 0 < first.queries
    with pytest.raises(InputError, match="other"):
        certify(fill(2))
    second = distil(fill(2))
    assert second.queries >= 100
    assert not torch.equal(*(next(each.model.module.parameters()) for each in (first, second)))
