"""The teacher's tensors that the student keeps fixed."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from stillhouse.errors import InputError
from stillhouse.graph.landmarks import layer_tensors
from stillhouse.graph.structure import Graph


def stem(graph: Graph) -> set[str]:
    return layer_tensors(graph, graph.layers()[0])


def matching(graph: Graph, patterns: Sequence[str]) -> set[str]:
    """A pattern is a tensor's name, a module's name, or either with wildcards."""
    chosen: set[str] = set()
    for pattern in (pattern for pattern in patterns if pattern != "none"):
        found = {name for name in graph.tensors if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not found:
            examples = ", ".join(graph.label(layer) for layer in (graph.layers()[0], graph.layers()[-1]))
            raise InputError(
                f"--share {pattern!r} matches none of the teacher's tensors. Its layers include {examples}"
            )
        chosen |= found
    return chosen


def same_shape(student: Graph, teacher: Graph) -> set[str]:
    """The student's tensors that have a namesake of their shape in the teacher."""
    return {
        n for n, tensor in student.tensors.items() if n in teacher.tensors and teacher.tensors[n].shape == tensor.shape
    }


def whole_layers(names: set[str], student: Graph, teacher: Graph) -> set[str]:
    """Those of `names` whose layers kept their shapes. A bias is no use fixed where its weights changed."""
    fitting = same_shape(student, teacher)
    layers = (layer_tensors(teacher, layer) for layer in teacher.layers())
    return {name for tensors in layers if tensors <= fitting for name in tensors & names}


def start_from_teacher(student: Graph, teacher: Graph, only: set[str] | None) -> Graph:
    """Stored constants without a name of their own, such as the normalisation, are each model's own affair."""
    named = {name for name in same_shape(student, teacher) if not name.startswith("constant")}
    return student.edited(tensors={name: teacher.tensors[name] for name in (named if only is None else only)})


def wanted(teacher: Graph, patterns: Sequence[str], must_share: bool) -> set[str]:
    if patterns:
        return matching(teacher, patterns)
    return stem(teacher) if must_share else set()


def check(shared: set[str], graph: Graph, must_share: bool) -> None:
    if graph.learned <= shared:
        raise InputError("--share takes in every weight, which leaves the student nothing to learn")
    if must_share and not shared & graph.learned:
        raise InputError("--method balanced must share part of the teacher's weights: name some that fit with --share")
