"""The student that a run starts from, and the rules for one whose architecture the user names."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx
from torch import Tensor

from stillhouse.carving import sharing
from stillhouse.carving.carver import guide_for
from stillhouse.cuts.rescale import at_size_of
from stillhouse.errors import InputError
from stillhouse.graph.structure import Graph
from stillhouse.runtime.int8 import Int8
from stillhouse.runtime.onnx_file import graph_to_onnx
from stillhouse.stand_ins.held_out import Errors, Judge
from stillhouse.stand_ins.statistics import remembered_inputs


@dataclass(frozen=True)
class Student:
    """`shared` tensors stay fixed. A carved one has the record of its cuts in `plan`, and them in words in `cuts`.

    `kept` is as in a draft. With `int8`, its file runs those layers in eight bits. A `trained` one came with weights.
    """

    graph: Graph
    shared: list[str]
    plan: dict[str, Any] | None = None
    cuts: list[str] = field(default_factory=list)
    kept: dict[str, tuple[int, Tensor]] = field(default_factory=dict)
    int8: Int8 | None = None
    trained: bool = True

    def file(self) -> onnx.ModelProto:
        return graph_to_onnx(self.graph, int8=self.int8)

    def errors(self, judge: Judge) -> Errors:
        return judge.errors(self.graph, self.int8, self.guide(judge.teacher.graph))

    def guide(self, teacher: Graph) -> Graph | None:
        """The teacher with this student's image size and tokens, where they differ from its own."""
        if self.plan:
            return guide_for(self.plan, teacher)
        smaller = at_size_of(self.graph, teacher)
        return None if smaller is teacher else smaller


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
    return Student(graph, sorted(shared), trained=trained)
