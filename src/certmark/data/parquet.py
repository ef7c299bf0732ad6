"""Parquet files of encoded pictures, as Hugging Face's `datasets` writes them."""

import bisect
import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate
from typing import IO, Any

from certmark.data.archives import Entry, opened, packed_size
from certmark.data.images import Images
from certmark.data.labels import label_column, labelled_images
from certmark.data.limits import check_entries, check_unpacked
from certmark.data.pictures import Pictures
from certmark.data.request import Request, Splits, split_named, split_within
from certmark.errors import InputError, needing_extra

_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)(?:-\w+)?\.parquet", re.IGNORECASE)


def is_parquet(file: Entry) -> bool:
    return file.suffix.lower() == ".parquet" and not file.is_dir()


def open_parquet(files: Sequence[Entry], request: Request, *, whole: bool) -> Splits:
    """If `whole`, a split that lacks some of its shards is refused."""
    splits: dict[str, list[Entry]] = {}
    for file in files:
        splits.setdefault(_split(file), []).append(file)
    for shards in splits.values():
        if other := next((each for each in shards if each.parent != shards[0].parent), None):
            raise InputError(
                f"{shards[0].parent} and {other.parent} hold different data sets; name one"
            )
    return {split: partial(_read, split, splits, request, whole) for split in splits}


def _split(file: Entry) -> str:
    shard = _SHARD.fullmatch(file.name)
    if shard and shard[1] != "data":
        return split_within(shard[1]) or shard[1]
    return split_within(file.name) or split_named(file.parent.name) or "all"


def _require_all_shards(files: Sequence[Entry]) -> None:
    """A download that broke off must not pass for the whole split."""
    shards = [shard for file in files if (shard := _SHARD.fullmatch(file.name))]
    for shard in shards:
        found = sum(other.group(1, 3) == shard.group(1, 3) for other in shards)
        if found != int(shard[3]):
            raise InputError(
                f"{files[0].parent} has {found} of the {int(shard[3])} shards named like "
                f"{shard[0]}; download the rest, or name one file to read it alone"
            )


@contextmanager
def _parquet(path: Entry, footer: Any = None) -> Iterator[Any]:
    with needing_extra("parquet", "reading Parquet"):
        from pyarrow import parquet
    with opened(path, "a Parquet file") as file:
        yield parquet.ParquetFile(file, metadata=footer)


@dataclass(frozen=True, eq=False)
class _Shard:
    path: Entry
    footer: Any
    picture_column: str
    group_sizes: list[int]
    labels: list[Any]
    """None for an image without one."""
    class_names: tuple[str, ...] | None


def _read(split: str, splits: dict[str, list[Entry]], request: Request, whole: bool) -> Images:
    if whole:
        _require_all_shards(splits[split])
    shards = [_shard(path, request.labels) for path in splits[split]]
    where = str(shards[0].path if len(shards) == 1 else shards[0].path.parent)
    if other := next((each for each in shards if each.class_names != shards[0].class_names), None):
        raise InputError(f"{shards[0].path} and {other.path} name different classes")
    rows = _Rows(shards)
    if len(rows) == 0:
        raise InputError(f"{where} holds no images")
    labels = [label for shard in shards for label in shard.labels]
    if all(label is None for label in labels):
        return Images.of(Pictures(rows, request.shape, request.framing))
    if None in labels:
        raise InputError(
            f"{rows.name(labels.index(None))} has no label (-1 or null), and other rows have; "
            "drop such rows, or all the labels"
        )
    every_label = None
    if isinstance(labels[0], str):  # so that a class missing from one split does not renumber
        others = [_shard(path, True) for name in splits if name != split for path in splits[name]]
        every_label = [str(each) for one in shards + others for each in one.labels if each]
    pixels = Pictures(rows, request.shape, request.framing)
    return labelled_images(pixels, labels, shards[0].class_names, request, where, every_label)


def _shard(path: Entry, with_labels: bool) -> _Shard:
    with _parquet(path) as file:
        groups = [file.metadata.row_group(at) for at in range(file.num_row_groups)]
        sizes = [group.num_rows for group in groups]
        check_entries(path, sum(sizes))
        check_unpacked(path, sum(group.total_byte_size for group in groups), packed_size(path))
        schema = file.schema_arrow
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = described.get("info", {}).get("features") or {}
        names = {
            column: tuple(feature["names"])
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
        labels: list[Any] = [None] * sum(sizes)
        column = label_column(schema.names, list(names), path) if with_labels else None
        if column is not None:
            given = _values(file, path, column, range(len(groups)))
            labels = [None if each in (-1, "") else each for each in given]
        pictures = _picture_column(path, schema)
        return _Shard(path, file.metadata, pictures, sizes, labels, names.get(column))


def _picture_column(path: Entry, schema: Any) -> str:
    from pyarrow import types

    def holds_pictures(kind: Any) -> bool:
        if types.is_struct(kind):
            return bool(kind.get_field_index("bytes") >= 0)
        return bool(types.is_binary(kind) or types.is_large_binary(kind))

    found: list[str] = [field.name for field in schema if holds_pictures(field.type)]
    usual = [name for name in found if name.lower() in ("image", "img")]
    if len(usual or found) != 1:
        raise InputError(
            f"{path} needs one column of encoded pictures, or one named image; "
            f"its columns are {', '.join(schema.names)}"
        )
    return (usual or found)[0]


def _values(file: Any, path: Entry, column: str, groups: Sequence[int]) -> list[Any]:
    """A column's values, or the bytes of its pictures. Parquet stores a repeat just once, so the
    size that it states says nothing of how much comes out."""
    values: list[Any] = []
    seen: dict[Any, Any] = {}
    unpacked, packed = 0, packed_size(path)
    for batch in file.iter_batches(64, row_groups=groups, columns=[column], use_threads=False):
        check_unpacked(path, unpacked := unpacked + batch.nbytes, packed)
        for value in batch.column(0).to_pylist():
            value = value.get("bytes") or value.get("path") if isinstance(value, dict) else value
            if isinstance(value, list):
                raise InputError(f"{path} gives several labels to an image; each needs exactly one")
            values.append(seen.setdefault(value, value))
    return values


def _group(shard: _Shard, number: int) -> list[Any]:
    with _parquet(shard.path, shard.footer) as file:
        return _values(file, shard.path, shard.picture_column, [number])


class _Rows:
    """The pictures of some shards, with one row group in memory at a time."""

    def __init__(self, shards: Sequence[_Shard]) -> None:
        self._groups = [
            (shard, number) for shard in shards for number in range(len(shard.group_sizes))
        ]
        self._starts = [0, *accumulate(size for shard in shards for size in shard.group_sizes)]
        self._group = lru_cache(maxsize=1)(_group)

    def __len__(self) -> int:
        return self._starts[-1]

    def name(self, row: int) -> str:
        at = bisect.bisect_right(self._starts, row) - 1
        shard, number = self._groups[at]
        return f"row {row - self._starts[at - number]} of {shard.path}"

    def open(self, row: int) -> AbstractContextManager[IO[bytes]]:
        at = bisect.bisect_right(self._starts, row) - 1
        value = self._group(*self._groups[at])[row - self._starts[at]]
        if isinstance(value, str):  # a picture that was saved by its path alone
            return opened(self._groups[at][0].path.parent / value, f"the image in {self.name(row)}")
        return nullcontext(io.BytesIO(value or b""))
