"""Rules that take out the needless steps that exporters leave."""

from math import inf

from stillhouse.graph.operators import ELEMENTWISE
from stillhouse.graph.structure import INPUT, Node, Ref
from stillhouse.models.onnx_import.editing import Editor

_TO_CHANNELS_LAST, _TO_CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
_KEEP_BOUNDS = {
    *("reshape", "permute", "slice.Tensor", "select.int", "expand", "index_select", "flip", "mean.dim", "amax"),
    *("max_pool2d", "upsample_nearest2d.vec", "upsample_bilinear2d.vec"),
}


def merge_movements(editor: Editor, node: Node) -> Node | str | None:
    """Two reshapes or two transposes in a row are one, and one that changes nothing is none."""
    if node.op == "permute":
        dims = [dim % len(node.args["dims"]) for dim in node.args["dims"]]
        if inner := editor.maker(node.args["self"], "permute"):
            node, dims = inner, [inner.args["dims"][dim] for dim in dims]
        return node["self"] if dims == sorted(dims) else node.with_args(dims=dims)
    inner = editor.maker(node.args["self"], "reshape") if node.op == "reshape" else None
    # Reaching past a result that others read would hide that a residual branch starts there.
    if inner and (editor.reads[inner.name] == 1 or editor.shapes[inner["self"]] == editor.shapes[node.name]):
        node = node.with_args(self=inner.args["self"])
    if node.op in ("reshape", "expand", "slice.Tensor") and editor.shapes[node["self"]] == editor.shapes[node.name]:
        return node["self"]
    return node


def transpose_in_place(editor: Editor, node: Node) -> Node | None:
    """The dynamo exporter transposes keys by joining their leading axes, swapping the rest, and splitting again."""
    swap = editor.maker(node.args["self"], "permute") if node.op == "reshape" else None
    join = editor.maker(swap.args["self"], "reshape") if swap and swap.args["dims"] == [0, 2, 1] else None
    if not join or len(shape := editor.shapes[join["self"]]) != 4 or editor.shapes[join.name][1:] != shape[2:]:
        return None
    is_swap = editor.shapes[node.name] == (*shape[:2], shape[3], shape[2])
    return Node(node.name, "permute", {"self": join.args["self"], "dims": [0, 1, 3, 2]}) if is_swap else None


def select_in_place(editor: Editor, node: Node) -> Node | None:
    """Exporters spell `unbind` as a split, and a squeeze of each part."""
    part = editor.maker(node.args["self"], "slice.Tensor") if node.op == "reshape" else None
    if not part:
        return None
    shape = editor.shapes[part.name]
    dim = part.args["dim"] % len(shape)
    if shape[dim] != 1 or editor.shapes[node.name] != shape[:dim] + shape[dim + 1 :]:
        return None
    return Node(node.name, "select.int", {"self": part.args["self"], "dim": dim, "index": part.args["start"] or 0})


def select_before_transposing(editor: Editor, node: Node) -> Node | None:
    """Attention moves the axis of query, key and value to the front only to part them. The batch can stay there."""
    move = editor.maker(node.args["self"], "permute") if node.op == "select.int" else None
    if not move or node.args["dim"] != 0:
        return None
    (dim, *others), shape = move.args["dims"], editor.shapes[move["self"]]
    chosen = editor.add(node.op, node.args | {"self": move.args["self"], "dim": dim}, shape[:dim] + shape[dim + 1 :])
    return Node(node.name, "permute", {"self": chosen, "dims": [other - (other > dim) for other in others]})


def keep_channels_first(editor: Editor, node: Node) -> Node | None:
    """Files from TensorFlow transpose around each convolution. Put off going back, so that the transposes meet."""
    if node.op not in ELEMENTWISE or len(shape := editor.shapes[node.name]) != 4:
        return None
    sources = {}
    for name in editor.varying(node):
        move = editor.maker(Ref(name), "permute")
        if not move or move.args["dims"] != _TO_CHANNELS_LAST:
            return None
        sources[name] = move["self"]
    for name in set(node.inputs) - sources.keys():
        tensor = editor.tensors[name]
        editor.store(name, tensor.reshape(*[1] * (4 - tensor.ndim), *tensor.shape).permute(_TO_CHANNELS_FIRST))
    result = editor.add(node.op, node.renamed(sources).args, [shape[dim] for dim in _TO_CHANNELS_FIRST])
    return Node(node.name, "permute", {"self": result, "dims": _TO_CHANNELS_LAST})


def drop_idle_clamp(editor: Editor, node: Node) -> str | None:
    """Every quantiser whose range starts at 0 looks like a ReLU, even where nothing is negative."""
    if node.op not in ("relu", "clamp", "hardtanh"):
        return None
    (low, high), (least, most) = _bounds(editor, node.name, node), _bounds(editor, node["self"])
    return node["self"] if low <= least and most <= high + 1e-6 else None


def _bounds(editor: Editor, name: str, node: Node | None = None) -> tuple[float, float]:
    if not (node := node or editor.nodes.get(name)):
        return (0, 1) if name == INPUT else (-inf, inf)
    if node.op in _KEEP_BOUNDS:
        return _bounds(editor, node["self"])
    if node.op == "clamp":
        low, high = node.args["min"], node.args["max"]
        return -inf if low is None else low, inf if high is None else high
    if node.op == "hardtanh":
        return node.args["min_val"], node.args["max_val"]
    if node.op == "avg_pool2d" or (node.op == "mul.Tensor" and node.ref("other")):
        return (0, inf) if all(_bounds(editor, part)[0] >= 0 for part in node.inputs) else (-inf, inf)
    if node.op == "cat":
        lows, highs = zip(*(_bounds(editor, part) for part in node.inputs), strict=True)
        return min(lows), max(highs)
    return {"relu": (0, inf), "sigmoid": (0, 1), "softmax.int": (0, 1)}.get(node.op, (-inf, inf))
