"""A classifier's last linear layer: what it is given, and how to add to its weights."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from certmark.data.images import Images
from certmark.models.classifier import Classifier
from certmark.models.client import Client
from certmark.models.runtimes.onnx_runtime import OnnxRuntime
from certmark.models.spec import Spec
from certmark.models.weight_tensors import (
    as_coarse_as,
    learnt_tensors,
    weighted_nodes,
    with_tensors,
)

Table = NDArray[np.float32]

_TOLERANCE = 0.05  # of the logits' spread, which half precision stays within


@dataclass(frozen=True)
class LastLayer:
    graph: bytes
    """The model in ONNX, with the layer's input, its *features*, as the one output."""
    spec: Spec
    weight: Table
    """A row for each class. A model with one output has zeros for its first."""
    bias: Table

    @classmethod
    def of(cls, model: Classifier, sample: Images) -> Self | None:
        """Of a model that runs as a graph. None if no linear layer gives its logits."""
        whole = onnx.load_model_from_string(model.runtime.graph or b"")
        node, _, tensor = next(reversed([*weighted_nodes(whole)]), (None, "", None))
        logits = Client(model).answers(sample).logits
        if logits is None or node is None or tensor is None or len(tensor.dims) != 2:
            return None
        weight = numpy_helper.to_array(tensor).astype(np.float32)
        by_rows = any(each.name == "transB" and each.i for each in node.attribute)
        name = f"{node.input[0]}.features"
        whole.graph.node.append(helper.make_node("Flatten", node.input[:1], [name]))
        del whole.graph.output[:]
        whole.graph.output.append(helper.make_tensor_value_info(name, tensor.data_type, None))
        prepares = set(Spec.model_fields) - {"outputs", "threshold", "class_names", "output_name"}
        spec = Spec(**model.spec.model_dump(include=prepares), outputs="logits")
        spec = spec.updated({"input_shape": sample.shape})
        graph = bytes(whole.SerializeToString())
        features = _features(Classifier(OnnxRuntime(graph), spec), sample)
        for each in (weight, weight.T)[:: 1 if by_rows else -1]:
            rows = np.pad(each, ((len(each) == 1, 0), (0, 0)))
            if rows.shape == (logits.shape[1], features.shape[1]):
                # Probabilities leave out a term that all of an image's logits share.
                rest = logits - features @ rows.T
                rest -= rest.mean(1, keepdims=True)
                bias = np.median(rest, 0)
                if np.median(np.abs(rest - bias)) <= _TOLERANCE * logits.std():
                    return cls(graph, spec, rows, bias)
        return None

    def backbone(self) -> Classifier:
        return Classifier(OnnxRuntime(self.graph), self.spec)

    def features(self, images: Images) -> Table:
        return _features(self.backbone(), images)

    def logits(self, features: Table) -> Table:
        return features @ self.weight.T + self.bias

    def added(self, model: Classifier, change: Table) -> Classifier:
        """`model` is this one, or a marked copy of it. `change` is laid out as `weight`."""
        single = not self.weight[0].any()
        own, change = (
            (self.weight[1:], change[1:] - change[:1]) if single else (self.weight, change)
        )
        layers = learnt_tensors(model)
        _, name, turned = min(
            (float(np.square(held - own).mean()), name, turned)
            for name, each in layers.items()
            for turned, held in enumerate((each, each.T))
            if held.shape == own.shape
        )
        moved = layers[name].astype(np.float32) + (change.T if turned else change)
        return with_tensors(model, {name: as_coarse_as(layers[name], moved.astype(np.float32))})


def _features(backbone: Classifier, images: Images) -> Table:
    features = Client(backbone).answers(images).logits
    assert features is not None
    return features
