"""Makes a graph for one image take any number.

A result of shape (a, b, …) for one image becomes (images × a, b, …). Most operators treat their first axis as a batch,
and stay as they are. One that works along that axis gets the images on an axis of their own, (images, a, b, …).
"""

from collections.abc import Sequence
from typing import Any

from stillhouse.errors import InputError
from stillhouse.graph.operators import ELEMENTWISE, REDUCTIONS
from stillhouse.graph.structure import Node, PerImage, Ref, map_leaves
from stillhouse.models.onnx_import.editing import Editor

_ALONG_DIM = REDUCTIONS | {"softmax.int", "log_softmax.int", "slice.Tensor", "select.int", "index_select", "cumsum"}
_AXES_ARGUMENT = dict.fromkeys(_ALONG_DIM | {"cat", "gather", "argsort"}, "dim") | {"flip": "dims", "roll": "dims"}
_JOINING = {"cat", "gather", "matmul", "scaled_dot_product_attention"}


def for_any_batch(editor: Editor, node: Node) -> Node:
    shape, varying = editor.shapes[node.name], editor.varying(node)
    if node.op == "reshape":
        return node.with_args(shape=_joined(shape))
    if node.op in ("cat", "gather"):
        node = _with_constants_repeated(editor, node)
        varying = node.inputs
    elif node.op not in ELEMENTWISE | _JOINING and varying != [node.ref("self") or node.ref("input")]:
        raise InputError(f"the file has a {node.op} whose weights are computed from the image, which is not supported")
    if _keeps_images_apart(editor, node, varying):
        return node.with_args(size=_joined(shape)) if node.op == "expand" else node
    # Operands that broadcast are aligned by their last axes, so they need the rank of the result.
    rank = len(shape) if node.op in ELEMENTWISE | {"matmul", "expand", "repeat"} else 0
    apart = {name: _apart(editor, name, rank) for name in dict.fromkeys(varying)}
    args = node.renamed(apart).args | _with_batch_axis(editor, node)
    return Node(node.name, "reshape", {"self": editor.add(node.op, args, (1, *shape)), "shape": _joined(shape)})


def _joined(shape: Sequence[int]) -> list[Any]:
    return [PerImage(shape[0] if shape else 1), *shape[1:]]


def _apart(editor: Editor, name: str, rank: int) -> str:
    sizes = [*[1] * (rank - len(editor.shapes[name])), *editor.shapes[name]]
    return editor.add("reshape", {"self": Ref(name), "shape": [PerImage(1), *sizes]}, (1, *sizes)).name


def _with_constants_repeated(editor: Editor, node: Node) -> Node:
    repeated = {}
    for name in (name for name in node.inputs if name in editor.tensors):
        repeats = [PerImage(1), *[1] * (len(editor.shapes[name]) - 1)]
        repeated[name] = editor.add("repeat", {"self": Ref(name), "repeats": repeats}, editor.shapes[name]).name
    return node.renamed(repeated)


def _keeps_images_apart(editor: Editor, node: Node, varying: list[str]) -> bool:
    shape, source = editor.shapes[node.name], editor.shapes[varying[0]]
    if not shape or any(editor.shapes[name][:1] != shape[:1] for name in varying):
        return False
    if node.op in ELEMENTWISE | {"matmul", "expand", "repeat"}:
        constants = [editor.shapes[name] for name in node.inputs if name not in varying]
        return (
            all(len(editor.shapes[name]) == len(shape) for name in varying)
            and all(len(sizes) < len(shape) or sizes[0] == 1 for sizes in constants)
            and (node.op != "matmul" or len(shape) > 2)
        )
    if node.op in _AXES_ARGUMENT:
        axes = node.args[_AXES_ARGUMENT[node.op]]
        return all(axis % len(source) for axis in (axes if isinstance(axes, list) else [axes]))
    match node.op:
        case "permute":
            return node.args["dims"][0] % len(source) == 0
        case "pad":
            return not any(node.args["pad"][2 * len(source) - 2 :])
        case "layer_norm":
            return len(node.args["normalized_shape"]) < len(source)
    return len(source) > 1


def _with_batch_axis(editor: Editor, node: Node) -> dict[str, Any]:
    """The arguments that change once there is one more axis in front."""

    def shifted(axis: int) -> int:
        return axis + 1 if axis >= 0 else axis

    if node.op in _AXES_ARGUMENT:
        return {_AXES_ARGUMENT[node.op]: map_leaves(node.args[_AXES_ARGUMENT[node.op]], shifted)}
    match node.op:
        case "permute":
            return {"dims": [0, *map(shifted, node.args["dims"])]}
        case "expand":
            return {"size": [PerImage(1), *editor.shapes[node.name]]}
        case "repeat":
            return {"repeats": [1, *node.args["repeats"]]}
    return {}
