"""Which of an ONNX graph's outputs holds the answer. Where the graph does not show it, we ask."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import onnx

from certmark.errors import InputError
from certmark.models.outputs import Layers, final_outputs

_WITH_WEIGHTS = re.compile(r"Conv|Gemm|MatMul|Einsum|Classifier|TreeEnsemble")
_RANKING = {"TopK", "ReduceMax", "ArgMax"}
_KEEPING_ORDER = {"Identity", "Softmax", "LogSoftmax", "Sigmoid", "ZipMap", "Flatten", "Squeeze"}


class _Kind(IntEnum):
    """The most useful first."""

    SCORES = 0
    CLASS_NUMBER = 1
    ONE_SCORE = 2


@dataclass(frozen=True)
class _Output:
    name: str
    layers: frozenset[int]
    """The nodes with weights that it depends on. Outputs with the same ones are of one head."""
    kind: _Kind
    source: str
    """The tensor whose order of classes it keeps, as probabilities keep that of logits."""
    nodes: int


def answer_output(graph: onnx.GraphProto, outputs: Sequence[Any]) -> str:
    """`outputs` are as ONNX Runtime describes them."""
    described = {each.name: found for each in outputs if (found := _described(graph, each))}
    if len(outputs) == 1:
        ranked = _head(graph, outputs[0].name) & _RANKING and "float" in outputs[0].type
        if ranked and not described:
            raise InputError("the ONNX graph gives its best scores, and not whose they are")
        return str(outputs[0].name)
    layers: Layers = {name: output.layers for name, output in described.items()}
    last = [described[name] for name in final_outputs(list(described), lambda: layers)]
    if len({each.layers for each in last}) == 1:
        best, *others = sorted(last, key=lambda output: (output.kind, output.nodes))
        if all(each.kind != best.kind or each.source == best.source for each in others):
            return best.name
    names = [each.name for each in outputs]
    raise InputError(
        f"the ONNX graph has the outputs {', '.join(names)}; "
        f"name the one with the class scores, as in 'MODEL.onnx#{names[0]}'"
    )


def class_names_of(graph: onnx.GraphProto, output: str) -> list[str] | None:
    """scikit-learn's, unless they are the classes' own numbers."""
    for node in graph.node:
        if node.op_type == "ZipMap" and output in node.output:
            labels = sorted(onnx.helper.get_attribute_value(node.attribute[0]))
            if labels != list(range(len(labels))):
                return [each.decode() if isinstance(each, bytes) else str(each) for each in labels]
    return None


def _described(graph: onnx.GraphProto, output: Any) -> _Output | None:
    """None if it cannot be a score for each class, a class number or one score."""
    nodes = _nodes_behind(graph, output.name)
    layers, head = _layers_among(graph, nodes), _head(graph, output.name)
    wide = sum(side != 1 for side in (output.shape or ())[1:])
    if output.type.startswith("seq(map"):
        kind = _Kind.SCORES
    elif wide > 1 or not re.fullmatch(r"tensor\((u?int\d+|float\d*|double)\)", output.type):
        return None
    elif wide:
        # These are in order of score, or for pairs of classes.
        if "TopK" in head or any(graph.node[at].op_type == "SVMClassifier" for at in layers):
            return None
        kind = _Kind.SCORES
    elif "int" in output.type:
        kind = _Kind.CLASS_NUMBER
    elif head & _RANKING:  # only the winner's confidence
        return None
    else:
        kind = _Kind.ONE_SCORE
    source = output.name
    for node in reversed(graph.node):
        if source in node.output and node.op_type in _KEEPING_ORDER:
            source = node.input[0]
    return _Output(output.name, layers, kind, source, len(nodes))


def _layers_among(graph: onnx.GraphProto, nodes: set[int]) -> frozenset[int]:
    return frozenset(at for at in nodes if _WITH_WEIGHTS.search(graph.node[at].op_type))


def _head(graph: onnx.GraphProto, name: str) -> set[str]:
    """The operators between the last layer with weights and an output."""
    nodes = _nodes_behind(graph, name)
    last = max(_layers_among(graph, nodes), default=-1)
    return {graph.node[at].op_type for at in nodes if at > last}


def _nodes_behind(graph: onnx.GraphProto, name: str) -> set[int]:
    needed, nodes = {name}, set()
    for place in reversed(range(len(graph.node))):  # nodes come after all that they use
        if needed.intersection(graph.node[place].output):
            needed.update(graph.node[place].input)
            nodes.add(place)
    return nodes
