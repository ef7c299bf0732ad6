"""A classifier's last linear layer: what it is given, and how to add to its weights."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from certmark.data.images import Images
from certmark.errors import InputError, damaged
from certmark.models.classifier import Classifier
from certmark.models.client import Client
from certmark.models.onnx_files import parts_of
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
_NEAR = 0.2  # of the weights' size, which the coins in the weights stay within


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
        flat, name = (f"{node.input[0]}.{each}" for each in ("flat", "features"))
        whole.graph.node.append(helper.make_node("Flatten", node.input[:1], [flat]))
        whole.graph.node.append(helper.make_node("Cast", [flat], [name], to=TensorProto.FLOAT))
        del whole.graph.output[:]
        whole.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
        prepares = set(Spec.model_fields) - {"outputs", "threshold", "class_names", "output_name"}
        spec = Spec(**model.spec.model_dump(include=prepares), outputs="logits")
        spec = spec.updated({"input_shape": sample.shape})
        graph = bytes(whole.SerializeToString())
        features = _features(_backbone(graph, spec), sample)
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
        return _backbone(self.graph, self.spec)

    def features(self, images: Images) -> Table:
        features = _features(self.backbone(), images)
        if features.shape[1] != self.weight.shape[1]:
            raise InputError("the unmarked model's features do not fit its last layer")
        return features

    def logits(self, features: Table) -> Table:
        return features @ self.weight.T + self.bias

    @property
    def _has_one_output(self) -> bool:
        return len(self.weight) == 2 and not self.weight[0].any()

    def place_in(self, model: Classifier) -> tuple[str, bool] | None:
        """The name of its weights in the model or a marked copy, and whether they are transposed.
        None if they are not learnt as they are, as under weight normalisation."""
        own = self.weight[int(self._has_one_output) :]
        places = {
            (name, bool(turned)): float(np.linalg.norm(held - own) / np.linalg.norm(own))
            for name, each in learnt_tensors(model).items()
            for turned, held in enumerate((each, each.T))
            if held.shape == own.shape
        }
        nearest = min(places, key=places.__getitem__, default=None)
        return nearest if nearest and places[nearest] < _NEAR else None

    def added(self, model: Classifier, change: Table) -> Classifier:
        """`change` is laid out as `weight`."""
        place = self.place_in(model)
        assert place is not None
        (name, turned), change = place, change[1:] - change[:1] if self._has_one_output else change
        old = learnt_tensors(model)[name]
        new = (old.astype(np.float32) + (change.T if turned else change)).astype(np.float32)
        return with_tensors(model, {name: as_coarse_as(old, new)})


def _backbone(graph: bytes, spec: Spec) -> Classifier:
    """A judge runs a claimant's, so it may have no loop, which could run for ever."""
    with damaged("the unmarked model's graph"):
        nodes = parts_of(onnx.load_model_from_string(graph), onnx.NodeProto)
        if any(each.op_type in ("Loop", "Scan") for each in nodes):
            raise ValueError("it has a loop")
        return Classifier(OnnxRuntime(graph), spec)


def _features(backbone: Classifier, images: Images) -> Table:
    features = Client(backbone).answers(images).logits
    assert features is not None
    return features
