import csv
import io
import shutil
import unicodedata

import pytest
from data_files import LABELS, PETS, PHOTOS, class_folders, encoded, holds, read, write
from hypothesis import given
from hypothesis import strategies as st

from certmark import InputError
from certmark.data.labels import number_names


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("pets"))


def table(header="path,label\n", row="{path},{name}\n", footer=""):
    rows = [
        row.format(path=f"{PETS[label]}/{at}.png", name=PETS[label], label=label, at=at)
        for at, label in enumerate(LABELS)
    ]
    return header + "".join(rows) + footer


def saved(folder, text):
    return write(folder / "list.csv", text if isinstance(text, bytes) else text.encode())


@pytest.mark.parametrize(
    "text",
    [
        table(),
        table(""),
        table().encode("utf-8-sig"),
        table().replace(",", "\t").encode("utf-16"),
        table().replace("\n", "\r\n").replace("/", "\\"),
        table().replace("\n", "\r"),
        unicodedata.normalize("NFD", table()),
        table("sep=;\nDatei;Tierart\n", "{path};{label},0\n"),
        table("Labels,\nExported 2024-01-02,\n,\nFile Name,Class\n", footer=",\n,\n"),
        table("Our pets\n", footer="# the end\n"),
        table(",path,label\n", "{at},{path},{label}.0\n"),
        table(row="{path},{label}.000000000000000000e+00\n"),
        table("0,1\n", "{path},{label}\n"),
        table("id,species,photo,,\n", "{at},{name},{path},,\n"),
        table("label , path , notes\n", '{name} , "{path}" , "one, two\nthree"\n'),
        table("", "{path} {label}\n"),
        table("", "{name};{path}\n"),
    ],
    ids=range(17),
)
def test_a_table_reads_alike_however_it_was_saved(pets, text):
    assert holds(read(saved(pets, text)), PHOTOS, LABELS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_the_first_character_does_not_sway_the_encoding(pets, encoding):
    for start in "#.~_é€\n1":
        text = table(f"{start} our pets\n", "./{path},{name}\n")
        assert read(saved(pets, text.encode(encoding))).class_names == tuple(PETS)


@given(
    st.lists(st.text('xyzé猫,;|" ', max_size=5), min_size=3, max_size=3),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.permutations(range(3)),
)
def test_whatever_the_csv_module_writes_is_read_back(pets, ends, mark, quoting, encoding, order):
    names = [f"{start}{end}." for start, end in zip("abc", ends, strict=True)]
    rows = [(f"{PETS[label]}/{at}.png", names[label], ends[0]) for at, label in enumerate(LABELS)]
    file = io.StringIO()
    csv.writer(file, delimiter=mark, quoting=quoting).writerows(
        [row[at] for at in order] for row in [("path", "label", "notes"), *rows]
    )
    images = read(saved(pets, file.getvalue().encode(encoding)))
    assert images.labels.tolist() == LABELS and images.class_names == tuple(names)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (table(footer="cat/9.png,cat\n"), "line 8 .* names cat/9.png"),
        (table(footer="cat/5.png,\n"), "line 8 .* has no label"),
        (table(footer="cat/5.png,#N/A\n"), "line 8 .* has no label"),
        (table(footer="cat/5.png,0.5\n"), "line 8 .* the label 0.5"),
        (table(footer="cat/5.png,1.000\n"), "line 8 .* the label 1.000"),
        (table(footer="cat/5.png,Cat\n"), "'cat' and 'Cat'"),
        (table(footer="cat/5.png,cat, black\n"), "line 8 .* more cells"),
        (table("path,label\ncat/5,cat\n"), "line 2 .* 'cat/5'"),
        (table("cat/5,cat\n"), "line 1 .* 'cat/5'"),
        (table('path,label\ncat/5.png,"cat\n'), "quote is left open"),
        (table("path,colour,kind\n", "{path},red,{name}\n"), "2 columns that could be"),
        ("id,label\n1,cat\n", "no column of picture paths"),
        ("", "no column of picture paths"),
        (table(footer="cat/5.png,cat.\n"), "'cat' and 'cat.'"),
        (table(footer="cat/5.png,cat\0\n"), "line 8 .* control character"),
        (table(row="{path},{label}\n", footer="cat/5.png,about 2\n"), "'about 2' once"),
        (table("path,label,split\n", "{path},0,test\n", "cat/5.png,0,tset"), "line 8 .* 'tset'"),
        (table().encode("cp1252"), "save it as CSV UTF-8"),
        ("cat/5.png,猫\nant/0.png,狗".encode("gbk"), "save it as CSV UTF-8"),
    ],
    ids=range(19),
)
def test_what_is_wrong_or_unclear_is_named(pets, text, cause):
    with pytest.raises(InputError, match=cause):
        read(saved(pets, text))


def test_a_column_of_splits_shares_the_classes(pets):
    text = table("path,label,split\n", "{path},{name},Train\n", "cat/5.png,cat,valid\n")
    assert holds(read(saved(pets, text + "ant/0.png,,test\n")), PHOTOS[5:], [2])
    assert holds(read(pets / "list.csv", "test"), PHOTOS[:1], None)
    assert holds(read(pets / "list.csv", "train"), PHOTOS, LABELS)


def test_paths_alone_have_no_labels_and_may_start_from_a_usual_folder(tmp_path):
    write(tmp_path / "set" / "images" / "my cat.png", encoded(PHOTOS[0]))
    for text in "my cat.png\n", "id,path\n7,my cat.png\n", f"{tmp_path}/set/images/my cat.png":
        assert holds(read(saved(tmp_path / "set", text)), PHOTOS[:1], None)
    saved(tmp_path / "set", "my cat.png,3")
    packed = shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set")
    assert holds(read(f"{packed}/list.csv"), PHOTOS[:1], [3])


def test_over_a_thousand_numbered_classes_keep_their_numbers_and_years_do_not():
    assert number_names(map(str, range(1200)), None, "")[0]["1100"] == 1100
    assert number_names(["2023", "2024"], None, "") == ({"2023": 0, "2024": 1}, ("2023", "2024"))


def flat(folder):
    for at, pixels in enumerate(PHOTOS):
        write(folder / f"{at}.png", encoded(pixels))


@pytest.mark.parametrize(
    ("name", "folder", "text"),
    [
        ("labels.csv", "train", table("Our pets\nid;breed\n", "{at};{name}\n")),
        ("trainLabels.csv", "train", table("id,label\n", "{at},{name}\n")),
        ("train.csv", "train_images", table("id_code,diagnosis\n", "{at},{label}\n")),
        ("train.csv", "train/train", table("id,has_pet\n", "{at}.png,{label}\n")),
        (
            "train.csv",
            "images",
            "image_id,z,y,x\n0,1,0,0\n1,1.0,0,0\n2,0,1,0\n3,0,1,0\n4,0,0,1\n5,0,0,1\n",
        ),
    ],
    ids=range(5),
)
def test_tables_as_kaggle_has_them(name, folder, text, tmp_path):
    flat(tmp_path / folder)
    assert holds(read(write(tmp_path / name, text.encode())), PHOTOS, LABELS)


def test_a_bare_name_is_not_matched_to_the_wrong_picture_or_class(tmp_path):
    flat(tmp_path / "train")
    with pytest.raises(InputError, match="no column of picture paths"):
        read(write(tmp_path / "test.csv", b"id,label\n0,cat\n1,ant\n"))
    with pytest.raises(InputError, match=r"line 3 .* '9'"):
        read(write(tmp_path / "train.csv", b"id,label\n0,cat\n9,ant\n"))
    with pytest.raises(InputError, match=r"line 3 .* marks 2 classes"):
        read(write(tmp_path / "train.csv", b"id,cat,ant\n0,1,0\n1,1,1\n"))


def test_a_table_of_pixels(tmp_path):
    header = "label," + ",".join(f"pixel{at}" for at in range(16))
    grey = PHOTOS[:, :4, :4, :1]
    rows = [",".join(map(str, [y, *x.ravel()])) for x, y in zip(grey, LABELS, strict=True)]
    assert holds(read(saved(tmp_path, "\r\n".join([header, *rows]))), grey, LABELS)
    backwards = ["; ".join(reversed(row.split(","))) for row in (header, *rows)]
    assert holds(read(saved(tmp_path, "\n".join(backwards))), grey, LABELS)
    with pytest.raises(InputError, match="#N/A"):
        read(saved(tmp_path, "\n".join([header, "#N/A" + rows[0][1:], *rows])))


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("metadata.csv", "file_name,label\n", "{at}.png,{name}\n"),
        ("metadata.jsonl", "", '{{"file_name": "{at}.png", "label": "{name}", "box": [1]}}\n'),
    ],
)
def test_a_folders_metadata_gives_its_labels(name, header, row, tmp_path):
    for split in "train", "validation":
        flat(tmp_path / split)
    write(tmp_path / "train" / name, table(header, row).encode())
    write(tmp_path / "validation" / name, (header + row.format(at=5, name="cat")).encode())
    assert holds(read(tmp_path), PHOTOS[5:], [2]) and holds(read(tmp_path, "train"), PHOTOS, LABELS)
    write(tmp_path / name, table(header, row.replace("{at}", "validation/{at}")).encode())
    assert holds(read(tmp_path, "val"), PHOTOS, LABELS)


def test_roboflows_classes_are_labels_and_captions_are_not(tmp_path):
    flat(tmp_path)
    write(tmp_path / "_classes.csv", b"filename, ant, cat\n0.png, 0, 1\n1.png, 1, 0\n")
    assert holds(read(tmp_path), PHOTOS[:2], [1, 0])
    write(tmp_path / "metadata.csv", table("file_name,text\n", "{at}.png,a {name}\n").encode())
    assert holds(read(tmp_path), PHOTOS, None)
