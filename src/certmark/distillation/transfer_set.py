"""The transfer set: the images that a black box was asked about, and its answers."""

import math
import shutil
import tempfile
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from certmark.data.images import Images, Indices, Shape, to_levels
from certmark.errors import InputError
from certmark.models.answers import Answers
from certmark.models.classifier import Classifier

_HIDDEN = 60.0  # a logit this far below the top one was not given, or was rounded to nothing
_MOST_REPEATS = 40
_FEWEST_TO_JUDGE = 100


class QueryImages:
    """The user's images, and then those that certmark made, which are kept in a temporary file."""

    def __init__(self, real: Images | None, shape: Shape, count: int) -> None:
        self.shape, self._real, self.real_count = (count, *shape), real, len(real or ())
        made = max(1, count - self.real_count), *shape
        if math.prod(made) > shutil.disk_usage(tempfile.gettempdir()).free // 2:
            raise InputError(
                f"{count:,} queries need {math.prod(made) / 1e9:.0f} GB for their images, more "
                "than half of the free temporary space; lower --queries, or set TMPDIR"
            )
        with tempfile.TemporaryFile() as file:  # the map outlives the handle
            self._made = np.memmap(file, np.uint8, "w+", shape=made)

    def store(self, images: NDArray[np.uint8], place: int) -> None:
        self._made[place - self.real_count :][: len(images)] = images

    def __getitem__(self, rows: Indices) -> NDArray[np.uint8]:
        pixels = np.asarray(self._made[(rows - self.real_count).clip(0)])
        is_real = rows < self.real_count
        if self._real is not None and is_real.any():
            pixels[is_real] = to_levels(self._real.batch(rows[is_real]))
        return pixels

    def __getstate__(self) -> dict[str, object]:
        """For other ranks, which have the user's images themselves."""
        return vars(self) | {"_real": None, "_made": np.asarray(self._made)}

    def attach(self, real: Images | None) -> "QueryImages":
        self._real = real
        return self


def held_out(count: int, real_count: int) -> NDArray[np.bool_]:
    """Which places are kept from every student. A larger budget keeps the same ones, and more."""
    places = np.arange(count)
    if real_count:
        return np.asarray((places % 20 == 0) & (places < min(real_count, 20_000)))
    return np.asarray((places % 20 == 0) & ((places < 2000) | (places % 200 == 0)))


def full_logits(answers: Answers, model: Classifier) -> NDArray[np.float32] | None:
    """Centred, with a guess for each class that an answer of the top few left out."""
    if answers.logits is None or model.reading is None:
        return None
    table = torch.from_numpy(answers.logits)
    hidden = table < table.amax(1, keepdim=True) - _HIDDEN
    least = table.masked_fill(hidden, torch.inf).amin(1, keepdim=True)
    if model.reading.outputs == "probabilities":
        rest = (1 - table.exp().sum(1, keepdim=True)).clamp_min(1e-4)
        guess = torch.minimum(least - 0.5, (rest / hidden.sum(1, keepdim=True)).log())
    else:  # after a lone logit, the gap to the next may be a huge one
        guess = least - torch.where((~hidden).sum(1, keepdim=True) == 1, 20, 3)
    table = torch.where(hidden, guess, table)
    return (table - table.mean(1, keepdim=True)).numpy()


@dataclass(frozen=True)
class TransferSet:
    images: Images
    answers: Answers
    """Any logits are whole: see `full_logits`."""
    real_count: int
    """The first so many are the user's images."""
    classes: int
    fingerprint: bytes

    def unseen(self) -> Images:
        return self.images.subset(np.flatnonzero(held_out(len(self.images), self.real_count)))

    def to_judge_by(self) -> Images:
        """Whether a student has learnt anything. If few were held out, what it was taught."""
        return self.unseen() if len(self.unseen()) >= _FEWEST_TO_JUDGE else self.images

    def rows(self, favour: float = 0) -> Indices:
        """What to train on. Made images of rare classes come more often, to balance them. Each of
        the user's comes at least `favour` times as often as the average made one."""
        places = np.flatnonzero(~held_out(len(self.images), self.real_count))
        made, labels = places >= self.real_count, self.answers.labels[places]
        counts = np.bincount(labels[made], minlength=self.classes).clip(1)
        repeats = np.where(made, 4 * counts.max() / counts[labels], 0).clip(max=_MOST_REPEATS)
        # The user's own images are the best guide, so they are never under a sixth of the whole.
        least = repeats.sum() * max(1 / 5 / max(1, (~made).sum()), favour / max(1, made.sum()))
        repeats[~made] = max(4, least)
        return np.repeat(places, repeats.round().astype(np.int64))
