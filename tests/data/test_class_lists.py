import csv
import io
import json

import pytest
from data_files import write
from hypothesis import given
from hypothesis import strategies as st

from certmark import InputError
from certmark.data.class_lists import read_class_names

NAMES = ["tench, Tinca tinca", "crane", "potter's wheel", "bée", "crane"]
IDS = ["n01440764", "n02012849", "n03992509", "n02206856", "n03126707"]
BY_NUMBER = dict(enumerate(NAMES))


def lines(form, header=""):
    rows = (
        form.format(at=at, next=at + 1, name=name, id=IDS[at]) for at, name in BY_NUMBER.items()
    )
    return header + "\n".join(rows) + "\n"


def read(folder, text, name="classes.txt"):
    return read_class_names(write(folder / name, text.encode() if isinstance(text, str) else text))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", lines("{name}")),
        ("a.txt", lines("{name} \r\n").encode("utf-16")),
        ("a.txt", lines("{name!r},")),
        ("a.txt", lines("{at} {name}")),
        ("a.txt", lines("{next}. {name}")),
        ("a.txt", lines("{at}: {name!r},")),
        ("a.txt", lines("{at}\t{name}", "Our classes\n")),
        ("a.txt", lines("{name}\t{at}")),
        ("a.txt", "\n".join(reversed(lines("{at}:{name}").splitlines()))),
        ("a.txt", repr(BY_NUMBER).replace("', ", "',\n ")),
        ("a.txt", f"```json\n// exported\n{json.dumps(NAMES)}\n```\n"),
        ("a.py", f"CLASSES = {tuple(NAMES)}\n"),
        ("a.json", json.dumps(NAMES, indent=1).encode("utf-8-sig")),
        ("a.json", json.dumps(dict(reversed(BY_NUMBER.items())))),
        ("a.json", json.dumps([{"id": at, "name": NAMES[at]} for at in (4, 2, 0, 1, 3)])),
        ("config.json", json.dumps({"label2id": {"crane": 4}, "id2label": BY_NUMBER, "a": None})),
        ("metadata.json", json.dumps({"modelName": "tm-my-image-model", "labels": NAMES})),
        ("a.csv", lines('{at},"{name}"')),
        ("a.csv", lines('{at},"{name}"', "ClassId,SignName\n")),
        ("a.csv", lines('{at},"{name}"', ",label\n")),
        ("a.csv", lines("{name};12;{next}", "Export;;\n;;\nClass name;Count;ID\n")),
        ("a.csv", lines('"{name}"', "label\n")),
        ("a.tsv", lines("{at}\t{name}", "Nummer\tTier\n")),
    ],
    ids=range(23),
)
def test_a_list_reads_alike_however_it_was_published(name, text, tmp_path):
    assert read(tmp_path, text, name) == NAMES


@pytest.mark.parametrize(
    "text",
    [
        lines("{id} {name}"),
        lines("{id}\t{name}"),
        lines('{at},{id},"{name}"', "index,wnid,name\n"),
        json.dumps({at: [IDS[at], name] for at, name in BY_NUMBER.items()}),
        json.dumps(dict(zip(IDS, NAMES, strict=True))),
    ],
    ids=range(5),
)
def test_wordnet_ids_stay_with_their_names(text, tmp_path):
    assert read(tmp_path, text) == lines("{id} {name}").splitlines()


@pytest.mark.parametrize(
    "names",
    [
        ["0", "1", "10", "2"],
        ["1 star", "2 stars", "3 stars"],
        ["20 mph", "30 mph", "stop"],
        ["0 mph", "10 mph"],
        ["class 0", "class 1"],
        ["label", "name, tag"],
        ["[background]", "cat"],
        ["background", "1 euro", "2 cents"],
    ],
)
def test_names_that_look_like_numbers_or_headers_stay_whole(names, tmp_path):
    assert read(tmp_path, "\n".join(names)) == names


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0: ant\n1: bee\n3: cat", "'cat' the number 3 where 2 is due"),
        ('{"ant": 0, "bee": 0}', "the number 0 where 1 is due"),
        ("\n".join(sorted(f"{at} c{at}" for at in range(11))), "10 before 2"),
        (json.dumps(NAMES)[:-9], "truncated"),
        ("{0: print('ran'), 1: 'a'}", "cannot read"),
        ('{"hidden_size": "large"}', "no id2label"),
        ("index,name\n0,tench, Tinca tinca\n1,cat", "does not fit the header"),
        ("ant\n", "two or more"),
        ("", "two or more"),
        ("bée\ncat".encode("cp1252"), "save it as UTF-8"),
    ],
    ids=range(10),
)
def test_what_is_wrong_or_unclear_is_named(text, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)


@given(
    st.lists(st.text("xé猫,;:'\"", max_size=4), min_size=2, max_size=12), st.sampled_from(",;\t")
)
def test_what_python_writes_is_read_back(tmp_path_factory, middles, delimiter):
    folder, table = tmp_path_factory.getbasetemp(), io.StringIO()
    names = [f"a{middle}z" for middle in middles]
    csv.writer(table, delimiter=delimiter).writerows([("id", "name"), *enumerate(names)])
    for text in table.getvalue(), json.dumps(names), repr(dict(enumerate(names))), "\n".join(names):
        assert read(folder, text) == names
