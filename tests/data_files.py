"""Data files of each format, written as their publishers write them."""

import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from scipy.io import savemat

from certmark.data.loading import FOR_TESTING, open_data
from certmark.data.request import Request

PHOTOS = np.random.default_rng(0).integers(256, size=(6, 32, 32, 3), dtype=np.uint8)
PETS = ["ant", "bée", "cat"]
LABELS = [0, 0, 1, 1, 2, 2]


def read(path, split=None, **request):
    return open_data(path, Request(**request)).load(split, FOR_TESTING)


def pixels_of(images):
    """uint8 NHWC."""
    return np.rint(images.batch() * 255).astype(np.uint8).transpose(0, 2, 3, 1)


def holds(images, pixels, labels):
    found = None if images.labels is None else images.labels.tolist()
    return np.array_equal(pixels_of(images), pixels) and found == labels


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def encoded(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    picture.save(file, kind, **options)
    return file.getvalue()


def class_folders(folder):
    for number, (pixels, label) in enumerate(zip(PHOTOS, LABELS, strict=True)):
        write(folder / PETS[label] / f"{number}.png", encoded(pixels))
    return folder


def idx_bytes(array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    return header + array.astype("u1").tobytes()


def mnist(folder):
    for prefix, rows in ("train", slice(2)), ("t10k", slice(None)):
        for name, array in ("images-idx3", PHOTOS[..., 0]), ("labels-idx1", np.array(LABELS)):
            write(folder / f"{prefix}-{name}-ubyte.gz", gzip.compress(idx_bytes(array[rows])))
    return folder


def cifar_records(pixels, *label_columns):
    return b"".join(
        bytes(labels) + b"".join(image[..., colour].tobytes() for colour in range(3))
        for image, *labels in zip(pixels, *label_columns, strict=True)
    )


def cifar10(folder):
    for number in range(5):
        write(
            folder / f"data_batch_{number + 1}.bin", cifar_records(PHOTOS[[number]], [9 - number])
        )
    write(folder / "test_batch.bin", cifar_records(PHOTOS, LABELS))
    write(folder / "batches.meta.txt", "\n".join("abcdefghij").encode() + b"\n\n")
    write(folder / "readme.html", b"")
    return folder


def cifar100(folder):
    write(folder / "train.bin", cifar_records(PHOTOS[:1], [19], [99]))
    write(folder / "test.bin", cifar_records(PHOTOS, [7] * 6, LABELS))
    write(folder / "fine_label_names.txt", "\n".join(f"c{n}" for n in range(100)).encode())
    write(folder / "coarse_label_names.txt", "\n".join(f"g{n}" for n in range(20)).encode())
    return folder


def svhn(folder):
    folder.mkdir(parents=True, exist_ok=True)
    digits = np.array([label or 10 for label in LABELS], np.uint8)[:, None]
    for name, rows in ("train", slice(2)), ("test", slice(None)):
        arrays = {"X": PHOTOS[rows].transpose(1, 2, 3, 0), "y": digits[rows]}
        savemat(folder / f"{name}_32x32.mat", arrays, do_compression=True)
    return folder


def tiny_imagenet(folder):
    """The pictures are lossless, under the real suffix, so that pixels can be compared."""
    names = ["n01", "n02", "n03", "n04"]
    for name in names:
        write(folder / "train" / name / "images" / f"{name}_0.JPEG", encoded(PHOTOS[0]))
        write(folder / "train" / name / f"{name}_boxes.txt", b"")
    for number, pixels in enumerate(PHOTOS):
        write(folder / "val" / "images" / f"val_{number}.JPEG", encoded(pixels))
    lines = [f"val_{at}.JPEG\t{names[label]}\t0\t3\t44\t62\n" for at, label in enumerate(LABELS)]
    write(folder / "val" / "val_annotations.txt", "".join(reversed(lines)).encode())
    write(folder / "test" / "images" / "test_0.JPEG", encoded(PHOTOS[5]))
    write(folder / "wnids.txt", "\n".join(reversed(names)).encode())
    return folder


def hub_shard(path, pixels=PHOTOS, labels=LABELS, names=PETS, columns=("image", "label"), **more):
    pictures = [each if isinstance(each, bytes) else encoded(each) for each in pixels]
    table = pa.table(
        {
            **more,
            columns[0]: [{"bytes": each, "path": None} for each in pictures],
            columns[1]: labels,
        }
    )
    features = {columns[0]: {"_type": "Image"}}
    if names:
        features |= {name: {"names": names, "_type": "ClassLabel"} for name in (*more, columns[1])}
    table = table.replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features}})}
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=2)
    return path
