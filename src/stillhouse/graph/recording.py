"""Records the operators that one forward pass applies to its input.

In inference mode a dispatch mode sees whole operators such as `conv2d` and `layer_norm`. Whatever does not depend on
the input is simply computed, and reaches the record as a constant.
"""

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from stillhouse.errors import InputError
from stillhouse.graph.operators import OPERATORS
from stillhouse.graph.structure import INPUT, Node, Ref, leaves, map_leaves

aten = torch.ops.aten

_UNCHANGED = {"contiguous", "clone", "detach", "alias", "dropout", "feature_dropout", "alpha_dropout", "resolve_conj"}
_CASTS = {"to", "_to_copy", "type_as"}
_RESHAPES = {"view", "_unsafe_view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
_SHAPED_LIKE = {f"{fill}_like" for fill in ("zeros", "ones", "full", "empty")} | {
    f"new_{fill}" for fill in ("zeros", "ones", "full", "empty")
}


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    stride, padding, dilation, transposed, _, groups = rest[:6]
    if transposed or x.ndim != 4:
        return NotImplemented
    return aten.conv2d(x, weight, bias, stride, padding, dilation, groups)


def _index(x: Tensor, indices: list[Tensor | None]) -> Tensor:
    *skipped, chosen = indices
    if chosen is None or chosen.ndim != 1 or chosen.dtype == torch.bool or any(i is not None for i in skipped):
        return NotImplemented
    return x.index_select(len(skipped), chosen % x.shape[len(skipped)])


def _adaptive_max_pool(x: Tensor, size: list[int]) -> tuple[Tensor, Tensor]:
    windows = [whole // parts for whole, parts in zip(x.shape[-2:], size, strict=True)]
    return aten.max_pool2d(x, windows), torch.empty(0)


def _split(x: Tensor, sizes: list[int], dim: int = 0) -> list[Tensor]:
    return [aten.slice(x, dim, end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _split_evenly(x: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    return [aten.slice(x, dim, start, start + size) for start in range(0, x.shape[dim], size)]


def _transpose(x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return x.permute(order)


def _top(x: Tensor, count: int, dim: int = -1, largest: bool = True, _: bool = True) -> tuple[Tensor, Tensor]:
    indices = aten.slice(aten.argsort.default(x, dim, largest), dim, 0, count)
    return x.gather(dim, indices), indices


# Where PyTorch's own decomposition would hide the structure that carving looks for.
_SPELLINGS: dict[OpOverload, Callable[..., Any]] = {
    aten.convolution.default: _convolution,
    aten._convolution.default: _convolution,
    aten.transpose.int: _transpose,
    aten.index.Tensor: _index,
    aten.topk.default: _top,
    aten.adaptive_max_pool2d.default: _adaptive_max_pool,
    aten.split_with_sizes.default: _split,
    aten.split.Tensor: _split_evenly,
    aten.unbind.int: lambda x, dim=0: [x.select(dim, index) for index in range(x.shape[dim])],
    aten.stack.default: lambda parts, dim=0: torch.cat([part.unsqueeze(dim) for part in parts], dim),
    aten.mm.default: aten.matmul,
    aten.bmm.default: aten.matmul,
    aten.addmm.default: lambda bias, x, weight, beta=1, alpha=1: aten.linear(x, alpha * weight.T, beta * bias),
    aten._softmax.default: lambda x, dim, _: aten.softmax(x, dim),
    aten._log_softmax.default: lambda x, dim, _: aten.log_softmax(x, dim),
    aten.constant_pad_nd.default: lambda x, pad, value=0: aten.pad(x, pad, "constant", float(value)),
    aten.max.default: lambda x: x.amax(list(range(x.ndim))),
    aten.min.default: lambda x: x.amin(list(range(x.ndim))),
    aten.max.dim: lambda x, dim, keepdim=False: (x.amax(dim, keepdim), torch.empty(0)),
    aten.min.dim: lambda x, dim, keepdim=False: (x.amin(dim, keepdim), torch.empty(0)),
    aten.std.correction: lambda *args, **kwargs: aten.var.correction(*args, **kwargs).sqrt(),
}


def unsupported(operator: str) -> InputError:
    return InputError(f"the model uses the operator {operator}, which is not supported")


class Recording(TorchDispatchMode):
    """`nodes` refer to each other by name, and hold constants as tensors. `origins` says what each was made from.

    Results are held weakly, so recording takes no more memory than running. An operator that is not on the fixed list
    is recorded too: it does no harm unless the chosen output needs it.
    """

    def __init__(self, named: Mapping[str, Tensor], image: Tensor) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.origins = WeakIdKeyDictionary({tensor: name for name, tensor in named.items()})
        self.results = WeakIdKeyDictionary({image: INPUT})
        self._windows = WeakIdKeyDictionary()

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in leaves([args, list(kwargs.values())]) if isinstance(leaf, Tensor)]
        packet = func.overloadpacket.__name__
        if packet in _SHAPED_LIKE or not any(tensor in self.results for tensor in tensors):
            return self._constant(func(*args, **kwargs), tensors)
        if packet == "type_as" and args[0] not in self.results:
            return self._constant(func(*args, **kwargs), tensors)
        if packet in ("item", "_local_scalar_dense", "is_nonzero", "equal"):
            raise InputError("the model branches on the values in an image, so it has no fixed graph")
        if packet.rstrip("_") in _UNCHANGED or packet in _CASTS:
            return self._pass_through(func(*args, **kwargs), args[0], fresh=packet == "clone")
        if packet.rstrip("_") in _RESHAPES:
            source = self._argument(args[0])
            result = func(*args, **kwargs)
            return self._add("reshape", {"self": source, "shape": list(result.shape)}, result)
        if packet.endswith("_") and not packet.endswith("__"):
            return self._in_place(func, args, kwargs)
        if packet == "matmul" and args[1] not in self.results and args[1].ndim == 2:
            with self:
                return aten.linear(args[0], args[1].T)
        name = func.name().removeprefix("aten::")
        if name in OPERATORS:
            return self._record(name, func, args, kwargs)
        with self:
            result = _SPELLINGS[func](*args, **kwargs) if func in _SPELLINGS else func.decompose(*args, **kwargs)
            if result is NotImplemented and func in decomposition_table:
                result = decomposition_table[func](*args, **kwargs)
        if result is NotImplemented:
            result = func(*args, **kwargs)
            for part in leaves(result):
                if not isinstance(part, Tensor):
                    raise unsupported(func.name())
                self._add(func.name(), {"inputs": [self._argument(t) for t in tensors if t in self.results]}, part)
        return result

    def _record(self, name: str, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Tensor:
        schema = func._schema.arguments
        given = {a.name: a.default_value for a in schema if a.has_default_value()}
        given |= {argument.name: value for argument, value in zip(schema, args, strict=False)} | kwargs
        result = self._add(name, {k: map_leaves(v, self._argument) for k, v in given.items()}, func(*args, **kwargs))
        if name in ("select.int", "slice.Tensor"):
            self._windows[result] = args[0], self.nodes[-1]
        return result

    def _argument(self, leaf: Any) -> Any:
        return Ref(self.results[leaf]) if isinstance(leaf, Tensor) and leaf in self.results else leaf

    def _add(self, op: str, args: dict[str, Any], result: Tensor) -> Tensor:
        self.nodes.append(Node(f"{op.partition('.')[0]}:{len(self.nodes)}", op, args))
        self.results[result] = self.nodes[-1].name
        return result

    def _constant(self, result: Any, sources: list[Tensor]) -> Any:
        origin = next((self.origins[source] for source in sources if source in self.origins), None)
        for leaf in leaves(result):
            if origin and isinstance(leaf, Tensor):
                self.origins.setdefault(leaf, origin)
        return result

    def _pass_through(self, result: Tensor, source: Tensor, fresh: bool) -> Tensor:
        if result.dtype != source.dtype and not (result.is_floating_point() and source.is_floating_point()):
            dtype = torch.float32 if result.is_floating_point() else result.dtype
            return self._add("to.dtype", {"self": self._argument(source), "dtype": dtype}, result)
        self.results[result] = self.results[source]
        if source in self._windows and not fresh:
            self._windows[result] = self._windows[source]
        return result

    def _in_place(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Record the pure form, and let the changed tensor, and any that it is a window on, stand for the result."""
        target, packet = args[0], func.overloadpacket.__name__[:-1]
        with self:
            result = args[1].expand(target.shape) if packet == "copy" else getattr(aten, packet)(*args, **kwargs)
        source = self._argument(result)
        target.copy_(result)
        changed = target
        if isinstance(source, Ref):
            self.results[target] = source.name
        while changed in self._windows:
            changed, window = self._windows[changed]
            scatter = window.op.partition(".")[0] + "_scatter"
            self._add(scatter, window.args | {"self": self._argument(changed), "src": source}, changed)
            source = self._argument(changed)
        return target
