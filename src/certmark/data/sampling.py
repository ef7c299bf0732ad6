"""The fixed, stratified sample that `--limit` takes. Stored certificates depend on its order."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Images, Indices


def _uniform(purpose: bytes, count: int) -> NDArray[np.float64]:
    """From a hash, because NumPy's generators may change between its versions."""
    words = np.frombuffer(hashlib.shake_128(purpose).digest(4 * count), ">u4")
    return words.astype(np.float64) / 2**32


def sample_order(images: Images) -> Indices:
    """Every position, in an order whose each start holds the classes in proportion to their sizes.

    Each class is shuffled and spread evenly from 0 to 1. It starts at a pseudo-random offset, so
    that a class too small for a whole place in a sample still has its fair chance of one.
    """
    count = len(images)
    labels = np.zeros(count, np.int64) if images.labels is None else images.labels
    _, firsts, sizes = np.unique(labels, return_index=True, return_counts=True)
    shuffled = np.lexsort((_uniform(b"certmark sample", count), labels))
    ranks = np.arange(count) - np.repeat(sizes.cumsum() - sizes, sizes)
    offsets = _uniform(b"certmark offsets", count)[firsts]
    places = (ranks + np.repeat(offsets, sizes)) / np.repeat(sizes, sizes)
    return shuffled[np.lexsort((shuffled, places))]


def limited(images: Images, limit: int | None) -> tuple[Images, Indices]:
    """A sample of up to `limit` images in the data's order, and the place of each in the data."""
    places = np.sort(sample_order(images)[:limit])
    return images.subset(places), places
