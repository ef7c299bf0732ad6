import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import data_files as files
import numpy as np
import pytest
from data_files import LABELS, PETS, PHOTOS, holds, hub_shard, read, write
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import savemat

from certmark import InputError
from certmark.data.holdout import divide
from certmark.data.loading import open_data
from certmark.data.request import Request


def hub(folder):
    hub_shard(folder / "data" / "test-00000-of-00002.parquet", PHOTOS[:3], LABELS[:3])
    hub_shard(folder / "data" / "test-00001-of-00002.parquet", PHOTOS[3:], LABELS[3:])
    hub_shard(folder / "data" / "train-00000-of-00001-1359597a.parquet", PHOTOS[:1], [2])
    write(folder / "banner.png", files.encoded(PHOTOS[0]))
    return folder


def npz(folder):
    folder.mkdir(parents=True)
    np.savez_compressed(folder / "d.npz", x=PHOTOS, y=LABELS)
    return folder


WRITERS = [
    files.mnist, files.cifar10, files.cifar100, files.svhn, files.tiny_imagenet,
    files.class_folders, hub, npz,
]  # fmt: skip


@pytest.mark.parametrize("packing", [None, "zip", "tar", "gztar"])
@pytest.mark.parametrize("writer", WRITERS)
def test_every_format_reads_alike_unpacked_wrapped_or_packed(writer, packing, tmp_path):
    folder = writer(tmp_path / "download" / "set")
    paths = [folder, folder.parent]
    if packing:
        paths = [shutil.make_archive(tmp_path / p.name, packing, p) for p in paths]
    for path in paths:
        assert holds(read(path), PHOTOS[..., :1] if writer is files.mnist else PHOTOS, LABELS)


def test_cifar_joins_its_batches_and_names_its_classes(tmp_path):
    train = read(files.cifar10(tmp_path / "ten"), "train")
    assert holds(train, PHOTOS[:5], [9, 8, 7, 6, 5]) and train.class_names == tuple("abcdefghij")
    train = read(files.cifar100(tmp_path / "hundred") / "train.bin")
    assert holds(train, PHOTOS[:1], [99]) and train.class_names[99] == "c99"
    assert train.split == "train"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (files.cifar_records(PHOTOS, LABELS)[:-1], "whole records of 3,073"),
        (files.cifar_records(PHOTOS, [10] * 6), "label 10"),
    ],
    ids=["cut", "label"],
)
def test_a_damaged_cifar_batch_is_named(content, cause, tmp_path):
    write(files.cifar10(tmp_path) / "data_batch_3.bin", content)
    with pytest.raises(InputError, match=rf"data_batch_3\.bin.*{cause}"):
        read(tmp_path, "train")


def test_svhns_extra_split_is_read_only_by_name(tmp_path):
    arrays = {"X": PHOTOS[:2].transpose(1, 2, 3, 0), "y": [10.0, 9.0]}
    savemat(files.svhn(tmp_path) / "extra_32x32.mat", arrays)
    assert holds(read(tmp_path, "extra"), PHOTOS[:2], [0, 9]) and len(read(tmp_path)) == 6


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"X": PHOTOS[:2].transpose(1, 2, 3, 0), "y": [0, 10]}, "from 0 to 10"),
        ({"digitStruct": np.zeros(3)}, "cropped digits"),
    ],
)
def test_a_mat_file_that_is_not_svhn_is_not_guessed_at(arrays, cause, tmp_path):
    savemat(tmp_path / "other.mat", arrays)
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "other.mat")


def test_tiny_imagenet_is_measured_on_val_as_its_test_split_has_no_labels(tmp_path):
    folder = files.tiny_imagenet(tmp_path)
    assert read(folder).split == "val" and holds(read(folder, "test"), PHOTOS[5:], None)
    assert read(folder, labels=False).split == "test"
    division = divide(open_data(folder, Request()), None)
    assert division.train.labels.tolist() == [0, 1, 2, 3] and division.held_out.split == "val"
    assert read(folder / "val").class_names == ("n01", "n02", "n03", "n04")
    write(folder / "val" / "images" / "stray.JPEG", files.encoded(PHOTOS[0]))
    with pytest.raises(InputError, match=r"stray\.JPEG has no class"):
        read(folder)


def test_tiny_imagenet_after_its_val_split_was_sorted_into_class_folders(tmp_path):
    val = files.tiny_imagenet(tmp_path) / "val"
    for number, label in enumerate(LABELS):
        picture = val / "images" / f"val_{number}.JPEG"
        write(val / f"n0{label + 1}" / picture.name, picture.read_bytes())
        picture.unlink()
    assert holds(read(tmp_path), PHOTOS, LABELS)


def test_parquet_rows_come_in_any_order_across_shards_and_groups(tmp_path):
    images, order = read(hub(tmp_path)), np.array([5, 0, 3, 3, 2])
    assert images.class_names == tuple(PETS)
    assert holds(images.subset(order), PHOTOS[order], [2, 0, 1, 1, 1])
    assert holds(read(tmp_path, "train"), PHOTOS[:1], [2])


def test_a_missing_shard_is_noticed_unless_one_file_is_named(tmp_path):
    (hub(tmp_path) / "data" / "test-00001-of-00002.parquet").unlink()
    with pytest.raises(InputError, match="1 of the 2 shards"):
        read(tmp_path)
    assert len(read(tmp_path / "data" / "test-00000-of-00002.parquet")) == 3


def test_the_label_minus_one_means_none(tmp_path):
    hub_shard(tmp_path / "test" / "0000.parquet", labels=[-1] * 6)
    hub_shard(tmp_path / "train" / "0000.parquet", PHOTOS.repeat(5, 0), LABELS * 5)
    assert holds(read(tmp_path), PHOTOS, None)
    assert divide(open_data(tmp_path, Request()), None).held_back
    hub_shard(tmp_path / "validation" / "0000.parquet")
    assert holds(read(tmp_path), PHOTOS, LABELS)
    with pytest.raises(InputError, match=r"row 4 of .*some\.parquet has no label"):
        read(hub_shard(tmp_path / "some.parquet", labels=[0, 0, 1, 1, -1, 2]))


def test_parquet_columns_as_the_hubs_cifar100_names_them(tmp_path):
    path = hub_shard(tmp_path / "d.parquet", columns=("img", "fine_label"), coarse_label=[0] * 6)
    assert holds(read(path), PHOTOS, LABELS)


def test_parquet_labels_as_text_are_numbered_over_all_splits(tmp_path):
    hub_shard(tmp_path / "pets-train.parquet", labels=[PETS[each] for each in LABELS], names=None)
    hub_shard(tmp_path / "pets-test.parquet", PHOTOS[:1], ["cat"], None)
    assert holds(read(tmp_path), PHOTOS[:1], [2])


def test_parquet_faults_are_named(tmp_path, monkeypatch):
    path = hub_shard(tmp_path / "a" / "test.parquet", [*PHOTOS[:3], b"junk"], LABELS[:4])
    with pytest.raises(InputError, match=r"row 3 of .*test\.parquet is damaged"):
        read(path)
    with pytest.raises(InputError, match="several labels"):
        read(hub_shard(tmp_path / "b" / "test.parquet", labels=[[0, 1]] * 6))
    with pytest.raises(InputError, match="different data sets"):
        read(tmp_path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match="`parquet` extra"):
        read(path)


@pytest.mark.parametrize(
    ("known", "labels"),
    [
        (("Cat", "ant", "dog", "bée"), [1, 1, 3, 3, 0, 0]),
        (("cat, true cat", "ant", "dog", "bée"), [1, 1, 3, 3, 0, 0]),
        (("ant", "wasp", "cat"), LABELS),
        (("LABEL_0", "LABEL_1", "LABEL_2"), LABELS),
    ],
)
def test_numbered_labels_follow_the_models_names(known, labels, tmp_path):
    assert read(hub_shard(tmp_path / "d.parquet"), class_names=known).labels.tolist() == labels


def test_names_that_only_partly_match_in_another_order_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"'ant' in different places.*no 'bée'"):
        read(hub_shard(tmp_path / "d.parquet"), class_names=("cat", "wasp", "ant"))


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize(
    ("name", "instead"),
    [
        ("data_batch_1", "binary version"),
        ("train", "cifar100"),
        ("mnist.pkl.gz", "numpy.savez"),
        ("test.pt", "numpy.savez"),
    ],
)
def test_pickles_are_refused_with_what_to_use(name, instead, tmp_path):
    path = write(tmp_path / "set" / name, pickle.dumps(Touch(tmp_path / "ran")))
    write(tmp_path / "set" / "readme.html", b"")
    packed = shutil.make_archive(tmp_path / "python", "gztar", tmp_path, "set")
    for given_path in path, path.parent, packed:
        with pytest.raises(InputError, match=f"is a pickle.*{instead}"):
            read(given_path)
    assert not (tmp_path / "ran").exists()


@pytest.fixture(scope="module")
def whole_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    pets = files.class_folders(folder / "pets")
    return [
        files.svhn(folder) / "test_32x32.mat",
        hub_shard(folder / "d.parquet"),
        npz(folder / "npz") / "d.npz",
        *(Path(shutil.make_archive(pets, kind, pets)) for kind in ("zip", "tar", "gztar", "xztar")),
    ]


@settings(max_examples=150)
@given(st.integers(0, 6), st.floats(0, 1))
def test_a_download_that_broke_off_is_named_or_has_lost_nothing(whole_files, which, share):
    content = whole_files[which].read_bytes()
    with tempfile.TemporaryDirectory() as folder:
        path = write(Path(folder, whole_files[which].name), content[: int(share * len(content))])
        try:
            assert holds(read(path), PHOTOS, LABELS)
        except InputError as error:
            assert path.name in str(error)


def test_a_tar_cut_between_two_files_is_not_taken_for_whole(whole_files, tmp_path):
    content = whole_files[4].read_bytes()
    for end in range(0, len(content.rstrip(b"\0")), 512):
        with pytest.raises(InputError, match=r"cut\.tar"):
            read(write(tmp_path / "cut.tar", content[:end]))
