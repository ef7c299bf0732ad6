import gzip
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from data_files import idx_bytes
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import TensorDataset

from certmark import InputError, load_data
from certmark.data.loading import open_data
from certmark.data.request import Request

PIXELS = np.random.default_rng(0).integers(256, size=(6, 5, 4, 3), dtype=np.uint8)
NCHW = PIXELS.transpose(0, 3, 1, 2) / np.float32(255)
LABELS = np.array([0, 0, 1, 1, 2, 2])


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


@pytest.mark.parametrize(
    "data",
    [
        (PIXELS, LABELS),
        (PIXELS.astype(int), LABELS[:, None].astype(float)),
        (PIXELS / 255, np.eye(3)[LABELS]),
        (torch.from_numpy(NCHW), LABELS.tolist()),
        (NCHW, np.array(["ant", "bee", "cat"])[LABELS]),
        TensorDataset(torch.from_numpy(NCHW), torch.from_numpy(LABELS)),
        {"Train": (PIXELS[:1], [0]), "Test": (PIXELS, LABELS)},
    ],
)
def test_every_form_in_memory_gives_the_same_images(data):
    images = load_data(data)
    assert images.batch().tobytes() == NCHW.tobytes() and images.labels.tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    ("pixels", "found"), [(NCHW * 255, "to 255"), (NCHW * 2 - 1, "from -1"), (NCHW * np.nan, "nan")]
)
def test_floats_out_of_range_are_refused_with_both_ranges(pixels, found):
    with pytest.raises(InputError, match=f"{found}.*from 0 to 1"):
        load_data(pixels)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (LABELS - 1, "label -1"),
        (LABELS / 2, "label 0.5"),
        (LABELS[:5], "6 images but 5"),
        (np.ones((6, 3)), "several"),
    ],
)
def test_bad_labels_are_named(labels, cause):
    with pytest.raises(InputError, match=cause):
        load_data((PIXELS, labels))


def test_npz_splits_in_any_letter_case_share_their_class_names(tmp_path):
    np.savez(
        tmp_path / "d.npz", X_train=PIXELS, Y_train=list("aabbcc"), X_test=PIXELS[:1], y_test=["c"]
    )
    assert load_data(tmp_path / "d.npz").labels.tolist() == [2]
    assert len(load_data(tmp_path / "d.npz", "train")) == 6
    with pytest.raises(InputError, match="no 'val' split; it has train, test"):
        load_data(tmp_path / "d.npz", "val")


def test_a_pickle_in_an_npz_is_not_loaded(tmp_path):
    np.savez(tmp_path / "d.npz", x=np.array([print], object))
    with pytest.raises(InputError, match="allow_pickle"):
        load_data(tmp_path / "d.npz")


def test_idx_files_plain_or_zipped(tmp_path):
    (tmp_path / "train-images.idx3-ubyte").write_bytes(idx_bytes(PIXELS[:2, :, :, 0]))
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(PIXELS[..., 0])))
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(idx_bytes(LABELS))
    for path in tmp_path, tmp_path / "t10k-images-idx3-ubyte.gz":
        images = load_data(path)
        assert np.array_equal(images.batch(), NCHW[:, :1]) and np.array_equal(images.labels, LABELS)
    assert load_data(tmp_path, "train").labels is None


@given(
    st.sampled_from(["images-idx3-ubyte", "images-idx3-ubyte.gz", "d.npz", "p.png"]),
    st.floats(0, 0.9),
    st.binary(max_size=3),
)
def test_a_file_cut_short_is_named(name, share, junk):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        if name == "d.npz":
            np.savez_compressed(path, x=PIXELS)
        elif name == "p.png":
            save(path, np.random.default_rng(0).integers(256, size=(30, 30), dtype=np.uint8))
        else:
            content = idx_bytes(PIXELS[..., 0])
            path.write_bytes(gzip.compress(content) if name.endswith("gz") else content)
        path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)] + junk)
        with pytest.raises(InputError, match=name):
            load_data(path).batch()


def test_class_folders_keep_their_numbers_when_a_split_lacks_one(tmp_path):
    for number, name in enumerate(["ant", "bée", "cat"]):
        save(tmp_path / "Train" / name / "a.PNG", PIXELS[number])
    save(tmp_path / "test" / "cat" / "a.png", PIXELS[5])
    (tmp_path / "test" / "cat" / "._a.png").write_bytes(b"litter")
    (tmp_path / "test" / "cat" / "Thumbs.db").write_bytes(b"litter")
    for path in tmp_path, tmp_path / "test":
        images = load_data(path)
        assert images.labels.tolist() == [2] and np.array_equal(images.batch(), NCHW[5:])
    assert open_data(tmp_path, Request(class_names=("Cat", "bée", "ant"))).load(
        "test", ()
    ).labels == [0]
    with pytest.raises(InputError, match="'ant'"):
        open_data(tmp_path, Request(class_names=("cat", "bée"))).load("test", ())


def test_numbered_folders_are_in_numeric_order(tmp_path):
    for number in range(12):
        save(tmp_path / str(number) / "a.png", np.full((4, 4), number, np.uint8))
    images = load_data(tmp_path)
    assert (
        (images.batch()[:, 0, 0, 0] * 255).round().tolist()
        == images.labels.tolist()
        == [*range(12)]
    )


def test_pictures_are_brought_to_the_models_shape(tmp_path):
    save(tmp_path / "a.png", np.full((9, 7), 51 * 257, np.uint16))
    save(tmp_path / "b.png", np.full((3, 3, 4), 51, np.uint8))
    with pytest.raises(InputError, match="--input-shape"):
        load_data(tmp_path)
    images = open_data(tmp_path, Request((3, 4, 4))).load("all", ())
    assert images.labels is None and np.allclose(images.batch(), np.full((2, 3, 4, 4), 0.2))


def test_arrays_are_resized_only_when_asked():
    with pytest.raises(InputError, match="3×5×4, and the model takes 3×8×8"):
        open_data(PIXELS, Request((3, 8, 8))).load("all", ())
    resized = open_data(PIXELS, Request((3, 10, 8), resize=True)).load("all", ()).batch()
    expected = torch.nn.functional.interpolate(torch.from_numpy(NCHW), (10, 8), mode="bilinear")
    assert np.allclose(resized, expected, atol=1.5 / 255)


def test_pictures_are_read_when_asked_for_or_once_for_training(tmp_path):
    for number, pixels in enumerate(PIXELS):
        save(tmp_path / f"{number}.png", pixels)
    streamed = load_data(tmp_path).subset(np.array([4, 1, 5]))
    cached = streamed.cached()
    (tmp_path / "5.png").unlink()
    assert np.array_equal(cached.batch(np.array([2, 0])), NCHW[[5, 4]])
    with pytest.raises(InputError, match=r"5\.png"):
        streamed.batch()


@pytest.mark.parametrize(
    "keys",
    [
        ("test_images", "test_labels"),
        ("testX", "testY"),
        ("X_valid", "y_val"),
        ("images", "labels"),
        ("data", "target"),
        ("arr_0", "arr_1"),
    ],
)
def test_arrays_go_by_the_names_that_they_are_published_under(keys, tmp_path):
    arrays = dict(zip(keys, (PIXELS, LABELS[:, None]), strict=True))
    np.savez(tmp_path / "d.npz", **arrays, label_names=list("cba"), years=[2020])
    images = load_data(tmp_path / "d.npz")
    assert np.array_equal(images.batch(), NCHW) and np.array_equal(images.labels, LABELS)
    assert images.class_names == tuple("cba")


def test_flat_grey_images_take_the_models_shape():
    source = open_data(PIXELS[..., 0].reshape(6, 20), Request((1, 5, 4)))
    assert np.array_equal(source.load("all", ()).batch(), NCHW[:, :1])
