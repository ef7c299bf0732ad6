import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from certmark import InputError
from certmark.data.images import Images
from certmark.data.pictures import Pictures, Uploads, conversions, unrounded

DEEP = np.random.default_rng(0).integers(2**16, size=(4, 6, 4), dtype=np.uint16)


def read(*files):
    return Images.of(Pictures(Uploads(files), None, None))


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def deep_png(pixels, **chunks):
    height, width, channels = np.atleast_3d(pixels).shape
    header = struct.pack(">IIBBxxx", width, height, 16, [0, 4, 2, 6][channels - 1])
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    parts = {"IHDR": header, **chunks, "IDAT": rows, "IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + (body := name.encode() + data) + zlib.crc32(body).to_bytes(4)
        for name, data in parts.items()
    )


def directory(entries, order):
    """A TIFF header and its tags, each given as number, type, count and four bytes."""
    start = {"<": b"II", ">": b"MM"}[order] + struct.pack(order + "HIH", 42, 8, len(entries))
    return start + b"".join(struct.pack(order + "HHI4s", *each) for each in entries) + bytes(4)


def short(tag, value, order):
    return tag, 3, 1, struct.pack(order + "H", value)


def tiff(data, shape, bits=16, order="<", **tags):
    height, width, channels = shape
    values = {256: width, 257: height, 258: bits, 262: 1 + (channels == 3), 273: 200}
    values |= {277: channels, 279: len(data)} | {int(tag[1:]): tags[tag] for tag in tags}
    entries = [short(tag, values[tag], order) for tag in sorted(values)]
    return directory(entries, order).ljust(200, b"\0") + data


GREY, COLOUR = DEEP[..., :1], DEEP[..., :3]
LITTLE, BIG = COLOUR.astype("<u2").tobytes(), COLOUR.astype(">u2").tobytes()
FILES = {
    "grey": (deep_png(GREY), GREY / 65535),
    "grey and alpha": (deep_png(DEEP[..., :2]), GREY / 65535),
    "colour": (deep_png(COLOUR), COLOUR / 65535),
    "colour and alpha": (deep_png(DEEP), COLOUR / 65535),
    "12 bits scaled up": (deep_png(GREY >> 3, sBIT=b"\x0c"), (GREY >> 3) / 65535),
    "16 bits, dark": (deep_png(GREY >> 6, sBIT=b"\x10"), (GREY >> 6) / 65535),
    "8 bits scaled up": (deep_png(GREY % 9 * 257), GREY % 9 / 255),
    "little-endian": (tiff(LITTLE, (4, 6, 3)), COLOUR / 65535),
    "big-endian": (tiff(BIG, (4, 6, 3), order=">"), COLOUR / 65535),
    "deflated": (tiff(zlib.compress(BIG), (4, 6, 3), order=">", t259=8), COLOUR / 65535),
    "turned": (tiff(LITTLE, (4, 6, 3), t274=6), np.rot90(COLOUR, -1) / 65535),
    "0 is white": (tiff(GREY.astype("<u2").tobytes(), (4, 6, 1), t262=0), 1 - GREY / 65535),
    "12 bits": (tiff(b"\xff\xf5\x55", (1, 2, 1), bits=12), np.array([[[1], [1 / 3]]])),
    "PGM": (b"P5 2 1 4095 \x0f\xff\x05\x55", np.array([[[1], [1 / 3]]])),
    "PPM": (b"P6 6 4 65535 " + BIG, COLOUR / 65535),
    "12-bit PPM": (b"P6 6 4 4095 " + (COLOUR >> 4).astype(">u2").tobytes(), (COLOUR >> 4) / 4095),
}


@pytest.mark.parametrize("name", FILES)
def test_deep_pictures_are_read_at_the_depth_that_they_state(name):
    file, expected = FILES[name]
    images, expected = read(file), expected.transpose(2, 0, 1)
    assert np.abs(images.batch()[0] - expected).max() < 1 / 255
    assert np.abs(unrounded(images).batch()[0] - expected).max() < 1e-7
    assert conversions(images)[0].given == expected.shape


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_a_shallow_scan_in_a_16_bit_file_is_refused(bits):
    grey, colour = GREY >> 16 - bits, COLOUR >> 16 - bits
    stated = deep_png(grey, sBIT=bytes([bits]))  # says that they were scaled up, or are dark
    for file in (
        deep_png(grey),
        deep_png(colour),
        stated,
        saved(Image.fromarray(grey[..., 0]), "TIFF"),
    ):
        with pytest.raises(InputError, match=f"only {bits} bits.*65,535"):
            read(file, file).batch()


def test_a_dim_picture_among_bright_ones_keeps_its_scale():
    dim, bright = deep_png(GREY >> 2), deep_png(GREY)
    assert np.allclose(unrounded(read(dim, bright)).batch()[0, 0], (GREY[..., 0] >> 2) / 65535)
    with pytest.raises(InputError, match="only 12 bits"):
        read(deep_png(GREY >> 4), bright).batch()


def test_depths_that_cannot_be_read_whole_are_refused():
    floats = saved(Image.new("F", (2, 2), 0.5), "TIFF")
    for file in floats, tiff(DEEP.tobytes(), (4, 6, 4), t262=5):
        with pytest.raises(InputError, match="bits"):
            read(file)


def test_ink_in_the_alpha_channel_alone_is_refused():
    ink = np.eye(8, dtype=np.uint8)
    palette = Image.fromarray(ink)
    palette.putpalette([0] * 6)
    drawings = [
        saved(Image.fromarray(np.dstack([0 * ink, 255 * ink]))),
        saved(Image.fromarray(np.dstack([255 + 0 * ink] * 3 + [255 * ink])), "WEBP", exact=True),
        saved(Image.fromarray(np.dstack([9 * ink] * 3 + [255 * ink]))),
        saved(palette, transparency=0),
    ]
    for file in drawings:
        with pytest.raises(InputError, match=r"alpha.*background"):
            read(file)
    visible = saved(Image.fromarray(np.dstack([200 * ink, 255 * ink])))
    assert np.array_equal(read(visible).batch()[0, 0] * 255, 200 * ink)


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, about the tag
@settings(max_examples=150, deadline=None, derandomize=True)
@example(tag=282, kind=1, count=1, value=b"H\0\0\0", order=">")  # stops Pillow opening it
@example(tag=271, kind=2, count=99, value=b"\xff" * 4, order="<")  # hides the later tags
@example(tag=283, kind=2, count=3, value=b"72\0\0", order="<")  # cannot be written back
@given(
    tag=st.sampled_from([256, 271, 282, 283, 296, 306, 34665, 34853]),
    kind=st.integers(0, 13),
    count=st.sampled_from([0, 1, 2, 3, 9, 2**20]),
    value=st.binary(min_size=4, max_size=4) | st.just(b"\x08\0\0\0"),
    order=st.sampled_from("<>"),
)
def test_one_bad_exif_tag_costs_neither_the_picture_nor_its_orientation(
    tag, kind, count, value, order
):
    entries = {each: short(each, number, order) for each, number in [(274, 6), (282, 72), (296, 2)]}
    entries[tag] = tag, kind, count, value
    exif = b"Exif\0\0" + directory(sorted(entries.values()), order)
    upright = np.kron([[0, 80, 160], [240, 40, 200]], np.ones((8, 8))).astype(np.uint8)
    file = saved(Image.fromarray(np.rot90(upright)), "JPEG", exif=exif)
    assert np.abs(read(file).batch()[0, 0] * 255 - upright).max() < 8
