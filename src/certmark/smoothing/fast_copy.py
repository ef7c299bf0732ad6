"""The int8 graph that `harden` keeps with a model, where it gains much and loses little."""

import math
from dataclasses import replace

import numpy as np

from certmark.data.images import Images, Shape
from certmark.errors import CertmarkError, RunError
from certmark.models.card import INT8_ENTRY, Graphs
from certmark.models.classifier import Classifier
from certmark.models.client import Client
from certmark.models.conversion import source_of, to_onnx
from certmark.models.operations import operations
from certmark.models.quantisation import int8_model, quantised
from certmark.models.storage import graphs_to_store
from certmark.noise import Sampler
from certmark.progress import log, progress
from certmark.smoothing.forms import calibration_sample, procedural
from certmark.smoothing.tuning import usual_choice

# With fewer operations in a pass, the noise and the calls take most of the time.
_FEWEST_OPERATIONS = 2e7
# ResNets do some 25,000 for each pixel value, and gain. MobileNetV3-small does 750, and does not.
_FEWEST_FOR_A_PIXEL = 5000
_MOST_COST = 0.005
_MOST_CHANGED = 0.05  # even a model at chance, which has no accuracy to lose, must stay itself
_BLOCK = 64


def graphs_for(
    model: Classifier, trained_on: Images | None, held_out: Images | None, sampler: Sampler
) -> tuple[Graphs | None, str | None]:
    """A trained module's graphs, and what to tell the user. No timing has a say in them."""
    shape, card = model.spec.input_shape, model.card
    assert shape is not None and card is not None
    try:
        if model.runtime.precision != "float32" or not _gains(model, shape):
            return None, None
        log.info("Training is done. Making and checking a faster int8 copy, which can take minutes")
        exported = to_onnx(model, shape, strict=True)
        graph = quantised(exported, calibration_sample(trained_on, shape, sampler))
        small = int8_model(exported, graph)
        if (choice := usual_choice(small, shape, "int8")).runtime != "OpenVINO":
            raise RunError("OpenVINO, without which int8 gains nothing, cannot run it")
        small = choice.applied(small, "int8")
        judged = held_out or trained_on or procedural(4 * _BLOCK, shape, seed=1)
        cost, changed, count = _cost(Client(exported), Client(small), judged, sampler)
    except CertmarkError as error:
        return None, f"it stays in float32, which is slower to certify, because {error}"
    kind = "held-out" if held_out else "training" if trained_on else "procedural"
    measure = "Its accuracy"
    if judged.labels is None:
        measure = "The share of its answers that the noise leaves unchanged"
    found = (
        f"On {count:,} noisy copies of {kind} images, int8 and float32 disagree {changed:.1%} of "
        f"the time. {measure} is {100 * abs(cost):.2f} points "
        f"{'lower' if cost > 0 else 'higher'} in int8"
    )
    graphs = Graphs(source_of(model), exported.runtime.graph, None)
    if cost >= _MOST_COST or changed > _MOST_CHANGED:
        return graphs, f"it stays in float32. {found}"
    fast = replace(graphs, int8=graph)
    if INT8_ENTRY not in graphs_to_store(replace(model, card=card.keeping(fast))):
        return graphs, "it stays in float32: its file has no room for int8"
    return fast, f"on a CPU it is certified in int8 unless you give --precision float32. {found}"


def _gains(model: Classifier, shape: Shape) -> bool:
    fewest = max(_FEWEST_OPERATIONS, _FEWEST_FOR_A_PIXEL * math.prod(shape))
    return operations(model, shape) >= fewest


def _cost(
    plain: Client, small: Client, images: Images, sampler: Sampler
) -> tuple[float, float, int]:
    """The accuracy lost under noise, the share of answers changed, and out of how many.

    Both get the same noisy images, until the loss is two standard errors from its limit.
    """
    most = 8192 if images.dimension <= 3 * 64 * 64 else 2048
    rows = np.resize(np.random.RandomState(1).permutation(len(images)), most)
    lost = won = changed = 0
    with progress("Checking int8", most) as advance:
        for count in range(_BLOCK, most + 1, _BLOCK):
            clean = images.batch(block := rows[count - _BLOCK : count])
            truth = plain.query(clean).labels if images.labels is None else images.labels[block]
            noisy = sampler.one_each(clean, seed=count)
            before, after = plain.query(noisy).labels, small.query(noisy).labels
            lost += int(np.sum((before == truth) & (after != truth)))
            won += int(np.sum((before != truth) & (after == truth)))
            changed += int(np.sum(before != after))
            advance(_BLOCK)
            clear = abs(lost - won - _MOST_COST * count) > 2 * math.sqrt(lost + won + 1)
            if clear and count >= most // 4:
                break
    return (lost - won) / count, changed / count, count
