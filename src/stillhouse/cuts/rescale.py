"""The cut that keeps every weight: the student shrinks the image itself, and all its layers see fewer positions."""

from collections.abc import Sequence
from dataclasses import replace
from math import lcm

from stillhouse.cuts.protocol import Cut, Depths, Draft, Place
from stillhouse.cuts.reshaping import Size, followed, last_two
from stillhouse.graph.network import value_shapes
from stillhouse.graph.structure import INPUT, Graph, Node, Ref

_RESIZED, _RESIZE = "resized", "upsample_bilinear2d.vec"
_SMALLEST_SHARE, _STEPS = 0.4, 14


class Rescale(Cut):
    """Its one place is the image, and a depth is the shorter side."""

    key, reshapes = "size", True

    def find_places(self) -> dict[str, Place]:
        self.sizes = {min(size): size for size in smaller_sizes(self.graph)}
        return {INPUT: Place(list(self.sizes), frozenset())}

    def apply(self, draft: Draft, depths: Depths) -> Draft | None:
        graph, before = rescaled(draft.graph, self.sizes[depths[INPUT]]), draft.graph.tensors
        if graph is None or any(graph.tensors[n].shape != before[n].shape for n in before if n in self.protected):
            return None
        return replace(draft, graph=graph, reference=graph)

    def to_record(self, depths: Depths) -> Size | None:
        return self.sizes[depths[INPUT]] if depths else None

    def from_record(self, stored: Sequence[int] | None) -> Depths:
        return {INPUT: min(stored)} if stored else {}

    def describe(self, depths: Depths) -> str:
        return "image of {}x{}".format(*self.sizes[depths[INPUT]])


def inner_size(graph: Graph) -> Size | None:
    """What the graph shrinks its images to, if it is a rescaled one."""
    first = graph.nodes[0]
    is_resize = first.op == _RESIZE and first.inputs == [INPUT] and len(graph.readers()[INPUT]) == 1
    return last_two(first.args["output_size"]) if is_resize and first.args["output_size"] else None


def smaller_sizes(graph: Graph) -> list[Size]:
    """Sizes worth trying, largest first. They are whole patches, where the first layer reads patches."""
    height, width = inner_size(graph) or graph.input_shape[1:]
    stride = graph.layers()[0].args.get("stride", [1])[0]
    step = lcm(stride, 2 ** max((min(height, width) // _STEPS).bit_length() - 1, 0))
    shorter = min(height, width)
    sides = [side for side in range(step, shorter, step) if side >= _SMALLEST_SHARE * shorter]
    return [(round(height * s / shorter / step) * step, round(width * s / shorter / step) * step) for s in sides[::-1]]


def rescaled(graph: Graph, size: Size) -> Graph | None:
    resize = {"input": Ref(INPUT), "output_size": list(size), "align_corners": False, "scale_factors": None}
    old = graph.nodes[0].name if inner_size(graph) else INPUT
    rest = [node.renamed({old: _RESIZED}) for node in graph.nodes if node.name != old]
    before = value_shapes(graph)
    before[_RESIZED] = before[old]
    return followed(graph, [Node(_RESIZED, _RESIZE, resize), *rest], before)
