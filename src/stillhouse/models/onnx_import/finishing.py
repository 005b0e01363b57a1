"""From the literal record of a file on one image, to a graph like that of a traced module."""

from dataclasses import replace

from stillhouse.graph.network import value_shapes
from stillhouse.graph.operators import LAYERS
from stillhouse.graph.structure import Graph
from stillhouse.models.onnx_import import fusing, simplifying
from stillhouse.models.onnx_import.batching import for_any_batch
from stillhouse.models.onnx_import.editing import Editor


def finished(graph: Graph) -> Graph:
    editor = Editor(graph, {name: tuple(shape) for name, shape in value_shapes(graph).items()})
    for rule in (
        simplifying.drop_idle_clamp,
        simplifying.select_in_place,
        simplifying.merge_movements,
        simplifying.transpose_in_place,
        simplifying.select_before_transposing,
        fusing.attention,
        simplifying.merge_movements,
        simplifying.keep_channels_first,
        simplifying.merge_movements,
        fusing.layer_norm,
        fusing.group_norm,
        fusing.activations(),  # Before the layer absorbs a hard sigmoid's slope,
        fusing.absorb_affine,
        fusing.activations(),  # and after it has absorbed a quantiser's scale.
        simplifying.merge_movements,
        for_any_batch,
        simplifying.merge_movements,
    ):
        editor.apply(rule)
    return replace(editor.graph, learned=_learned(editor.graph))


def _learned(graph: Graph) -> frozenset[str]:
    """A file does not say. Take weights, biases, and the tokens, embeddings and gains after the first layer."""
    learned: set[str | None] = set()
    is_past_preprocessing = False
    for node in graph.nodes:
        is_past_preprocessing |= node.op in LAYERS
        learned |= {node.ref("weight"), node.ref("bias")}
        if is_past_preprocessing and node.op in ("add.Tensor", "mul.Tensor", "repeat", "scaled_dot_product_attention"):
            learned.update(node.inputs)
    floats = {name: tensor for name, tensor in graph.tensors.items() if name in learned and tensor.is_floating_point()}
    return frozenset(name for name, tensor in floats.items() if tensor.isfinite().all())
