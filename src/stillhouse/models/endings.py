"""What a model's scores are, and how to get logits in their place.

Values alone cannot tell: logits may lie between 0 and 1, and there are many ways to spell a probability. So the *tail*
of the graph, which follows its last layers, is run on made-up values from tiny to huge. What stays between 0 and 1 for
all of them is a probability.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import torch
from torch import Tensor

from stillhouse.errors import InputError
from stillhouse.graph.network import evaluate_node, value_shapes
from stillhouse.graph.operators import PRODUCTS
from stillhouse.graph.structure import Graph, Node, PerImage, Ref
from stillhouse.models.classifier import Emits, Outputs

_TINY, _EPSILON, _SLACK = 1e-30, 1e-7, 1e-4
_SCALES = (0.3, 1.0, 2.0, 3.0, 5.0, 10.0, 20.0, 1e3, 1e6)
_SQUASHES = {"softmax.int", "log_softmax.int", "sigmoid", "log_sigmoid"}

Trial = dict[str, Tensor]


@dataclass(frozen=True)
class Reading:
    """`outputs` is None where the scores do not show whether the classes exclude each other."""

    emits: Emits
    outputs: Outputs | None

    def logits(self, scores: Tensor) -> Tensor:
        if self.emits == "logits":
            return scores
        if self.outputs == "sigmoid":
            return self.probabilities(scores).logit(_EPSILON)
        return scores.clamp_min(_TINY).log() if self.emits == "probabilities" else scores

    def probabilities(self, scores: Tensor) -> Tensor:
        return scores if self.emits == "probabilities" else scores.exp()


def plain_logits(count: int) -> Reading:
    return Reading("logits", "sigmoid" if count == 1 else None)


def sum_to(scores: Tensor, total: float) -> bool:
    return scores.shape[1] > 1 and bool(scores.min() >= 0 and (scores.sum(1) / total - 1).abs().max() < 5e-3)


def read_ending(graph: Graph, seen: Tensor) -> tuple[Reading, Graph]:
    """What the graph gives, and the graph ending in logits. `seen` are its scores for a few images."""
    tail = _tail(graph)
    if all(node.op == "reshape" for node in tail) and not sum_to(seen, 1):
        return plain_logits(seen.shape[1]), graph
    trials = [trial for trial in _trials(graph, tail) if trial[graph.output].isfinite().all()]
    scores = torch.cat([seen, *(trial[graph.output] for trial in trials)])
    reading = _reading(scores, seen)
    if reading.emits == "logits":
        return reading, graph
    for ending in _exact_endings(tail, trials[0], seen.shape[1]) if trials else ():
        logits = torch.cat([_run(ending, trial)[ending[-1].name] for trial in trials])
        implied = logits.sigmoid() if reading.outputs == "sigmoid" else logits.softmax(1)
        if torch.allclose(implied, reading.probabilities(scores[len(seen) :]), atol=_SLACK):
            return reading, graph.edited(graph.nodes + ending)
    if reading == Reading("log-probabilities", "sigmoid") and seen.shape[1] > 1:
        return plain_logits(seen.shape[1]), graph  # Such as negated distances.
    return reading, graph.edited(graph.nodes + _inverse(reading, graph.output))


def made_up_scores(graph: Graph) -> Tensor:
    """What the graph gives for results of its last layers from small to huge."""
    return torch.cat([trial[graph.output] for trial in _trials(graph, _tail(graph))])


def _reading(scores: Tensor, seen: Tensor) -> Reading:
    if sum_to(scores, 1):
        return Reading("probabilities", "softmax")
    if scores.min() >= -_SLACK and scores.max() <= 1 + _SLACK:
        return Reading("probabilities", "sigmoid")
    if sum_to(scores.exp(), 1):
        return Reading("log-probabilities", "softmax")
    if scores.max().abs() <= _SLACK:
        return Reading("log-probabilities", "sigmoid")
    if sum_to(seen, 1):
        return Reading("probabilities", "softmax")  # A last product has merged classes, after the softmax.
    if scores.min() >= 0 and (sum_to(scores, 100) or abs(scores.max() - 100) <= 100 * _SLACK):
        raise InputError("the model's scores are percentages: have it return probabilities or logits")
    return plain_logits(scores.shape[1])


def _tail(graph: Graph) -> list[Node]:
    needed, tail = {graph.output}, []
    for node in reversed(graph.nodes):
        if node.name in needed and node.op not in PRODUCTS:
            needed.update(node.inputs)
            tail.append(node)
    return tail[::-1]


def _trials(graph: Graph, tail: list[Node]) -> Iterator[Trial]:
    """The tail's output and the inputs of its squashes, for one image, from made-up results of the last layers."""
    shapes, generator = value_shapes(graph), torch.Generator().manual_seed(0)
    read = {name for node in tail for name in node.inputs} | {graph.output}
    sources = sorted(read - {node.name for node in tail} - graph.tensors.keys())
    wanted = {graph.output, *(node["self"] for node in tail if node.op in _SQUASHES)}
    for scale in _SCALES:
        # The shift keeps pooling from averaging everything away.
        drawn = {name: torch.randn(shapes[name], generator=generator) + 1 for name in sources}
        for factor in (scale, -scale):
            values = _run(tail, graph.tensors | {name: factor * value for name, value in drawn.items()})
            yield {name: values[name] for name in wanted}


def _run(nodes: list[Node], given: Trial) -> Trial:
    values = dict(given)
    for node in nodes:
        values[node.name] = evaluate_node(node, values, 1)
    return values


def _node(name: str, op: str, source: str, **args: Any) -> Node:
    return Node(f"ending:{name}", op, {"self": Ref(source), **args})


def _exact_endings(tail: list[Node], trial: Trial, count: int) -> Iterator[list[Node]]:
    """Ways to take logits from before a softmax or sigmoid, where they have not yet been rounded to 0 or 1."""
    for source in (node["self"] for node in reversed(tail) if node.op in _SQUASHES):
        size = trial[source].numel()
        rows = _node("rows", "reshape", source, shape=[PerImage(1), size])
        if size == count:
            yield [rows]
            yield [rows, _node("negated", "neg", rows.name)]
        elif (size, count) == (2, 1):
            columns = [
                _node(f"column{i}", "slice.Tensor", rows.name, dim=1, start=i, end=i + 1, step=1) for i in (0, 1)
            ]
            for yes, no in (columns, columns[::-1]):
                yield [rows, *columns, _node("odds", "sub.Tensor", yes.name, other=Ref(no.name), alpha=1)]
        elif (size, count) == (1, 2):
            half = _node("half", "mul.Tensor", rows.name, other=0.5)
            negated = _node("negated", "neg", half.name)
            for pair in permutations((Ref(half.name), Ref(negated.name))):
                yield [rows, half, negated, Node("ending:pair", "cat", {"tensors": list(pair), "dim": 1})]


def _inverse(reading: Reading, output: str) -> list[Node]:
    """`Reading.logits`, as nodes."""
    nodes = []
    if reading.emits == "log-probabilities":
        if reading.outputs == "softmax":
            return []
        nodes.append(_node("exp", "exp", output))
        output = nodes[-1].name
    if reading.outputs == "softmax":
        floored = _node("floored", "clamp_min", output, min=_TINY)
        return [floored, _node("log", "log", floored.name)]
    yes = _node("yes", "clamp", output, min=_EPSILON, max=1 - _EPSILON)
    no = _node("no", "rsub.Scalar", yes.name, other=1, alpha=1)
    odds = _node("odds", "div.Tensor", yes.name, other=Ref(no.name))
    return [*nodes, yes, no, odds, _node("log", "log", odds.name)]
