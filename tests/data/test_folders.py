import io
import tarfile
import unicodedata
import zipfile

import numpy as np
import pytest
from data_files import LABELS, PETS, PHOTOS, class_folders, encoded, holds, pixels_of, read, write
from PIL import Image

from certmark import InputError
from certmark.data.framing import Framing
from certmark.data.pictures import Pictures, Uploads, were_converted

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ORANGE, GREY = (204, 102, 51), (102, 102, 102)


def palette():
    picture = Image.new("P", (5, 9), 1)
    picture.putpalette([0, 0, 0, *ORANGE])
    return picture


@pytest.mark.parametrize(
    ("name", "content", "colour"),
    [
        ("grey.JPG", encoded(Image.new("L", (9, 5), 102), "JPEG"), GREY),
        ("one-bit.png", encoded(Image.new("1", (9, 5), 1)), (255, 255, 255)),
        ("palette.GIF", encoded(palette(), "GIF"), ORANGE),
        ("palette-alpha.png", encoded(palette(), transparency=bytes([0, 200])), ORANGE),
        ("alpha.png", encoded(Image.new("RGBA", (3, 3), (*ORANGE, 90))), ORANGE),
        ("grey-alpha.png", encoded(Image.new("LA", (3, 3), (102, 90))), GREY),
        ("cmyk.jpeg", encoded(Image.new("CMYK", (8, 8), (51, 153, 204, 0)), "JPEG"), ORANGE),
        ("cmyk.tif", encoded(Image.new("CMYK", (8, 8), (51, 153, 204, 0)), "TIFF"), ORANGE),
        ("deep.png", encoded(np.full((4, 6), 102 * 257, np.uint16)), GREY),
        ("deep.TIFF", encoded(np.full((4, 6), 102 * 257, ">u2"), "TIFF"), GREY),
        ("twelve-bit.pgm", b"P5 1 1 4095 " + (1638).to_bytes(2, "big"), GREY),
        ("猫 1.webp", encoded(Image.new("RGB", (7, 3), ORANGE), "WEBP", lossless=True), ORANGE),
        ("from-a-browser.jfif", encoded(Image.new("RGB", (8, 8), ORANGE), "JPEG"), ORANGE),
        ("really-a-png.jpg", encoded(Image.new("RGB", (8, 8), ORANGE)), ORANGE),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_kind_of_picture_keeps_its_colour(name, content, colour, tmp_path):
    write(tmp_path / name, content)
    for images in read(tmp_path, shape=(3, 4, 4)), read(tmp_path):
        assert np.abs(pixels_of(images).astype(int) - colour).max() <= 2
    uploaded = Pictures(Uploads([content]), (3, 2, 2), None)[np.arange(1)][0]
    assert np.abs(uploaded.T.astype(int) - colour).max() <= 2


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "JPEG"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_undone(kind, orientation, turns, tmp_path):
    upright = np.array([[0, 80], [160, 240], [40, 200]], np.uint8).repeat(8, 0).repeat(8, 1)
    exif = Image.Exif()
    exif[0x0112] = orientation
    write(tmp_path / f"a.{kind}", encoded(np.rot90(upright, turns), kind, exif=exif))
    assert np.abs(pixels_of(read(tmp_path))[0, ..., 0].astype(int) - upright).max() <= 2


def test_pictures_and_resized_arrays_are_framed_as_the_model_asks(tmp_path):
    request = {"shape": (3, 16, 16), "resize": True, "framing": Framing(crop=0.5)}
    for data in class_folders(tmp_path), (PHOTOS, LABELS):
        assert holds(read(data, **request), PHOTOS[:, 8:24, 8:24], LABELS)
    request["shape"] = 3, 32, 32
    assert were_converted(read(tmp_path, **request))
    assert holds(read(PHOTOS, **request), PHOTOS, None)


def test_a_class_may_go_by_one_of_its_names_but_not_by_one_that_two_share(tmp_path):
    images = read(class_folders(tmp_path), class_names=("cat, true cat", "emmet, ant", "bée"))
    assert images.labels.tolist() == LABELS
    assert np.array_equal(pixels_of(images), PHOTOS[[4, 5, 0, 1, 2, 3]])
    with pytest.raises(InputError, match="'cat' could be the model's class 0 or 3"):
        read(tmp_path, class_names=("cat", "ant", "bée", "cat"))


def test_litter_is_neither_an_image_nor_a_class(tmp_path):
    class_folders(tmp_path / "test")
    for name in (
        ".DS_Store", "__MACOSX/test/ant/._0.png", "annotations/notes.xml", "test/desktop.ini",
        "test/.ipynb_checkpoints/0-checkpoint.png", "test/$RECYCLE.BIN/old.png", "test/Icon\r",
        "test/ant/@eaDir/0.png/SYNOPHOTO_THUMB_M.jpg", "test/ant/Thumbs.db",
        "test/__pycache__/a.pyc", "test/metadata.parquet",
    ):  # fmt: skip
        write(tmp_path / name, b"litter")
    (tmp_path / "test" / "ant" / "up").symlink_to("..")
    assert holds(read(tmp_path), PHOTOS, LABELS) and read(tmp_path).class_names == tuple(PETS)


def test_a_class_is_one_however_each_split_spells_it(tmp_path, monkeypatch):
    class_folders(tmp_path / "train")
    write(tmp_path / "test" / unicodedata.normalize("NFD", "Bée") / "a.png", encoded(PHOTOS[0]))
    assert read(tmp_path).labels == [1] and read(tmp_path).class_names == tuple(PETS)
    assert read(tmp_path, class_names=("bée", "cat", "ant")).labels == [0]
    monkeypatch.chdir(tmp_path / "test")
    assert read(".").labels == [1]


def test_letters_in_two_cases_stay_two_classes(tmp_path):
    for name in "train/A", "train/a", "test/a":
        write(tmp_path / name / "0.png", encoded(PHOTOS[0]))
    assert read(tmp_path, "train").labels.tolist() == [0, 1] and read(tmp_path).labels == [1]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("empty.png", b"", "damaged"),
        ("cut.jpg", encoded(PHOTOS[0], "JPEG")[:-300], "truncated"),
        ("page.jpg", b"<html>404</html>", "not a picture"),
        ("phone.HEIC", b"\0\0\0\x18ftypheic", "JPEG, PNG"),
        ("floats.tif", encoded(np.ones((2, 2), np.float32), "TIFF"), "floating-point"),
        ("signed.tif", encoded(np.full((2, 2), -1000, np.int32), "TIFF"), "outside 0 to"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_picture_that_cannot_be_read_is_named_not_skipped(name, content, cause, tmp_path):
    write(class_folders(tmp_path) / "cat" / name, content)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read(tmp_path, shape=(3, 8, 8)).batch()


def test_pictures_in_a_zip_from_macos_go_by_their_names_in_it(tmp_path):
    path = tmp_path / "pets.ZIP"
    with zipfile.ZipFile(path, "w") as archive:
        for number, label in enumerate(LABELS):
            name = f"pets/{PETS[label].replace('é', '@@')}/{number}.png"
            archive.writestr(name, encoded(PHOTOS[number]))
            archive.writestr(f"__MACOSX/{name}", b"litter")
    path.write_bytes(path.read_bytes().replace(b"b@@e", "bée".encode()))
    images = read(path)
    assert holds(images, PHOTOS, LABELS) and images.class_names == tuple(PETS)
    assert images.files[2] == str(path / "pets" / "bée" / "2.png")
    assert holds(read(images.files[2]), PHOTOS[2:3], None)
    assert not were_converted(images) and were_converted(read(path, shape=(3, 8, 8)))


def test_a_tar_writes_nothing_and_its_links_lead_nowhere_outside(tmp_path):
    outside = write(tmp_path / "outside.png", encoded(PHOTOS[1]))
    path, content = tmp_path / "deep" / "a.tar", encoded(PHOTOS[0])
    path.parent.mkdir()
    with tarfile.open(path, "w") as archive:
        for name in "../escaped.png", "a.png":
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
        for name, kind, target in ("b", tarfile.LNKTYPE, "a.png"), ("c", tarfile.SYMTYPE, outside):
            member = tarfile.TarInfo(f"{name}.png")
            member.type, member.linkname = kind, str(target)
            archive.addfile(member)
    images = read(path, shape=(3, 32, 32))
    assert holds(images.subset(slice(2)), PHOTOS[[0, 0]], None)
    with pytest.raises(InputError, match=r"c\.png is a link"):
        images.batch()
    assert {each.name for each in tmp_path.iterdir()} == {"deep", "outside.png"}


def test_a_folder_of_data_files_says_to_name_one(tmp_path):
    write(tmp_path / "a.npz", b"")
    write(tmp_path / "b.zip", b"")
    with pytest.raises(InputError, match=r"name one of its files, such as .*a\.npz"):
        read(tmp_path)
