"""How much of the public coins' change a model can bear within --max-loss."""

import math
from functools import partial

import numpy as np

from certmark.data.images import Images
from certmark.models.classifier import Classifier
from certmark.models.last_layer import Table
from certmark.watermark.cost import Costs, largest, logits_of, part_way
from certmark.watermark.key import Key
from certmark.watermark.learnt import FIRST_COIN, Learnt
from certmark.watermark.memorising import Memorised
from certmark.watermark.parts import has_weight_coins, single_probes
from certmark.watermark.scheme import USUAL_LOSS, Job
from certmark.watermark.tracing import trace_weights

# Shares of --max-loss that are expected to be spent. The rest is left to chance.
_FOR_PATTERNS, _FOR_BOTH, _FOR_OFFSETS = 0.3, 0.4, 0.1
# Patterns fade fast below this share of their training, so for it they may cost more.
_LEAST_SHARE, _FOR_LEAST_SHARE = 0.75, 0.6
# Of the logits' spread, at the usual loss. It binds where the images show no close calls.
_LARGEST_CHANGE = 0.2
_RIDGE = 1.0  # with fewer images than components, little is undone
_SPARING_RIDGE = 0.03  # of a feature's variance, for directions that few images miss by chance
_PATTERNS_LOST = 0.03  # which leaves them about four fifths of their evidence
_PRIVATE_LOST, _CLEAR_WEIGHTS, _HALVINGS = 0.01, -25, 4


class Allowance:
    """For changes to a `start`. Any private coins that it has have had half of the loss."""

    def __init__(self, job: Job, key: Key, start: Classifier) -> None:
        self._key, self._start, self._images = key, start, job.held_out
        self._unmarked = job.model
        self._costs = Costs.of(logits_of(start, job.held_out), job.calibration)
        self._probes = single_probes(key.arrays)
        self._loss = job.max_loss / (1 + bool(self._probes))
        self._most = _LARGEST_CHANGE * math.sqrt(job.max_loss / USUAL_LOSS)

    def share_of(self, trained: Classifier) -> float:
        """Of the way from the start to a model that has memorised the patterns."""
        costs, models = self._costs, (self._start, trained)
        change = logits_of(trained, self._images) - costs.logits
        private = Images.of(np.concatenate(self._probes)) if self._probes else None
        old, new = (logits_of(each, private) if private else np.eye(2) for each in models)

        def bears(loss: float, share: float) -> bool:
            lost = np.mean((old + share * (new - old)).argmax(1) != old.argmax(1))
            return bool(
                lost <= _PRIVATE_LOST and costs.expected(share * change) <= loss * self._loss
            )

        share = max(
            largest(partial(bears, _FOR_PATTERNS), min(1, self._most / costs.size(change))),
            largest(partial(bears, _FOR_LEAST_SHARE), _LEAST_SHARE),
        )
        # In a very small network, the training can drown the coins in the weights.
        for _ in range(_HALVINGS if has_weight_coins(self._key.arrays) else 0):
            found = trace_weights(self._key, part_way(*models, share), [self._key.slot])
            if (found.log10_p or 0) <= _CLEAR_WEIGHTS:
                break
            share /= 2
        return share

    def edit_for(
        self, model: Classifier, offsets: Learnt, tilt: float, spared: Memorised | None
    ) -> Table:
        """Of the last layer. The offsets get what the other coins have left of the loss. The
        edit does as little as it can to the `spared` patterns."""
        costs, heads = self._costs, self._key.heads(FIRST_COIN + offsets.coins)[FIRST_COIN:]
        features, edit = offsets.layer.features(self._images), offsets.change(heads)
        logits = costs.logits if model is self._start else logits_of(model, self._images)
        undoing = _undoing(features, offsets, logits - logits_of(self._unmarked, self._images))
        if spared := spared if spared and spared.features.shape[1] == features.shape[1] else None:
            edit, undoing = np.split(_sparing(np.r_[edit, undoing], features, spared.scatter), 2)
        change, unit = logits - costs.logits, features @ edit.T
        spent = max(_FOR_PATTERNS * self._loss, costs.expected(change))
        undone = features @ undoing.T
        share = largest(lambda each: costs.expected(change + each * undone) <= spent, 1)
        change = change + share * undone
        loss = max(_FOR_BOTH * self._loss, costs.expected(change) + _FOR_OFFSETS * self._loss)
        amplitude = largest(
            lambda each: costs.expected(change + each * unit) <= loss, self._most / costs.size(unit)
        )
        whole = np.asarray(share * undoing + tilt * amplitude * edit, np.float32)
        # A narrow network has too few features for both, and then the patterns come first.
        return whole * largest(lambda e: not spared or spared.lost(e * whole) <= _PATTERNS_LOST, 1)


def _sparing(edit: Table, features: Table, spared: Table) -> Table:
    """By least squares: much the same edit on the images' `features`, and none on the `spared`."""
    both = np.r_[features / math.sqrt(len(features)), spared / math.sqrt(len(spared))].astype(float)
    wanted = np.r_[np.zeros((len(features), len(edit))), -both[len(features) :] @ edit.T]
    gram = both.T @ both + _SPARING_RIDGE * features.var(0).mean() * np.eye(both.shape[1])
    return np.asarray(edit + np.linalg.solve(gram, both.T @ wanted).T, np.float32)


def _undoing(features: Table, offsets: Learnt, drift: Table) -> Table:
    """The edit that takes back the part of the logits' `drift` that follows the offsets'
    components. A copy would learn that too, and it would drown the coins."""
    components = features @ offsets.projection
    gram = components.T @ components
    gram += _RIDGE * np.trace(gram) / len(components) * np.eye(len(gram), dtype=np.float32)
    return np.asarray(-(offsets.projection @ np.linalg.solve(gram, components.T @ drift)).T)
