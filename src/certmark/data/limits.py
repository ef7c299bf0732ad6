"""The most that an input may hold, so that a small file cannot fill the memory or the disk."""

from certmark.errors import InputError

MOST_PIXELS = 175_000_000
"""Of one picture. Just under the count at which Pillow itself refuses."""
MOST_UNPACKED_BYTES = 16 * 2**30
MOST_EXPANSION = 200
"""Images seldom compress even tenfold, and a file of zeros does so a thousandfold."""
ALWAYS_ALLOWED_BYTES = 2**30
MOST_ENTRIES = 2_000_000
"""Files in one archive, or rows in one Parquet file."""


def check_pixels(name: object, width: int, height: int, most: int = MOST_PIXELS) -> None:
    if width * height > most:
        raise InputError(
            f"{name} has {width}×{height} pixels, over the limit of {most:,}; scale it down"
        )


def check_unpacked(name: object, unpacked: int, packed: int) -> None:
    """Refuse a file of `packed` bytes that says, or has shown, that it holds `unpacked`."""
    if unpacked <= max(packed, ALWAYS_ALLOWED_BYTES):
        return
    if unpacked > MOST_UNPACKED_BYTES:
        limit = f"{MOST_UNPACKED_BYTES / 2**30:g} GiB"
    elif unpacked > MOST_EXPANSION * packed:
        limit = f"{MOST_EXPANSION} times its own size"
    else:
        return
    raise InputError(
        f"{name} unpacks to at least {unpacked / 2**30:,.1f} GiB, over the limit of {limit}; "
        "if it is sound, give it uncompressed, or as a folder of pictures"
    )


def check_entries(name: object, count: int) -> None:
    if count > MOST_ENTRIES:
        raise InputError(
            f"{name} holds more than the limit of {MOST_ENTRIES:,} entries; "
            "give it as a folder of pictures, or in parts"
        )
