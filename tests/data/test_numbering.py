"""Classes are never renumbered in silence: the figure is right, or the refusal's cure works."""

import shutil

import numpy as np
import pytest
import torch
from data_files import LABELS, PETS, PHOTOS, class_folders, encoded, hub_shard, read, write

import certmark
from certmark import InputError, load_data, load_model
from certmark.data.holdout import divide, training_and_validation
from certmark.data.loading import open_data
from certmark.data.request import Request
from certmark.data.synonyms import class_places


def reader(classes, labels_only=False):
    """Always right about `shade`."""

    def model(images):
        scores = -(images.mean((1, 2, 3))[:, None] * 25.5 - torch.arange(classes)).abs()
        return scores.argmax(1) if labels_only else scores

    return model


def shade(number):
    return np.full((4, 4), 10 * number, np.uint8)


def saved(folder, form, shades):
    """Five pictures for each class name, of the shade given for it."""
    rows = [(name, at, shade(number)) for name, number in shades.items() for at in range(5)]
    names, _, pictures = zip(*rows, strict=True)
    for name, at, pixels in rows:
        write(folder / "set" / name / f"{at}.png", encoded(pixels))
    if form == "csv":
        text = "".join(f"set/{name}/{at}.png,{name}\n" for name, at, _ in rows)
        return write(folder / "list.csv", text.encode())
    if form == "parquet":
        return hub_shard(folder / "d.parquet", pictures, names, None)
    if form == "npz":
        np.savez(folder / "d.npz", x=pictures, y=names)
        return folder / "d.npz"
    if form == "zip":
        return shutil.make_archive(folder / "set", "zip", folder / "set")
    return load_data(folder / "set") if form == "loaded" else folder / "set"


def refused_and_then_right(model, data, names):
    with pytest.raises(InputError, match="--classes FILE"):
        certmark.inspect(model, data)
    assert certmark.inspect(load_model(model, classes=names), data).accuracy == 1


@pytest.mark.parametrize("labels_only", [False, True])
@pytest.mark.parametrize("form", ["folder", "zip", "csv", "parquet", "npz", "loaded"])
def test_data_that_lacks_a_class(form, labels_only, tmp_path):
    data = saved(tmp_path, form, {"a": 0, "b": 1, "d": 3})
    refused_and_then_right(reader(4, labels_only), data, list("abcd"))


@pytest.mark.parametrize("form", ["folder", "zip", "loaded"])
@pytest.mark.parametrize("numbers", [range(11), range(1, 6), (0, 90, 180, 270), (0, 1, 3)])
def test_folders_named_by_numbers_that_two_conventions_read_differently(form, numbers, tmp_path):
    order = sorted(map(str, numbers))
    data = saved(tmp_path, form, {name: at for at, name in enumerate(order)})
    refused_and_then_right(reader(len(order)), data, order)


def test_names_in_words_do_not_settle_the_order_of_numbered_folders(tmp_path):
    data = saved(tmp_path, "folder", {str(number): number for number in range(11)})
    model = load_model(reader(11), classes=list("abcdefghijk"))
    refused_and_then_right(model, data, [*map(str, range(11))])


@pytest.mark.parametrize(("form", "name"), [("folder", "{:02}"), ("csv", "{}")])
def test_numbers_that_can_be_read_in_one_way_need_no_list(form, name, tmp_path):
    data = saved(tmp_path, form, {name.format(number): number for number in range(12)})
    for model in reader(12), reader(12, True), load_model(reader(12), classes=[*"abcdefghijkl"]):
        assert certmark.inspect(model, data).accuracy == 1


def test_a_model_trained_here_on_numbered_folders_remembers_them(tmp_path):
    for copy in "abc":
        saved(tmp_path / copy, "folder", {f"{n}/{copy}": n for n in range(1, 12)})
        shutil.copytree(tmp_path / copy / "set", tmp_path / "set", dirs_exist_ok=True)
    out = tmp_path / "model.safetensors"
    certmark.train("cnn", tmp_path / "set", input_shape=(1, 12, 12), epochs=1, out=out, seed=0)
    assert certmark.inspect(out, tmp_path / "set").class_names == tuple(map(str, range(12)))


@pytest.mark.parametrize("labels_only", [False, True])
def test_a_folder_without_pictures_is_no_class(labels_only, tmp_path):
    data = saved(tmp_path, "folder", {"a": 0, "c": 1, "d": 2})
    write(data / "b-notes" / "readme.txt", b"")
    assert certmark.inspect(reader(3, labels_only), data).accuracy == 1
    assert read(data, class_names=tuple("dca")).labels.tolist() == sorted([0, 1, 2] * 5)
    data = saved(tmp_path / "other", "folder", {"a": 0, "c": 2})
    (data / "b").mkdir()
    refused_and_then_right(reader(3, labels_only), data, list("abc"))


@pytest.mark.parametrize(
    ("shades", "classes"),
    [
        ({"a": 0, "b": 0, "c": 1, "d": 2, "e": 3}, 4),  # the model has no b
        ({"a": 0, "b": 1, "c": 0, "d": 2}, 3),  # nor c, which moves only one class
        ({"b": 1, "c": 2, "plane": 0}, 3),  # it was "airplane" in training
    ],
)
@pytest.mark.parametrize("labels_only", [False, True])
def test_data_with_other_classes_than_the_model_had(shades, classes, labels_only, tmp_path):
    with pytest.raises(InputError, match="--classes FILE"):
        certmark.inspect(reader(classes, labels_only), saved(tmp_path, "folder", shades))


def test_a_model_that_merely_confuses_classes_is_measured(tmp_path):
    data = saved(tmp_path, "folder", {"a": 0, "b": 0, "c": 0, "d": 3, "e": 4})
    for labels_only in False, True:
        assert round(25 * certmark.inspect(reader(5, labels_only), data).accuracy) == 15


def test_a_class_that_only_an_unread_split_has_does_not_shift_the_rest(tmp_path):
    saved(tmp_path / "one", "folder", {"a": 0, "c": 1}).rename(tmp_path / "test")
    saved(tmp_path / "two", "folder", {"a": 0, "z": 5, "c": 1}).rename(tmp_path / "val")
    with pytest.raises(InputError, match="names 3 classes and the model has 2"):
        certmark.inspect(reader(2), tmp_path / "test")


def test_splits_in_memory_share_their_class_numbers():
    names = np.array(PETS)[LABELS]
    parts = {"train": (PHOTOS, names), "val": (PHOTOS[2:], names[2:])}
    assert divide(open_data(parts, Request()), None).held_out.labels.tolist() == LABELS[2:]
    validation = training_and_validation(open_data(parts, Request()), 2)[1]
    assert validation.labels.tolist() == [1, 2]


def test_two_classes_of_one_name_go_by_number_or_by_id(tmp_path):
    twice = "crane", "ant", "crane"
    path = hub_shard(tmp_path / "d.parquet", names=twice)
    assert read(path, class_names=("Crane", "ant, emmet", "crane")).labels.tolist() == LABELS
    with pytest.raises(InputError, match="'ant' in different places"):
        read(path, class_names=("ant", "crane", "bee"))
    assert read((PHOTOS[:1], ["ant"]), class_names=twice).labels == [1]
    with_ids = "n02012849 crane", "n02219486 ant, emmet", "n03126707 crane"
    labels = ["n03126707", "Emmet", "n02012849"]
    assert read((PHOTOS[:3], labels), class_names=with_ids).labels.tolist() == [2, 1, 0]
    for known in twice, with_ids:
        with pytest.raises(InputError, match="'crane' could be the model's class 0 or 2"):
            read((PHOTOS[:1], ["crane"]), class_names=known)


def test_a_name_finds_every_class_that_it_could_mean():
    known = "tench, Tinca tinca", "golf ball", "cardigan", "Cardigan, Cardigan Welsh corgi", "07"
    expected = {"Tench": [0], "1 golf_ball": [1], "cardigan": [2], "Cardigan": [2, 3], "7": [4]}
    assert class_places([*expected, "cat"], known) == expected | {"cat": []}


def test_split_folders_as_kaggle_has_them_and_classes_that_look_like_them(tmp_path):
    class_folders(tmp_path / "intel" / "seg_train" / "seg_train")
    write(tmp_path / "intel" / "seg_test" / "seg_test" / "cat" / "a.png", encoded(PHOTOS[0]))
    assert read(tmp_path / "intel").labels == [2] and len(read(tmp_path / "intel", "train")) == 6
    data = saved(tmp_path / "a", "folder", {"bullet_train": 0, "test_tube": 1})
    assert read(data).class_names == ("bullet_train", "test_tube")
    data = saved(tmp_path / "b", "folder", {"bus": 0, "train": 1})
    assert len(read(data, class_names=("bus", "train"))) == 10
    assert read(data.rename(data.with_name("test"))).class_names == ("bus", "train")
