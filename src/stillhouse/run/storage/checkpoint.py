"""Opens a checkpoint, which may hold the stages' own values and no other object."""

from typing import Any

import torch

from stillhouse.carving.students import Student, Traits
from stillhouse.errors import InputError
from stillhouse.graph.structure import Graph, Node, PerImage, Ref
from stillhouse.images.bank import Bank
from stillhouse.run.forecast import Learned
from stillhouse.run.gather import Survey
from stillhouse.run.prepare import Made
from stillhouse.run.schedule import Schedule
from stillhouse.run.search import Position, Start
from stillhouse.run.storage.folder import RunFolder
from stillhouse.run.train import Task
from stillhouse.runtime.int8 import Int8
from stillhouse.selection.candidates import Candidate
from stillhouse.selection.estimate import Estimate, Loss
from stillhouse.selection.held_out import Split
from stillhouse.selection.pool import Entries
from stillhouse.stand_ins.kinds import Kind
from stillhouse.training.budget import Stint
from stillhouse.training.loop import History

# Raise it when a release changes what a checkpoint holds. Those of 0.1 have no number.
CHECKPOINT_FORMAT = 4

_VALUES: list[Any] = [Schedule, Survey, Split, Kind, Made, Bank, Entries, Candidate, Estimate, Loss, Student, Traits]
_VALUES += [Int8, Position, Start, Learned, Task, Stint, History, Graph, Node, Ref, PerImage, frozenset]


def load_checkpoint(folder: RunFolder) -> dict[str, Any] | None:
    """Of another release's, whose classes are gone, nothing is read but that it has no format of ours."""
    if (path := folder.checkpoint_file()) is None:
        return None
    try:
        with torch.serialization.safe_globals(_VALUES):
            unknown = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            if unknown and all(name.startswith("stillhouse.") for name in unknown):
                return {"format": None}
            return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:
        raise InputError(f"the checkpoint {path} is damaged: move it away to start this run afresh") from error
