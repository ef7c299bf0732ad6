"""Images from arrays and tensors."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Images, Shape, shape_text
from certmark.data.labels import labelled_images
from certmark.data.limits import check_pixels
from certmark.data.request import Request
from certmark.errors import InputError, one_line
from certmark.lazy import is_tensor
from certmark.noise.grid import grid_levels

_CHANNELS = 1, 3


def from_arrays(
    images: Any, labels: Any, request: Request, where: str, names: tuple[str, ...] | None = None
) -> Images:
    pixels = _as_pixels(_as_nchw(as_array(images, where), request.shape, where), where)
    check_pixels(f"each image of {where}", pixels.shape[3], pixels.shape[2])
    labels = None if labels is None or not request.labels else as_array(labels, where)
    return labelled_images(pixels, labels, names, request, where)


def as_array(values: Any, where: str) -> NDArray[Any]:
    if is_tensor(values):
        values = values.detach().cpu()
        return np.asarray(values.float() if values.is_floating_point() else values)
    try:
        return np.asarray(values)
    except ValueError as error:
        raise InputError(f"{where} is not one array of one shape: {one_line(error)}") from error


def _as_nchw(images: NDArray[Any], wanted: Shape | None, where: str) -> NDArray[Any]:
    if images.size == 0:
        raise InputError(f"{where} holds no images")
    if wanted and images.shape in (wanted, (*wanted[1:], wanted[0]), wanted[1:]):
        images = images[None]  # one image
    if wanted and wanted[0] == 1 and images.shape[1:] == (wanted[1] * wanted[2],):
        images = images.reshape(-1, *wanted[1:])  # with more channels, their order is unknown
    if images.ndim == 3:
        return images[:, None]
    if images.ndim != 4:
        raise InputError(
            f"{where} has shape {shape_text(images.shape)}; images are N×H×W, N×H×W×C or N×C×H×W"
        )
    channels = (wanted[0],) if wanted and wanted[0] in images.shape[1::2] else _CHANNELS
    first, last = images.shape[1] in channels, images.shape[3] in channels
    if first == last and images.shape[1] != images.shape[3] and not first:
        last = images.shape[3] < images.shape[1]
    elif first == last:
        last = images.dtype.kind != "f"  # the conventions: NHWC bytes, NCHW floats
    return images.transpose(0, 3, 1, 2) if last else images


def _as_pixels(images: NDArray[Any], where: str) -> NDArray[Any]:
    if images.dtype == np.uint8:
        return images
    if images.dtype.kind not in "biuf":
        raise InputError(f"{where} holds {images.dtype} values, not pixels")
    low, high = float(images.min()), float(images.max())
    whole = images.dtype.kind in "iu"
    if not (low >= 0 and high <= (255 if whole else 1)):
        raise InputError(
            f"{where} has pixels from {low:g} to {high:g}; expected floats from 0 to 1, or whole "
            "numbers from 0 to 255 as uint8 (normalisation belongs in the model, or --mean/--std)"
        )
    if whole:
        return images.astype(np.uint8)
    floats = images.astype(np.float32, copy=False)
    levels = np.empty(floats.shape, np.uint8)
    for start in range(0, len(floats), 64):
        block = grid_levels(floats[start : start + 64])
        if block is None:
            return floats
        levels[start : start + 64] = block
    return levels
