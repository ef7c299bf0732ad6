import stat
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import certmark
from certmark import InputError
from certmark.files import write_atomically
from certmark.watermark.key import Key, Recipient
from certmark.watermark.key_file import KeyFile, open_key
from certmark.watermark.parts import Parts
from certmark.watermark.probes import Probes
from certmark.watermark.recipients import with_recipient

PIXELS = np.arange(128, dtype=np.uint8).reshape(32, 1, 2, 2)
PROBES = Probes(PIXELS, np.arange(32), np.arange(32) + 1, PIXELS[:2], np.arange(2), np.array([33]))
KEY = Key("unlearning", Parts(PROBES).arrays(), "ab", bytes(32))
ACME = Recipient(name="Acme", slot=1)


def test_the_coins_of_a_version_1_key_never_change():
    assert np.packbits(KEY.heads(32)).tobytes().hex() == "83aad0b3"


def test_the_coins_depend_on_all_that_was_fixed_before_them():
    others = [replace(KEY, model_sha256="ac"), replace(KEY, secret=bytes(31) + b"\1")]
    others.append(replace(KEY, scheme="other"))
    for name, array in KEY.arrays.items():
        others.append(replace(KEY, arrays={**KEY.arrays, name: array + 1}))
    assert len({each.heads(32).tobytes() for each in [KEY, *others]}) == 10


def test_a_key_is_private_and_never_overwritten(tmp_path):
    path = tmp_path / "k"
    KeyFile(path).create(KEY)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    other = replace(KEY, secret=b"other")
    for overwrite in (
        lambda to: KeyFile(to).create(other),
        lambda to: write_atomically(to, b"model"),
    ):
        with pytest.raises(InputError, match="never overwritten"):
            overwrite(path)
    assert open_key(path).secret == KEY.secret and list(tmp_path.iterdir()) == [path]
    assert "secret" not in repr(KEY)


@given(st.floats(0, 1, exclude_max=True), st.integers(0, 7), st.booleans())
def test_a_damaged_key_is_refused_or_has_the_same_coins(place, bit, truncate):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "k")
        KeyFile(path).create(KEY)
        content = bytearray(path.read_bytes())
        at = int(place * len(content))
        content[at] ^= 1 << bit
        path.write_bytes(content[:at] if truncate else content)
        try:
            assert open_key(path).heads(32).tolist() == KEY.heads(32).tolist()
        except InputError as error:
            assert str(path) in str(error)


def test_a_key_from_the_future_is_named_as_such(tmp_path):
    KeyFile(tmp_path / "k").create(KEY)
    (tmp_path / "k").write_bytes((tmp_path / "k").read_bytes().replace(b":2,", b":3,", 1))
    with pytest.raises(InputError, match="newer certmark"):
        open_key(tmp_path / "k")


def test_a_key_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "k").open("wb") as file:
        file.truncate(10**9 + 1)
    with pytest.raises(InputError, match="over 1 GB"):
        open_key(tmp_path / "k")


def test_an_encrypted_key_shows_nothing_and_stays_encrypted(tmp_path, monkeypatch):
    path, key = tmp_path / "k", replace(KEY, secret=b"s" * 32, recipients=(ACME,))
    KeyFile(path, "caf\u00e9").create(key)
    KeyFile(path, "cafe\u0301").amend(lambda held: with_recipient(held, "Bolt"))
    for shown in key.secret.hex().encode(), PIXELS.tobytes()[:16], b"Acme", b"Bolt", b"unlearning":
        assert shown not in path.read_bytes()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    for passphrase, reason in (
        (None, "CERTMARK_PASSPHRASE"),
        ("cafe", "does not open"),
        ("", "empty"),
    ):
        with pytest.raises(InputError, match=reason):
            open_key(path, passphrase)
    with pytest.raises(InputError, match="never overwritten"):
        write_atomically(path, b"model")
    monkeypatch.setenv("CERTMARK_PASSPHRASE", "caf\u00e9")
    opened = open_key(path)
    assert [each.name for each in opened.recipients] == ["Acme", "Bolt"]
    assert (opened.heads(99) == key.heads(99)).all()


def test_the_key_command_changes_the_passphrase_and_nothing_else(tmp_path, monkeypatch, cli):
    path = tmp_path / "k"
    KeyFile(path).create(replace(KEY, recipients=(ACME,)))
    plain = path.read_bytes()
    assert "CERTMARK_NEW_PASSPHRASE" in cli("key", path, "--encrypt").err
    monkeypatch.setenv("CERTMARK_NEW_PASSPHRASE", "sesame")
    assert cli("key", path, "--encrypt", "--json").json["encrypted"]
    assert cli("key", path).status == 2
    assert certmark.key(path, passphrase="sesame").recipients == ("Acme",)
    monkeypatch.setenv("CERTMARK_PASSPHRASE", "sesame")
    assert "Slot 1: Acme" in cli("key", path, "--decrypt").out and path.read_bytes() == plain


ADDING = """
import sys
from pathlib import Path
from certmark.watermark.recipients import with_recipient
from certmark.watermark.key_file import KeyFile
print("ready", flush=True)
input()
for number in range(40):
    name = f"{sys.argv[2]}{number}"
    key = KeyFile(Path(sys.argv[1])).amend(lambda held: with_recipient(held, name))
    print(key.for_recipient(name).slot, name)
"""


def test_two_runs_at_once_never_share_or_lose_a_slot(tmp_path):
    KeyFile(tmp_path / "k").create(KEY)
    (tmp_path / "link").symlink_to(tmp_path / "k")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    runs = [
        subprocess.Popen([sys.executable, "-c", ADDING, tmp_path / name, name], **pipes)
        for name in ("k", "link")
    ]
    for run in runs:
        assert run.stdout.readline() == "ready\n"
    for run in runs:
        print(file=run.stdin, flush=True)
    given = [line.split() for run in runs for line in run.communicate()[0].splitlines()]
    key = open_key(tmp_path / "k")
    assert len(given) == len(key.recipients) == 80 and key.secret == KEY.secret
    assert all(key.holders[int(slot)].name == name for slot, name in given)


def test_a_damaged_recipient_is_noticed(tmp_path):
    KeyFile(path := tmp_path / "k").create(replace(KEY, recipients=(ACME,)))
    path.write_bytes(path.read_bytes().replace(b"Acme", b"Acne"))
    with pytest.raises(InputError, match="damaged"):
        open_key(path)
