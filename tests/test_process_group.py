"""Two processes under torchrun, on loopback."""

import json
import os
import subprocess
import sys

import pytest
import torch

import certmark
from certmark.smoothing.certificates import read_certificates

# A black box that logs which rank it serves. The ranks wait for events, never for a set time,
# so that the outcome does not depend on which of them the machine favours.
BOX = """
import os, signal, time
from pathlib import Path

def sent(rank):
    log = Path(f"rank-{rank}.log")
    return sum(map(int, log.read_text().split())) if log.exists() else 0

def rows():
    lines = Path("rows").read_text().splitlines()[1:] if Path("rows").exists() else []
    return sum("votes" not in line for line in lines)

def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the other rank was left without work"
        time.sleep(0.01)

def crash(rank):
    if rank == 1 and sent(1) > 5000:
        wait_until(rows)
        os.kill(os.getpid(), signal.SIGKILL)

def keep_pace(rank, share):
    if sent(rank) > share:
        wait_until(lambda: sent(1 - rank) > share)

def make():
    def box(images):
        if "RANK" in os.environ:
            rank = int(os.environ["RANK"])
            with open(f"rank-{rank}.log", "a") as log:
                print(len(images), file=log)
            if "KILL" in os.environ:
                crash(rank)
            else:
                keep_pace(rank, int(os.environ["SHARE"]))
        return images.flatten(1)[:, :4]
    return box
"""


def torchrun(folder, *arguments, program=("-m", "certmark"), device="cpu", **environment):
    launcher = (
        "--nnodes=1",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    )
    command = sys.executable, "-m", "torch.distributed.run", *launcher, *program
    return subprocess.run(
        [*command, *map(str, arguments), "--device", device, "--json"],
        cwd=folder,
        env=os.environ
        | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
        | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )


def test_a_killed_rank_loses_and_repeats_no_image(data, tmp_path):
    (tmp_path / "box.py").write_text(BOX)
    command = (
        "certify",
        "box.py:make",
        "--data",
        data,
        "--noise",
        "gaussian:0.25",
        "--draws",
        2000,
        "--limit",
        80,
        "--out",
        "rows",
    )
    assert torchrun(tmp_path, *command, KILL="1").returncode != 0
    _, kept = read_certificates(tmp_path / "rows")
    assert 0 < sum(row.finished for row in kept) < len(kept) == 80
    (tmp_path / "alone").write_text((tmp_path / "rows").read_text())

    logs = [tmp_path / f"rank-{rank}.log" for rank in range(2)]
    for log in logs:
        log.unlink()
    alone = certmark.certify(
        f"{tmp_path}/box.py:make",
        data,
        noise="gaussian:0.25",
        draws=2000,
        limit=80,
        out=tmp_path / "alone",
    )
    left, checks = alone.draws - sum(row.draws for row in kept), 2 * (2000 + 80) + 8 * 80 + 1500
    resumed = torchrun(tmp_path, *command, SHARE=str(left // 5))
    assert resumed.returncode == 0, resumed.stderr
    assert (tmp_path / "rows").read_text() == (tmp_path / "alone").read_text()
    assert json.loads(resumed.stdout)["draws"] == alone.draws

    sent = [sum(map(int, log.read_text().split())) for log in logs]
    assert left <= sum(sent) <= left + checks and min(sent) > left / 5


@pytest.mark.parametrize("job", ["train", "mark", "harden"])
def test_ranks_train_one_model_together(job, own_file, data, tmp_path):
    arguments = {
        "train": ("--arch", "small-cnn", "--epochs", 5),
        "mark": (own_file, "--key", "key", "--max-loss", 0.05),
        "harden": (own_file, "--noise", "gaussian:0.25", "--epochs", 5, "--queries", 900),
    }[job]
    run = torchrun(tmp_path, job, *arguments, "--data", data, "--out", "m.safetensors", "--seed", 0)
    assert run.returncode == 0, run.stderr
    result = json.loads(run.stdout)
    assert certmark.inspect(tmp_path / "m.safetensors", data).accuracy > 0.9
    assert not list(tmp_path.glob("*.checkpoint"))
    if job == "mark":
        assert (
            certmark.verify(tmp_path / "m.safetensors", tmp_path / "key", queries_only=True).log10_p
            <= -20
        )
    if job == "harden":
        assert result["queries"] == 900


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_ranks_train_on_cuda_with_one_card_or_more(data, tmp_path):
    arguments = "--arch", "small-cnn", "--epochs", 5, "--data", data, "--out", "m.safetensors"
    run = torchrun(tmp_path, "train", *arguments, "--seed", 0, device="cuda")
    assert run.returncode == 0, run.stderr
    assert certmark.inspect(tmp_path / "m.safetensors", data).accuracy > 0.9


THREADS = """
import sys
from pathlib import Path
import certmark

def gloo_threads():
    return sum("gloo" in each.read_text() for each in Path("/proc/self/task").glob("*/comm"))

with certmark.distributed():
    certmark.train("mlp", sys.argv[1], epochs=1)
    assert gloo_threads()
assert not gloo_threads()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_thread_of_the_group_is_left_to_abort_the_exit(data, tmp_path):
    (tmp_path / "threads.py").write_text(THREADS)
    run = torchrun(tmp_path, data, program=["threads.py"])
    assert run.returncode == 0, run.stderr
