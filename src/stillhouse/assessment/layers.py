"""What became of each of the teacher's layers, and what could."""

from dataclasses import dataclass

from stillhouse.carving.carver import Carver
from stillhouse.carving.quotas import MACS, most_shrink
from stillhouse.carving.students import Student
from stillhouse.cuts.drop import Drop
from stillhouse.cuts.factor import Factor
from stillhouse.cuts.rescale import Rescale
from stillhouse.cuts.thin import Thin
from stillhouse.graph.cost import count_macs, node_macs
from stillhouse.graph.folding import fold
from stillhouse.graph.structure import Graph


@dataclass(frozen=True)
class LayerChange:
    """Shapes are those of the weights. A dropped layer has none in the student."""

    name: str
    teacher: str
    student: str
    change: str


def _size(graph: Graph, tensor: str) -> str:
    return " × ".join(map(str, graph.tensors[tensor].shape)) if tensor in graph.tensors else ""


def layer_changes(teacher: Graph, start: Student) -> list[LayerChange]:
    student, rows = fold(start.graph) if start.int8 and not start.plan else start.graph, []
    eight_bit = set(start.int8.layers if start.int8 else ())
    for layer in (teacher if start.plan else student).layers():
        weight, narrow = layer["weight"], f"{layer['weight']}#narrow"
        before, after = _size(teacher, weight), _size(student, weight)
        if weight in start.shared:
            change = "shared"
        elif not start.plan:
            change = "started from the teacher" if before == after else "new"
        elif narrow in student.tensors:
            change, after = (
                f"factored to rank {len(student.tensors[narrow])}",
                f"{_size(student, narrow)}, then {after}",
            )
        else:
            change = "dropped" if not after else "whole" if before == after else "thinned"
        change += ", int8" * any(n["weight"] == weight and n.name in eight_bit for n in student.layers())
        rows.append(LayerChange(teacher.label(layer), before, after, change))
    return rows


@dataclass(frozen=True)
class Cuttable:
    """`whole` names the layers that no cut reaches."""

    blocks: int
    channel_groups: int
    head_groups: int
    factorable_layers: int
    smallest_image: tuple[int, int] | None
    whole: list[str]
    whole_share_of_macs: float
    most_shrink: float


def cuttable(teacher: Graph) -> Cuttable:
    carver = Carver(fold(teacher))
    graph, units, blocks, factored = carver.graph, carver.cut(Thin).units, carver.cut(Drop).places, carver.cut(Factor)
    reached = {name for place in blocks.values() for name in place.nodes} | factored.places.keys()
    whole = [n for n in graph.layers() if n.name not in reached and n["weight"] not in units.tensors]
    heads = sum(group.heads for group in units.groups)
    share = sum(node_macs(layer, carver.shapes) for layer in whole) / count_macs(graph)
    names = [graph.label(layer) for layer in whole]
    size = carver.cut(Rescale).to_record(carver.smallest(MACS, int8=False).plan.get(Rescale.key, {}))
    channel_groups = len(units.groups) - heads
    return Cuttable(len(blocks), channel_groups, heads, len(factored.places), size, names, share, most_shrink(carver))
