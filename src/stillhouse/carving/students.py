"""A student, and the rules for one whose architecture the user names."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import log
from typing import Any

from torch import Tensor

from stillhouse.carving import sharing
from stillhouse.errors import InputError
from stillhouse.graph.cost import count_macs
from stillhouse.graph.structure import Graph
from stillhouse.runtime.int8 import Int8
from stillhouse.stand_ins.statistics import remembered_inputs


@dataclass(frozen=True)
class Traits:
    """What was done to a student, as far as it tells how much stand-ins flatter it.

    `reshaped` and `fitted` are the logarithms of how many times fewer MACs the cuts leave: those that keep the weights,
    and the others, whose `price` is the planner's. `trained` adds up how far each training moved it, from 0 to 1.
    `before` is the judge's signal `moved` from before its last training. For a student that was carved from taught
    weights, `taught` is the logarithm of how many times lower the teaching made that signal.
    """

    reshaped: float = 0.0
    fitted: float = 0.0
    price: float = 0.0
    trained: float = 0.0
    before: float = 0.0
    taught: float = 0.0

    @property
    def has_whole_layers(self) -> bool:
        return self.fitted < 1e-9


@dataclass(frozen=True)
class Student:
    """`shared` tensors stay fixed. A carved one has the record of its cuts in `plan`, and them in words in `cuts`.

    `kept` is as in a draft. With `int8`, its file runs those layers in eight bits. A `blank` one has random weights.
    """

    graph: Graph
    shared: list[str]
    plan: dict[str, Any] | None = None
    cuts: list[str] = field(default_factory=list)
    kept: dict[str, tuple[int, Tensor]] = field(default_factory=dict)
    int8: Int8 | None = None
    traits: Traits = field(default_factory=Traits)
    blank: bool = False


def is_blank(student: Graph) -> bool:
    """Whether none of its batch norms has seen an image."""
    return not any(each.mean.any() for each in remembered_inputs(student))


def named_student(student: Graph, teacher: Graph, share: Sequence[str], must_share: bool, trained: bool) -> Student:
    """A `trained` student keeps its own weights: once batch norm is folded in, a namesake is no longer a match."""
    shared = sharing.wanted(teacher, share, must_share)
    if not share:
        shared = sharing.whole_layers(shared, student, teacher)
    else:
        # A pattern may well name layers that a shallower student lacks.
        misfits = shared - sharing.same_shape(student, teacher)
        shared -= misfits
        if faults := misfits & student.tensors.keys() if shared else misfits:
            raise InputError(f"--share names {min(faults)}, and the student has no tensor of that name and shape")
    sharing.check(shared, student, must_share)
    graph = sharing.start_from_teacher(student, teacher, shared if trained else None)
    traits = Traits(fitted=max(log(count_macs(teacher) / max(count_macs(graph), 1)), 0.0))
    return Student(graph, sorted(shared), traits=traits, blank=not trained)
