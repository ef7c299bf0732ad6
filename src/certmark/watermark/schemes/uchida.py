"""Uchida et al.'s white-box baseline: bits are written into projections of one layer's weights."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from certmark.data.images import Indices
from certmark.errors import InputError
from certmark.models.classifier import Classifier
from certmark.training.augment import shift_and_mirror
from certmark.training.loop import Forward
from certmark.training.trainable import Trainable
from certmark.watermark.key import Key
from certmark.watermark.scheme import Arrays, Finding, Job, Scheme
from certmark.watermark.suspect import Suspect

_BITS = 64
_WEIGHT = 1.0


class Uchida(Scheme):
    name = "uchida"
    score_name = "share of bits"
    white_box = True

    def select(self, job: Job) -> Arrays:
        parts = list(job.model.module.modules())
        layers = [each.weight for each in parts if isinstance(each, nn.Conv2d)]
        layers = layers or [each.weight for each in parts if isinstance(each, nn.Linear)]
        if not layers:
            raise InputError("uchida needs a convolution or a linear layer")
        shape, random = max(layers, key=lambda each: each[0].numel()).shape, job.random()
        bits = min(_BITS, shape[1:].numel())
        return {
            "shape": np.array(shape),
            "projection": random.standard_normal((bits, shape[1:].numel()), np.float32),
            "bits": random.random(bits) < 0.5,
        }

    def embed(self, job: Job, key: Key) -> Classifier:
        network = Trainable(job.model, job.images)
        labels = torch.from_numpy(job.images.required_labels("mark"))
        bits = torch.tensor(key.arrays["bits"], dtype=torch.float32, device=network.device)

        def objective(forward: Forward, rows: Indices, _: float) -> Tensor:
            inputs = shift_and_mirror(network.tensor(job.images.batch(rows)), mirror=False)
            error = functional.cross_entropy(forward(inputs), labels[rows].to(network.device))
            read = _read(network, key.arrays)
            assert read is not None
            return error + _WEIGHT * functional.binary_cross_entropy_with_logits(read, bits)

        return job.train(network, objective, np.arange(len(labels)), key)

    def examine(self, arrays: Arrays, suspect: Suspect) -> Finding:
        module = suspect.model.runtime.module
        read = None if module is None else _read(module, arrays)
        if read is None:
            return Finding(excuses=("the suspect shows no weights of the marked layer's shape",))
        return Finding(float(np.mean((read > 0).cpu().numpy() == arrays["bits"])))


def _read(module: nn.Module, arrays: Arrays) -> Tensor | None:
    """From the first layer of the key's shape, averaged over its filters."""
    shape = tuple(arrays["shape"].tolist())
    layer = next((each for each in module.parameters() if each.shape == shape), None)
    if layer is None:
        return None
    return torch.tensor(arrays["projection"], device=layer.device) @ layer.float().mean(0).flatten()
