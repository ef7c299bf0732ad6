import stat
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from certmark import InputError
from certmark.files import write_atomically
from certmark.watermark.key import Key
from certmark.watermark.probes import Probes

PIXELS = np.arange(128, dtype=np.uint8).reshape(32, 1, 2, 2)
PROBES = Probes(PIXELS, np.arange(32), np.arange(32) + 1, PIXELS[:2], np.arange(2), np.array([33]))
KEY = Key("unlearning", PROBES.arrays(), "ab", bytes(32))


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
    KEY.save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    for overwrite in replace(KEY, secret=b"other").save, lambda to: write_atomically(to, b"model"):
        with pytest.raises(InputError, match="never overwritten"):
            overwrite(path)
    assert Key.load(path).secret == KEY.secret and list(tmp_path.iterdir()) == [path]
    assert "secret" not in repr(KEY)


@given(st.floats(0, 1, exclude_max=True), st.integers(0, 7), st.booleans())
def test_a_damaged_key_is_refused_or_has_the_same_coins(place, bit, truncate):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "k")
        KEY.save(path)
        content = bytearray(path.read_bytes())
        at = int(place * len(content))
        content[at] ^= 1 << bit
        path.write_bytes(content[:at] if truncate else content)
        try:
            assert Key.load(path).heads(32).tolist() == KEY.heads(32).tolist()
        except InputError as error:
            assert str(path) in str(error)


def test_a_key_from_the_future_is_named_as_such(tmp_path):
    KEY.save(tmp_path / "k")
    (tmp_path / "k").write_bytes((tmp_path / "k").read_bytes().replace(b":1,", b":2,", 1))
    with pytest.raises(InputError, match="newer certmark"):
        Key.load(tmp_path / "k")
