"""How each of a graph's operators is spelt in ONNX.

PyTorch's exporter takes seconds for a graph, and a run times dozens. These take milliseconds, and choose the forms that
ONNX Runtime runs fastest. Each takes the writer, the node's result, and the arguments of the ATen operator.
"""

from collections.abc import Callable

from stillhouse.graph.structure import Node, Ref
from stillhouse.runtime.spellings import arithmetic, arranging, layers, shrinking
from stillhouse.runtime.writer import Writer

SPELLINGS: dict[str, Callable[..., str]] = (
    arithmetic.SPELLINGS | arranging.SPELLINGS | layers.SPELLINGS | shrinking.SPELLINGS
)


def spelt(writer: Writer, node: Node) -> str:
    """The ONNX name of the node's result."""
    return SPELLINGS[node.op](writer, Ref(node.name), **node.args)
