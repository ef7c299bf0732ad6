"""Where a key's coins meet a model's weights: to write a copy's, and to read a suspect's."""

import math
from contextlib import suppress
from pathlib import Path

import numpy as np

from certmark.errors import InputError
from certmark.models.classifier import Classifier
from certmark.models.weight_tensors import (
    all_tensors,
    learnt_tensors,
    tensors_in_file,
    with_tensors,
)
from certmark.stats.densities import Reals
from certmark.watermark.evidence import log10_p
from certmark.watermark.key import Arrays, Key, toss
from certmark.watermark.scheme import Finding
from certmark.watermark.weight_coins import COINS, Reading, WeightCoins

_FIRST_COIN = 2**14  # after all that the private probes can have
# The unmarked model lies about 0.02 from the key, which is rounded, and a faint float32 copy 0.17.
_UNMARKED_DISTANCE = 0.06
_OWNERS_LOG10_P = -6
_TRACE_LOG10_P = -4  # well short of a match, which a start must never give


def weight_arrays(model: Classifier, chance: bytes) -> Arrays:
    """A new key's part. It is empty if the model has too few weights."""
    coins = WeightCoins.choose(learnt_tensors(model), chance)
    return coins.arrays() if coins else {}


def with_coins(
    model: Classifier, key: Key, share: float = 1, less: Reals | None = None
) -> Classifier:
    """A copy with the slot's coins, at a `share` of their strength, and `less` others."""
    if (coins := WeightCoins.of(key.arrays)) is None:
        return model
    signs = share * _signs(key, key.slot) - (0 if less is None else less)
    return with_tensors(model, coins.written(learnt_tensors(model), signs))


def coins_carried(model: Classifier, key: Key) -> Reals:
    """For a model that a copy may start from: the unmarked one in any form, which has none, or the
    owner's own copy. Any part of a recipient's is refused: the new copy would accuse them too."""
    if coins := WeightCoins.of(key.arrays):
        tensors, carried = learnt_tensors(model), np.zeros(COINS)
        reading, owners = coins.read(tensors), _signs(key, 0)
        if not _is_unmarked(reading) and log10_p([reading.weights], owners > 0) <= _OWNERS_LOG10_P:
            carried, reading = owners, coins.read({**tensors, **coins.written(tensors, -owners)})
        if (carried.any() or _is_unmarked(reading)) and not _shows_a_recipient(reading, key):
            return carried
    raise InputError(
        "the key is another model's: a copy starts from the key's unmarked model, or with "
        "--steps 0 from the copy that was marked with no --recipient; or else name a new key"
    )


def holds_unmarked(path: Path, key: Key) -> bool:
    """Whether the file has the key's unmarked model, in any form."""
    with suppress(InputError):  # a new file, or one that holds no weights
        if coins := WeightCoins.of(key.arrays):
            return _is_unmarked(coins.read(tensors_in_file(path)))
    return False


def _is_unmarked(reading: Reading) -> bool:
    return reading.share > 0.9 and reading.distance < _UNMARKED_DISTANCE


def _shows_a_recipient(reading: Reading, key: Key) -> bool:
    slots = range(1, key.registration.slots if key.registration else len(key.slots))
    if not slots:
        return False
    heads = np.stack([_signs(key, slot) > 0 for slot in slots])
    return bool(log10_p([reading.weights], heads).min() + math.log10(len(slots)) <= _TRACE_LOG10_P)


def examine_weights(arrays: Arrays, suspect: Classifier) -> Finding:
    coins = WeightCoins.of(arrays)
    assert coins is not None
    reading = coins.read(all_tensors(suspect))
    return Finding(
        statistics=(reading.weights,),
        guesses=np.sign(reading.weights),
        first_coin=_FIRST_COIN,
        excuses=("few or none of the marked model's layers are among the suspect's weights",)
        * (reading.share < 0.01),
    )


def _signs(key: Key, slot: int) -> Reals:
    heads = toss(key.secret, key.origin, _FIRST_COIN + COINS, key.stream(slot))
    return np.where(heads[_FIRST_COIN:], 1.0, -1.0)
