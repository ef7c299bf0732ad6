"""Which of an ONNX graph's outputs holds the answer. Where the graph does not show it, we ask."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import onnx

from certmark.errors import InputError

_NOT_AN_ANSWER = re.compile(r"aux|feat|embed|hidden|pool|token|latent|atte?n", re.IGNORECASE)
_AN_ANSWER = re.compile(r"logit|prob|score|softmax|pred|label|class", re.IGNORECASE)
_WITH_WEIGHTS = re.compile(r"Conv|Gemm|MatMul|Einsum|Classifier|TreeEnsemble")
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
    if len(outputs) == 1:
        return str(outputs[0].name)
    heads = defaultdict(list)
    for each in outputs:
        if not _NOT_AN_ANSWER.search(each.name) and (found := _described(graph, each)):
            heads[found.layers].append(found)
    named = [layers for layers in heads if any(_AN_ANSWER.search(o.name) for o in heads[layers])]
    # What a further layer is computed from is features.
    last = [layers for layers in named or heads if not any(layers < o for o in named or heads)]
    if len(last) == 1:
        best, *others = sorted(heads[last[0]], key=lambda output: (output.kind, output.nodes))
        if all(each.kind != best.kind or each.source == best.source for each in others):
            return best.name
    names = [each.name for each in outputs]
    raise InputError(
        f"the ONNX graph has the outputs {', '.join(names)}; "
        f"name the one with the class scores, as in 'MODEL.onnx#{names[0]}'"
    )


def _described(graph: onnx.GraphProto, output: Any) -> _Output | None:
    """None if it cannot be a score for each class, a class number or one score."""
    nodes = _nodes_behind(graph, output.name)
    layers = frozenset(at for at in nodes if _WITH_WEIGHTS.search(graph.node[at].op_type))
    head = {graph.node[at].op_type for at in nodes if at > max(layers, default=-1)}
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
    elif head & {"TopK", "ReduceMax", "ArgMax"}:  # only the winner's confidence
        return None
    else:
        kind = _Kind.ONE_SCORE
    source = output.name
    for node in reversed(graph.node):
        if source in node.output and node.op_type in _KEEPING_ORDER:
            source = node.input[0]
    return _Output(output.name, layers, kind, source, len(nodes))


def _nodes_behind(graph: onnx.GraphProto, name: str) -> set[int]:
    needed, nodes = {name}, set()
    for place in reversed(range(len(graph.node))):  # nodes come after all that they use
        if needed.intersection(graph.node[place].output):
            needed.update(graph.node[place].input)
            nodes.add(place)
    return nodes
