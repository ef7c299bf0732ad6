"""Laying out the learnt coins' offsets: an edit of the last layer, which needs no training."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.linalg import helmert

from certmark.data.images import Images, to_levels
from certmark.data.procedural import pictures_in_blocks
from certmark.data.sampling import limited
from certmark.errors import CertmarkError
from certmark.models.conversion import to_onnx
from certmark.models.last_layer import LastLayer, Table
from certmark.randomness import derive_seed
from certmark.stats.densities import Reals
from certmark.watermark.learnt import Learnt
from certmark.watermark.parts import short_digests
from certmark.watermark.scheme import Job

MOST_IMAGES = 768
# From 12 to 48 components, a MobileNet that was trained on a ViT's scores showed about as much.
_USUAL_COINS, _FEWEST_COMPONENTS, _MOST_COMPONENTS, _LONGEST_CODE = 256, 24, 96, 16
# Chosen at 128 pixels, where class components cost a quarter as much accuracy for their size.
_CLASS_GAIN, _CLASS_RIDGE = 3, 10
_FEWEST_COINS = 48
_MOST_CLASS_MEANS = 32
_LARGEST_GRAPH, _PICTURES_BYTES = 700_000_000, 80_000_000
_DRAWN, _DRAWN_SIDE = 1000, 64


def lay_out(job: Job) -> Learnt | None:
    """None if the model does not export, or has no last layer with room for the coins."""
    images = limited(job.images, MOST_IMAGES)[0]
    try:
        graph = job.model if job.model.runtime.graph else to_onnx(job.model, images.shape)
        layer = LastLayer.of(graph, limited(images, 32)[0])
    except CertmarkError:
        return None
    if layer is None or len(layer.graph) > _LARGEST_GRAPH or not layer.place_in(job.model):
        return None
    features = layer.features(images).astype(np.float64)
    centre, logits = features.mean(0), layer.logits(features.astype(np.float32))
    labels, classes = logits.argmax(1), logits.shape[1]
    common = np.argsort(-np.bincount(labels), kind="stable")[: len(set(labels.tolist()))]
    means = np.stack([features[labels == e].mean(0) - centre for e in common[:_MOST_CLASS_MEANS]])

    random = np.random.default_rng(derive_seed(job.chance, "codes"))
    codes = helmert(classes).T if classes <= _LONGEST_CODE + 1 else None
    codes = random.normal(size=(classes, _LONGEST_CODE)) if codes is None else codes
    codes = codes @ np.linalg.qr(random.normal(size=(codes.shape[1],) * 2))[0]
    # What the logits and the classes explain, an innocent copy would follow too.
    known = np.r_[layer.weight[common[:_MOST_CLASS_MEANS]], means].T
    varying = features - centre
    slopes = np.linalg.lstsq(varying @ known, varying, 1e-6)[0]
    _, values, vectors = np.linalg.svd(varying - varying @ known @ slopes, full_matrices=False)
    wanted = np.clip(_USUAL_COINS // codes.shape[1], _FEWEST_COMPONENTS, _MOST_COMPONENTS)
    count = min(wanted + 1, np.count_nonzero(values > 1e-3 * np.linalg.norm(varying, 2)))
    if (count - 1) * codes.shape[1] < _FEWEST_COINS:
        return None
    projection = vectors[:count].T / values[:count]
    projection -= known @ (slopes @ projection)
    # One component is given up for a mean of 0, which needs no bias: a layer may lack one.
    projection = projection @ np.linalg.svd((centre @ projection)[None])[2][1:].T
    # With one code, a class component would change only the temperature, which cannot be read.
    if of_classes := codes.shape[1] * (codes.shape[1] > 1):
        gain = _CLASS_GAIN * (features @ projection).std()
        projection = np.c_[gain * _class_components(features, codes[labels]), projection]
    projection /= math.sqrt(np.square(features @ projection).sum(1).mean())
    codes /= math.sqrt(np.square(codes).sum(1).mean())
    held: list[Table] = [each.astype(np.float32) for each in (means, projection, codes)]
    private = short_digests(job.private)
    return Learnt(layer, held[0], held[1], held[2], _pictures(job), private, of_classes)


def _class_components(features: Reals, codes: Reals) -> Reals:
    """A ridge regression of the images' class codes. So heavy a ridge keeps to the features that
    any network has."""
    gram = features @ features.T
    gram += _CLASS_RIDGE * len(features) * features.var(0).mean() * np.eye(len(gram))
    slopes = features.T @ np.linalg.solve(gram, codes - codes.mean(0))
    return np.asarray(slopes / max((features @ slopes).std(), 1e-9))


def _pictures(job: Job) -> NDArray[np.uint8]:
    """The owner's public images, or else pictures of nothing."""
    channels, height, width = job.images.shape
    if job.public is not None:
        some: Images = limited(job.public, max(1, _PICTURES_BYTES // job.images.dimension))[0]
        return np.concatenate(list(map(to_levels, some.blocks())))
    shape = channels, min(height, _DRAWN_SIDE), min(width, _DRAWN_SIDE)
    generator = torch.Generator().manual_seed(derive_seed(job.chance, "pictures"))
    return pictures_in_blocks(_DRAWN, shape, generator, 250).numpy()
