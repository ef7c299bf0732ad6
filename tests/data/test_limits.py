"""Files that only state a great size show that the refusal comes before any unpacking."""

import gzip
import io
import shutil
import struct
import tarfile
import zipfile
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_files import PHOTOS, class_folders, encoded, hub_shard, read, write
from numpy.lib import format as npy
from scipy.io import savemat

from certmark import InputError
from certmark.data import limits
from certmark.data.pictures import Pictures, Uploads


def png_stating(width, height):
    content = encoded(PHOTOS[0])
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_pixels_are_counted_before_a_picture_is_decoded(tmp_path):
    for side in 13_300, 60_000:
        with pytest.raises(InputError, match=r"huge\.png has .*limit of 175,000,000"):
            read(write(tmp_path / "huge.png", png_stating(side, side)))
    uploads = Uploads([encoded(PHOTOS[0])], "the upload")
    assert Pictures(uploads, (3, 4, 4), None, 1024)[np.arange(1)].shape == (1, 3, 4, 4)
    with pytest.raises(InputError, match="the upload has 32×32 pixels, over the limit of 1,023"):
        Pictures(uploads, (3, 4, 4), None, 1023)[np.arange(1)]


def npz_stating(shape):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive, archive.open("x.npy", "w") as array:
        npy.write_array_header_1_0(array, {"descr": "|u1", "fortran_order": False, "shape": shape})
    return file.getvalue()


def zip_stating(size):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", b"")
        archive.infolist()[0].file_size = size
    return file.getvalue()


def tar_stating(size):
    member = tarfile.TarInfo("a.png")
    member.size = size
    return gzip.compress(member.tobuf())


def mat_stating(count):
    file = io.BytesIO()
    savemat(file, {"X": PHOTOS.transpose(1, 2, 3, 0)})
    return file.getvalue().replace(struct.pack("=2i", 3, 6), struct.pack("=2i", 3, count), 1)


@pytest.mark.parametrize(("gib", "limit"), [(2, "200 times its own size"), (40, "16 GiB")])
@pytest.mark.parametrize(
    ("name", "stating"),
    [
        ("d.npz", lambda size: npz_stating((size // 1024, 32, 32))),
        ("d.npz", zip_stating),
        ("d.zip", zip_stating),
        ("d.tar.gz", tar_stating),
        ("d.mat", lambda size: mat_stating(size // 3072)),
        (
            "images-idx3-ubyte.gz",
            lambda size: gzip.compress(b"\0\0\x08\x03" + struct.pack(">3I", size // 1024, 32, 32)),
        ),
    ],
)
def test_a_file_that_would_unpack_too_far_is_refused(name, stating, gib, limit, tmp_path):
    with pytest.raises(InputError, match=f"{name} unpacks .* {gib}.0 GiB, .*limit of {limit}"):
        read(write(tmp_path / name, stating(gib * 2**30)))


def test_an_array_shorter_than_its_header_says_is_damaged(tmp_path):
    with pytest.raises(InputError, match="promises 1,024,000 bytes"):
        read(write(tmp_path / "d.npz", npz_stating((1000, 32, 32))))


@pytest.mark.parametrize("use_dictionary", [False, True])
def test_parquet_is_held_to_the_limit_even_if_it_stores_a_repeat_once(
    use_dictionary, tmp_path, monkeypatch
):
    table = pa.table({"image": [encoded(PHOTOS[0])] * 4000})
    pq.write_table(table, tmp_path / "d.parquet", compression="zstd", use_dictionary=use_dictionary)
    assert read(tmp_path / "d.parquet", shape=(3, 4, 4)).batch(slice(1)).shape == (1, 3, 4, 4)
    monkeypatch.setattr(limits, "ALWAYS_ALLOWED_BYTES", 2**20)
    with pytest.raises(InputError, match="200 times its own size"):
        read(tmp_path / "d.parquet")


def test_entries_are_counted(tmp_path, monkeypatch):
    pets = class_folders(tmp_path / "pets")
    monkeypatch.setattr(limits, "MOST_ENTRIES", 5)
    packed = [shutil.make_archive(pets, kind, pets) for kind in ("zip", "gztar")]
    for path in *packed, hub_shard(tmp_path / "d.parquet"):
        with pytest.raises(InputError, match="limit of 5 entries"):
            read(path)


def test_what_is_stored_plain_or_compresses_as_images_do_is_let_through(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ALWAYS_ALLOWED_BYTES", 0)
    np.savez_compressed(tmp_path / "packed.npz", x=PHOTOS // 128)
    assert len(read(tmp_path / "packed.npz")) == 6
    monkeypatch.setattr(limits, "MOST_UNPACKED_BYTES", 1000)
    np.savez(tmp_path / "plain.npz", x=PHOTOS)
    assert len(read(tmp_path / "plain.npz")) == 6
