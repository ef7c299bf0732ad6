"""Where a key's coins meet a model's weights: to write a copy's, and to read a suspect's."""

import numpy as np

from certmark.errors import InputError
from certmark.models.classifier import Classifier
from certmark.models.weight_tensors import all_tensors, learnt_tensors, with_tensors
from certmark.stats.densities import Reals
from certmark.watermark.evidence import log10_p
from certmark.watermark.key import Arrays, Key, toss
from certmark.watermark.scheme import Finding
from certmark.watermark.weight_coins import COINS, WeightCoins

_FIRST_COIN = 2**14  # after all that the probes can have
# The unmarked model lies about 0.02 from the key, which is rounded, and the faintest copy 0.17.
_UNMARKED_DISTANCE = 0.06
_OWNERS_LOG10_P = -6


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
    owner's own copy. A recipient's is refused, since the new copy would accuse them too."""
    if coins := WeightCoins.of(key.arrays):
        reading = coins.read(learnt_tensors(model))
        if reading.share > 0.9 and reading.distance < _UNMARKED_DISTANCE:
            return np.zeros(COINS)
        if log10_p([reading.weights], (signs := _signs(key, 0)) > 0) <= _OWNERS_LOG10_P:
            return signs
    raise InputError(
        "the key is another model's: a copy starts from the key's unmarked model, or with "
        "--steps 0 from the copy that was marked with no --recipient; or else name a new key"
    )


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
