"""What became of each of the teacher's layers, and what could."""

from dataclasses import dataclass

from stillhouse.cuts.choices import Choices
from stillhouse.cuts.options import dissect
from stillhouse.cuts.students import Start
from stillhouse.cuts.targets import MACS, most_shrink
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


def layer_changes(teacher: Graph, start: Start) -> list[LayerChange]:
    student, rows = start.graph, []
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
    anatomy = dissect(fold(teacher))
    graph, groups = anatomy.graph, anatomy.units.groups
    reached = {name for block in anatomy.blocks for name in block.nodes} | {layer.name for layer in anatomy.factorable}
    whole = [n for n in graph.layers() if n.name not in reached and n["weight"] not in anatomy.units.tensors]
    heads = sum(group.heads for group in groups)
    share = sum(node_macs(layer, anatomy.shapes) for layer in whole) / count_macs(graph)
    names = [graph.label(layer) for layer in whole]
    choices = Choices(anatomy, True, set())
    most, size = most_shrink(choices), choices.smallest(MACS)[0].cuts.size
    return Cuttable(len(anatomy.blocks), len(groups) - heads, heads, len(anatomy.factorable), size, names, share, most)
