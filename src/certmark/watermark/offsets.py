"""Broad coins: together they tilt the whole decision boundary a little, so that a copy learns it.

A model extracted from answers never sees the single probes, but it does see every boundary. Each
broad coin owns one smooth logit offset, built from features that any network learns easily:
components of the images' low band, and of the model's own last layer, that outlast small shifts.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from certmark.data.images import Images, Indices, to_levels
from certmark.randomness import derive_seed
from certmark.training.augment import shifted
from certmark.training.trainable import Trainable
from certmark.watermark.cost import Costs, largest
from certmark.watermark.expectation import (
    NEIGHBOURS,
    common_pairs,
    margins_of_copies,
    pooled,
    soft_margin,
)
from certmark.watermark.parts import LogitOffsets

FEWEST_PROBES = 1000
_MOST_PROBES = 5000
_IMAGES_PER_PROBE = 6
_PROBES_PER_COIN = 10
_NEAR_SHARE, _MOST_NEAR = 0.25, 8000
_COMPONENTS = 60
_SHIFTS = (1, 0), (0, -1), (-1, 0.5), (-0.5, 1), (0.5, -0.5)  # of the reach
_CLASS_CODE = 16
_LOW_BAND = 14
_SQUASH = 1.2
_LARGEST_AMPLITUDE = 2.5
_BLOCK_PIXELS = 2**18


@dataclass(frozen=True)
class TotalOffset:
    """The sum of the offsets, each signed by its coin."""

    offsets: LogitOffsets
    heads: NDArray[np.bool_]
    amplitude: float = 1

    @cached_property
    def _arrays(self) -> list[Tensor]:
        own = self.offsets
        by_class = own.codes @ np.tensordot(np.where(self.heads, 1, -1), own.basis, 1)
        return [torch.tensor(each).float() for each in (own.centre, own.projection, by_class)]

    def __call__(self, embeddings: Tensor) -> Tensor:
        centre, projection, by_class = (each.to(embeddings.device) for each in self._arrays)
        linear = _features(embeddings, centre, projection) @ by_class.T
        return self.amplitude * (_SQUASH * torch.tanh(linear / _SQUASH))


def _features(embeddings: Tensor, centre: Tensor, projection: Tensor) -> Tensor:
    return functional.pad((embeddings - centre) @ projection, (0, 1), value=1)


def low_band(images: Tensor) -> Tensor:
    return pooled(images, _LOW_BAND).flatten(1)


def observe(network: Trainable, images: Tensor) -> tuple[Tensor, Tensor]:
    """The logits, and each image's embedding: its low band, and then the last layer's input."""
    logits, call = network.last_linear(images)
    inputs = call[1] if call else ()
    hidden = inputs[0] if inputs and inputs[0].shape[:-1] == (len(images),) else logits.tanh()
    return logits, torch.cat([low_band(images), hidden.float()], 1)


def observe_all(
    network: Trainable, images: Images, shift: tuple[float, float] = (0, 0)
) -> tuple[Tensor, Tensor]:
    size = max(1, _BLOCK_PIXELS // images.dimension)
    blocks = (images.batch(slice(start, start + size)) for start in range(0, len(images), size))
    seen = [
        [part.cpu() for part in observe(network, shifted(network.tensor(block), shift))]
        for block in blocks
    ]
    logits, embeddings = map(torch.cat, zip(*seen, strict=True))
    return logits, embeddings


def lay_out(
    network: Trainable, images: Images, answers: Indices, closest: Indices, room: int
) -> LogitOffsets | None:
    """`answers` are the model's, and `closest` are distinct rows, nearest to a boundary first.

    None: too few probes fit.
    """
    count = min(_MOST_PROBES, len(closest) // _IMAGES_PER_PROBE, room)
    if count < FEWEST_PROBES:
        return None
    random = torch.Generator().manual_seed(derive_seed(images.fingerprint))
    near = images.subset(closest[: min(_MOST_NEAR, round(_NEAR_SHARE * len(closest)))])
    logits, embeddings = observe_all(network, near)
    best = logits.topk(2)
    margins = best.values[:, 0] - best.values[:, 1]
    closeness = margins / margins.quantile(0.98).clamp_min(1e-6)
    share = (-closeness).softmax(0)

    low = low_band(torch.zeros(1, *images.shape)).numel()
    steady = (embeddings + sum(observe_all(network, near, each)[1] for each in _SHIFTS)) / (
        1 + len(_SHIFTS)
    )
    centre, projection = _components(embeddings, steady, low, share)
    features = _features(steady, centre, projection)
    classes = logits.shape[1]
    codes = torch.eye(classes)
    if classes > _CLASS_CODE:
        codes = functional.normalize(torch.randn(classes, _CLASS_CODE, generator=random))
    contrast = codes[best.indices[:, 0]] - codes[best.indices[:, 1]]
    design = (contrast[:, :, None] * features[:, None]).flatten(1)
    basis = _patterns(design, share, count // _PROBES_PER_COIN, random)

    probes = torch.from_numpy(np.sort(closeness.argsort()[:count].numpy()))
    close, pairs = closeness[probes], best.indices[probes]
    asked = near.subset(probes.numpy()).cached()
    copied = list(margins_of_copies(images, answers, asked, pairs, random))
    moved = [soft_margin(observe_all(network, asked, each)[0], pairs) for each in NEIGHBOURS]
    powers = [close**power for power in range(4)]
    expected = torch.column_stack(
        [*powers, *copied, *(each * close for each in copied), *moved, common_pairs(pairs)]
    )
    shuffled = torch.randperm(count, generator=random)  # so that their order tells nothing
    return LogitOffsets(
        images=to_levels(near.batch(probes[shuffled].numpy())),
        pairs=pairs[shuffled].numpy(),
        features=features[probes[shuffled]].numpy(),
        expected=expected[shuffled].numpy(),
        emphasis=(-(close[shuffled] ** 2) / 3).exp().numpy(),
        centre=centre.numpy(),
        projection=projection.numpy(),
        codes=codes.numpy(),
        basis=basis.T.reshape(-1, codes.shape[1], features.shape[1]).numpy(),
    )


def _eigen(rows: Tensor, share: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The largest eigenvalues of the rows' weighted second moments, without any that are nil."""
    values, vectors = torch.linalg.eigh((rows.T @ (rows * share[:, None])).double())
    count = max(1, min(count, int((values > 1e-6 * values[-1]).sum())))
    return values[-count:].float().clamp_min(1e-20), vectors[:, -count:].float()


def _components(
    embeddings: Tensor, steady: Tensor, low: int, share: Tensor
) -> tuple[Tensor, Tensor]:
    """Strong directions that shifts leave alone: a thief's augmentation would average out others.

    Both kinds of embedding count alike. `steady` are the embeddings' means over some shifts.
    """
    centre, scale = share @ steady, torch.ones(embeddings.shape[1])
    for part in slice(low), slice(low, None):
        scale[part] = steady[:, part].var(0).sum().clamp_min(1e-12).rsqrt()
    values, vectors = _eigen((embeddings - centre) * scale, share, 4 * _COMPONENTS)
    whitening = scale[:, None] * vectors / (values + values.sum() / _COMPONENTS / 2).sqrt()
    return centre, whitening @ _eigen((steady - centre) @ whitening, share, _COMPONENTS)[1]


def _patterns(design: Tensor, share: Tensor, coins: int, random: torch.Generator) -> Tensor:
    """Patterns of like strength along the boundary, that together move it by 1 on average."""
    values, vectors = _eigen(design, share, coins)
    mixing = torch.linalg.qr(torch.randn(len(values), len(values), generator=random))[0]
    basis: Tensor = vectors / (values + values.mean() / 2).sqrt() @ mixing
    return basis / (share @ (design @ basis).square().sum(1)).sqrt()


def amplitude_for(network: Trainable, offsets: LogitOffsets, images: Images, loss: float) -> float:
    """The strongest tilt that is expected to cost `loss` of the accuracy on labelled `images`.
    Made-up coins stand in for the key's."""
    seen, embeddings = observe_all(network, images)
    logits = seen.numpy()
    costs = Costs.of(logits, (logits, images.required_labels("mark")))
    made_up = np.random.default_rng(0).random((8, offsets.coins)) < 0.5
    totals = np.stack([TotalOffset(offsets, heads)(embeddings).numpy() for heads in made_up])
    return largest(
        lambda each: costs.of_answers((logits + each * totals).argmax(2)) <= loss,
        _LARGEST_AMPLITUDE,
    )
