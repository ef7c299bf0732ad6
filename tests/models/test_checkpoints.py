import io
import pickle
import sys
import zipfile
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.serialization import config

from certmark import InputError
from certmark.models.checkpoints import read_checkpoint
from certmark.models.state_dicts import Weights

WEIGHTS = {"weight": torch.arange(6.0).view(2, 3)}


def as_saved(content, zipped=True):
    file = io.BytesIO()
    torch.save(content, file, _use_new_zipfile_serialization=zipped)
    return file.getvalue()


def repacked(path, records, compression=zipfile.ZIP_STORED):
    """WEIGHTS as torch.save writes them, with some records changed."""
    with (
        zipfile.ZipFile(io.BytesIO(as_saved(WEIGHTS))) as source,
        zipfile.ZipFile(path, "w", compression) as copy,
    ):
        for name in source.namelist():
            change = records.get(name.split("/", 1)[1], bytes)
            copy.writestr(name, change(source.read(name)))
    return path


def beside_weights(path, opcodes):
    """What `opcodes` leave on the stack is saved under "extra"."""
    return repacked(path, {"data.pkl": lambda own: own[:-1] + b"Vextra\n" + opcodes + b"s."})


@pytest.mark.parametrize(
    "opcodes",
    [
        b"cos\nmkdir\n(Vran\ntR",
        b"Vos\nVmkdir\n\x93Vran\n\x85R",
        b"(Vran\nios\nmkdir\n",
        b"(cos\nmkdir\nVran\no",
        b"cplanted\nThing\n)\x81}Va\nK\x01sb",
        b"cplanted\nThing\n)}\x92(K\x01e",
        b"cbuiltins\nexec\n(Vopen('ran', 'w')\ntR",
        b"ctorch\nserialization.os.mkdir\n(Vran\ntR",
        b"ctorch._tensor\n_rebuild_from_type_v2\n(cos\nmkdir\nctorch\nTensor\n(Vran\nt}tR",
        b"ctorch.storage\n_load_from_bytes\nC\x11cplanted\nThing\n..\x85R",
        b"ccollections\nOrderedDict\n)RN}Vitems\ncplanted\nThing\ns\x86b",
        b"\x82\x01",
    ],
)
def test_nothing_that_a_file_names_is_imported_or_called(tmp_path, monkeypatch, opcodes):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "planted.py").write_text("open('ran', 'w')")
    weights = Weights.read(beside_weights(tmp_path / "hostile.pt", opcodes))
    assert weights.entries[""]["weight"].equal(WEIGHTS["weight"])
    (tmp_path / "bare.pt").write_bytes(opcodes + b".")
    with pytest.raises(InputError, match=r"not from torch\.save"):
        Weights.read(tmp_path / "bare.pt")
    assert not (tmp_path / "ran").exists() and "planted" not in sys.modules


@pytest.mark.parametrize(
    "opcodes",
    [
        b"Nr\xff\xff\xff\xff",
        b"})" + b"q\xffh\xff\x86" * 200 + b"Ns",
        b"})" + b"\x85" * 20_000 + b"Ns",
        b"}" + b"q\xff0}Va\nh\xffsVb\nh\xffs" * 200,
    ],
    ids=["a vast memo", "a key of 2**200 parts", "a deep key", "2**200 dicts"],
)
def test_what_would_exhaust_an_unpickler_is_passed_over(tmp_path, opcodes):
    weights = Weights.read(beside_weights(tmp_path / "hostile.pt", opcodes))
    assert weights.entries[""]["weight"].equal(WEIGHTS["weight"])


def test_a_small_file_cannot_fill_the_memory(tmp_path):
    path = tmp_path / "small.pt"
    sparse = torch.sparse_coo_tensor([[0]], [1.0], (10**12,), check_invariants=True)
    for content in torch.ones(1).expand(10**12), sparse, [torch.ones(10**5)] * 1000:
        torch.save({"weight": content}, path)
        with pytest.raises(InputError, match="far more than its size"):
            Weights.read(path)
    with pytest.raises(InputError, match="far more than its size"):
        Weights.read(repacked(path, {"data/0": lambda _: bytes(10**7)}, zipfile.ZIP_DEFLATED))
    for opcode in pickle.BYTEARRAY8, pickle.BINBYTES8:
        with pytest.raises(InputError, match="damaged"):
            Weights.read(beside_weights(path, opcode + (2**50).to_bytes(8, "little")))


def test_a_tensor_cannot_reach_past_its_storage(tmp_path):
    with pytest.raises(InputError, match="out of bounds"):
        Weights.read(repacked(tmp_path / "short.pt", {"data/0": lambda own: own[:-4]}))
    (tmp_path / "cut.pt").write_bytes(as_saved(WEIGHTS, zipped=False)[:-4])
    with pytest.raises(InputError, match="cut short"):
        Weights.read(tmp_path / "cut.pt")


@pytest.mark.parametrize("zipped", [True, False])
def test_tensors_of_every_layout_are_read_exactly(tmp_path, zipped):
    base = torch.arange(24.0).view(2, 3, 4)
    tagged = base.clone()
    tagged.note = "kept by a tool"
    content = [base, base[1, 1:, ::2], base.permute(2, 0, 1), base.sum(), base[:0], tagged]
    content += [base.to(kind) for kind in (torch.bool, torch.bfloat16, torch.int64, torch.uint16)]
    (tmp_path / "all.pt").write_bytes(as_saved(content, zipped))
    torch.testing.assert_close(read_checkpoint(tmp_path / "all.pt"), content, rtol=0, atol=0)


def test_a_checksum_is_checked_if_there_is_one(tmp_path):
    path, six = tmp_path / "saved.pt", WEIGHTS["weight"].numpy().tobytes()
    path.write_bytes(as_saved(WEIGHTS).replace(six, six[::-1]))
    with pytest.raises(InputError, match="damaged: Bad CRC"):
        Weights.read(path)
    with config.patch({"save.compute_crc32": False}):
        torch.save(WEIGHTS, path)
    torch.testing.assert_close(read_checkpoint(path), WEIGHTS)


def test_a_big_endian_file_is_read(tmp_path):
    swapped = WEIGHTS["weight"].numpy().astype(">f4").tobytes()
    path = repacked(
        tmp_path / "big.pt", {"byteorder": lambda _: b"big", "data/0": lambda _: swapped}
    )
    torch.testing.assert_close(read_checkpoint(path), WEIGHTS)


@settings(max_examples=200)
@given(st.dictionaries(st.integers(0, 10**4), st.integers(0, 255), min_size=1, max_size=3))
def test_a_damaged_file_is_read_or_refused(folder, changes):
    content = bytearray(as_saved(torch.nn.Linear(2, 2).state_dict(), zipped=False))
    for place, byte in changes.items():
        content[place % len(content)] = byte
    (folder / "damaged.pt").write_bytes(content)
    module = torch.nn.Linear(2, 2)
    with suppress(InputError):
        Weights.read(folder / "damaged.pt").fill(module)
    assert module.weight.shape == (2, 2)
