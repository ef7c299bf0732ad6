"""No run loses another's file, or leaves half of its own."""

import errno
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
from safetensors.numpy import save

from certmark import InputError, RunError
from certmark.files import KEY_ENTRY, has_progress, locked, output, write_atomically
from certmark.settings import Option, Output, Settings, job
from certmark.settings.common import Limit, Overwrite

KEY = save({"coins": np.zeros(2000)}, {KEY_ENTRY: "{}"})


@pytest.fixture(params=["unnamed files", "hard links only", "neither"])
def disk(request, monkeypatch):
    def refuse(*args, **kwargs):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    if request.param == "hard links only":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    elif request.param == "neither":
        monkeypatch.setattr(os, "link", refuse)


class CopySettings(Settings):
    source: Annotated[Path, Option("FILE", "What to copy.")]
    _: KW_ONLY
    out: Annotated[Path, Option("FILE", "The copy.", writes=Output())]
    limit: Limit = None
    overwrite: Overwrite = False


@job(CopySettings)
def copy(settings: CopySettings) -> None:
    write_atomically(settings.out, settings.source.read_bytes()[: settings.limit])


def test_a_job_replaces_a_file_only_if_asked_and_never_a_key_or_an_input(tmp_path, disk):
    source, out, key, link = (tmp_path / name for name in ("source", "out", "key", "link"))
    source.write_bytes(b"abc")
    key.write_bytes(KEY)
    link.symlink_to(source)
    copy(source, out=out)
    with pytest.raises(InputError, match=r"out exists.*--overwrite"):
        copy(source, out=out, limit=1)
    assert out.read_bytes() == b"abc"
    copy(source, out=out, limit=1, overwrite=True)
    for path, reason in (key, "never overwritten"), (source, "an input"), (link, "an input"):
        with pytest.raises(InputError, match=reason):
            copy(source, out=path, limit=2, overwrite=True)
    with pytest.raises(InputError, match="--limit must be at least 1"):
        copy(source, out=out, limit=0, overwrite=True)
    found = {each.name: each.read_bytes() for each in tmp_path.iterdir()}
    assert found == {"source": b"abc", "link": b"abc", "out": b"a", "key": KEY}


@pytest.mark.parametrize(
    ("intruder", "overwrite"), [(b"theirs", False), (KEY, True)], ids=["", "key"]
)
def test_a_file_that_appears_during_a_run_is_kept_and_so_is_the_work(
    tmp_path, disk, intruder, overwrite
):
    with output(tmp_path / "model.pt", overwrite=overwrite) as path:
        path.write_bytes(intruder)
        with pytest.raises(RunError, match=r"model\.pt appeared .* in .*model-2\.pt"):
            write_atomically(path, b"ours" * 5000)
    found = {each.name: each.read_bytes() for each in tmp_path.iterdir()}
    assert found == {"model.pt": intruder, "model-2.pt": b"ours" * 5000}


def test_a_resumable_output_is_kept_until_the_fresh_run_writes(tmp_path):
    (path := tmp_path / "trials").write_bytes(b"old")
    with output(path, resumes=True):
        assert has_progress(path)
    with output(path, resumes=True, overwrite=True), output(path):
        assert not has_progress(path) and path.read_bytes() == b"old"
        write_atomically(path, b"new")
        assert has_progress(path)


def test_a_second_run_is_refused_whatever_it_calls_the_file(tmp_path):
    (tmp_path / "alias").symlink_to(tmp_path)
    with locked(tmp_path / "out"), locked(tmp_path / "out"), ThreadPoolExecutor() as pool:
        second = pool.submit(lambda: locked(tmp_path / "alias/out").__enter__())
        with pytest.raises(InputError, match=r"another run is using .*alias/out"):
            second.result()
    assert [each.name for each in tmp_path.iterdir()] == ["alias"]


def test_runs_that_wait_take_turns(tmp_path):
    (path := tmp_path / "count").write_text("0")

    def add_one(_):
        with locked(path, wait=True):
            count = int(path.read_text())
            time.sleep(0.002)
            path.write_text(str(count + 1))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add_one, range(60)))
    assert path.read_text() == "60" and list(tmp_path.iterdir()) == [path]


def test_a_failed_write_names_the_file_and_keeps_the_old_one(tmp_path, disk, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_atomically(path := tmp_path / "key", b"old", private=True, replace=False)
    with pytest.raises(FileExistsError):
        write_atomically(path, b"new", replace=False)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RunError, match=r"cannot write .*key: No space"):
        write_atomically(path, b"new")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old" and path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("prelude", ["", "vars(os).pop('O_TMPFILE', None)"])
def test_a_kill_leaves_no_usable_key_and_the_next_run_clears_up(tmp_path, prelude):
    (tmp_path / "source").write_bytes(KEY)
    (folder := tmp_path / "keys").mkdir()
    program = f"""import os, pathlib
from certmark.files import locked, write_atomically
{prelude}
os.fsync = lambda descriptor: os._exit(9)
with locked(path := pathlib.Path('keys/key')):
    write_atomically(path, pathlib.Path('source').read_bytes(), private=True)"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 9
    assert not any(KEY_ENTRY.encode() in each.read_bytes() for each in folder.iterdir())
    with locked(folder / "key"):
        pass
    assert not list(folder.iterdir())


def test_an_empty_file_or_a_link_to_nothing_is_no_ones_work(tmp_path):
    (source := tmp_path / "source").write_bytes(b"abc")
    (tmp_path / "empty").touch()
    (tmp_path / "link").symlink_to(tmp_path / "absent")
    for name in "empty", "link":
        copy(source, out=tmp_path / name)
        assert (tmp_path / name).read_bytes() == b"abc"
