"""Rules that put back together what exporters take apart: biases, activations, norms and attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stillhouse.graph.network import evaluate_node
from stillhouse.graph.operators import ELEMENTWISE
from stillhouse.graph.structure import Node, Ref
from stillhouse.models.onnx_import.editing import Editor

_ACTIVATIONS: list[tuple[str, dict[str, Any]]] = [
    *((op, {}) for op in ("relu", "relu6", "silu", "mish", "hardswish", "hardsigmoid", "sigmoid", "selu")),
    ("gelu", {"approximate": "none"}),
    ("gelu", {"approximate": "tanh"}),
]
_FAR = torch.logspace(1, 6, 16)
_POINTS = torch.cat([torch.zeros(1), -_FAR, torch.linspace(-8, 8, 321), _FAR])


def absorb_affine(editor: Editor, node: Node) -> Node | None:
    """A constant scale or shift of each channel joins the layer or norm before it."""
    if node.op not in ("add.Tensor", "sub.Tensor", "mul.Tensor", "div.Tensor") or node.args.get("alpha", 1) != 1:
        return None
    layer = editor.maker(node.args["self"], "conv2d", "linear", "layer_norm", "group_norm")
    other = node.args["other"]
    constant = editor.constant(other) if isinstance(other, Ref) else torch.tensor(float(other))
    if not layer or constant is None or editor.reads[layer.name] > 1 or len(editor.varying(layer)) > 1:
        return None
    shape = editor.shapes[layer.name]
    axis = 1 if layer.op in ("conv2d", "group_norm") else len(shape) - 1
    sizes = [1] * (len(shape) - constant.ndim) + list(constant.shape)
    is_per_channel = editor.shapes[node.name] == shape and constant.numel() == sizes[axis]
    if not is_per_channel or layer["input"] in editor.tensors or len(layer.args.get("normalized_shape", [1])) > 1:
        return None
    values = constant.flatten().expand(shape[axis])
    name = other.name if isinstance(other, Ref) else f"constant#{node.name}"
    weight, bias = (editor.constant(layer.args[key]) for key in ("weight", "bias"))
    if node.op in ("add.Tensor", "sub.Tensor"):
        shift = values if node.op == "add.Tensor" else -values
        return layer.with_args(bias=editor.store(layer.ref("bias") or name, shift if bias is None else bias + shift))
    scale = values if node.op == "mul.Tensor" else 1 / values
    if bias is not None:
        editor.store(layer["bias"], bias * scale)
    scaled = scale if weight is None else weight * scale.view(-1, *[1] * (weight.ndim - 1))
    return layer.with_args(weight=editor.store(layer.ref("weight") or name, scaled))


def activations() -> Callable[[Editor, Node], Node | None]:
    """A rule that knows an activation by its curve, however it is spelt."""
    known = [(op, args, evaluate_node(Node(op, op, {"self": _POINTS, **args}), {}, 1)) for op, args in _ACTIVATIONS]
    curves: dict[str, tuple[str, Tensor]] = {}  # For a result that is a function of one other: which, and its values.

    def rule(editor: Editor, node: Node) -> Node | None:
        stored = {name: editor.tensors[name] for name in node.inputs if name in editor.tensors}
        inputs = {name: curves.get(name, (name, _POINTS)) for name in editor.varying(node)}
        roots = {root for root, _ in inputs.values()}
        if node.op not in ELEMENTWISE or len(roots) != 1 or any(tensor.numel() > 1 for tensor in stored.values()):
            return None
        root = roots.pop()
        values = {name: tensor.reshape(()) for name, tensor in stored.items()} | {n: c for n, (_, c) in inputs.items()}
        try:
            curve = evaluate_node(node, values, 1)
        except RuntimeError:
            return None  # It takes no floats.
        if editor.shapes[root] != editor.shapes[node.name]:
            return None
        for op, args, expected in known:
            # Exact at 0, because the tiny floor that guards a division is no ReLU.
            if curve.is_floating_point() and curve[0] == expected[0] and torch.allclose(curve, expected, 1e-6, 3e-6):
                # A gate or a clamp may be the first half of a longer spelling.
                if op in ("sigmoid", "hardsigmoid"):
                    curves[node.name] = root, curve
                return Node(node.name, op, {"self": Ref(root), **args})
        curves[node.name] = root, curve
        return None

    return rule


def layer_norm(editor: Editor, node: Node) -> Node | None:
    """(x − mean) / sqrt(mean((x − mean)²) + ε) over the last axis, as opsets before 17 spell it."""
    if node.op != "div.Tensor":
        return None
    centred, root = editor.maker(node.args["self"], "sub.Tensor"), editor.maker(node.args["other"], "sqrt")
    shifted = root and editor.maker(root.args["self"], "add.Tensor")
    if not centred or not shifted or not isinstance(shifted.args["other"], float):
        return None
    square = editor.maker(_averaged(editor, shifted.args["self"]), "pow.Tensor_Scalar", "mul.Tensor")
    if not square or square.args["self"] != Ref(centred.name):
        return None
    is_square = square.args.get("exponent") == 2 or square.args.get("other") == Ref(centred.name)
    if not is_square or _averaged(editor, centred.args["other"]) != centred.args["self"]:
        return None
    args = {"input": centred.args["self"], "normalized_shape": [editor.shapes[node.name][-1]], "weight": None}
    return Node(node.name, "layer_norm", args | {"bias": None, "eps": shifted.args["other"], "cudnn_enable": True})


def _averaged(editor: Editor, argument: Any) -> Ref | None:
    """What the argument is the mean of, over the last axis."""
    mean = editor.maker(argument, "mean.dim")
    is_last = mean and mean.args["keepdim"] and mean.args["dim"] == [len(editor.shapes[mean.name]) - 1]
    return mean.args["self"] if mean and is_last else None


def group_norm(editor: Editor, node: Node) -> Node | None:
    """PyTorch's exporters make each group a channel of a plain instance norm."""
    norm = editor.maker(node.args["self"], "group_norm") if node.op == "reshape" else None
    grouped = norm and editor.maker(norm.args["input"], "reshape")
    if not norm or not grouped or editor.shapes[grouped["self"]] != (shape := editor.shapes[node.name]):
        return None
    weight, bias = (editor.constant(norm.args[key]) for key in ("weight", "bias"))
    is_plain = weight is not None and bias is not None and bool((weight == 1).all() and not bias.any())
    if not is_plain or len(shape) < 2 or shape[0] != editor.shapes[norm.name][0] or shape[1] % norm.args["num_groups"]:
        return None
    return norm.with_args(input=grouped.args["self"], weight=None, bias=None)


def attention(editor: Editor, node: Node) -> Node | None:
    """softmax(query · keyᵀ × scale + mask) · value, wherever the scale is applied."""
    softmax = editor.maker(node.args["self"], "softmax.int") if node.op == "matmul" else None
    if not softmax or softmax.args["dim"] not in (-1, 3) or editor.reads[softmax.name] > 1:
        return None
    scores, mask = softmax.args["self"], None
    if (masked := editor.maker(scores, "add.Tensor")) and editor.constant(masked.args["other"]) is not None:
        scores, mask = masked.args["self"], masked.args["other"]
    scores, scale = _unscaled(editor, scores)
    if not (product := editor.maker(scores, "matmul")) or editor.reads[product.name] > 1:
        return None
    (query, query_scale), (keys, key_scale) = (_unscaled(editor, product.args[key]) for key in ("self", "other"))
    operands = [query.name, keys.name, node["other"]]
    shapes = [editor.shapes[name] for name in (*operands, node.name)]
    if any(len(shape) != 4 or shape[:2] != shapes[0][:2] for shape in shapes) or editor.tensors.keys() & operands:
        return None
    if mask and (len(editor.shapes[mask.name]) < 2 or editor.shapes[mask.name][:-3] not in ((), (1,))):
        return None
    key = editor.add("permute", {"self": keys, "dims": [0, 1, 3, 2]}, [shapes[1][dim] for dim in (0, 1, 3, 2)])
    args = {"query": query, "key": key, "value": node.args["other"], "attn_mask": mask, "dropout_p": 0.0}
    args |= {"is_causal": False, "scale": scale * query_scale * key_scale, "enable_gqa": False}
    return Node(node.name, "scaled_dot_product_attention", args)


def _unscaled(editor: Editor, value: Ref) -> tuple[Ref, float]:
    scale = 1.0
    while (step := editor.maker(value, "mul.Tensor", "div.Tensor")) and isinstance(step.args["other"], float):
        if step.args["other"] <= 0:
            break
        value, scale = step.args["self"], scale * step.args["other"] ** (1 if step.op == "mul.Tensor" else -1)
    return value, scale
