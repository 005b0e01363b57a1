"""Opens a checkpoint, which may hold the stages' own values and no other object."""

from typing import Any

import torch

from stillhouse.carving.students import Student
from stillhouse.errors import InputError
from stillhouse.graph.structure import Graph, Node, PerImage, Ref
from stillhouse.images.bank import Bank
from stillhouse.run.prepare import Gathered, StandIns
from stillhouse.run.propose import Proposal, Tried
from stillhouse.run.schedule import Schedule
from stillhouse.run.storage.folder import RunFolder
from stillhouse.run.train import Trained
from stillhouse.runtime.int8 import Int8
from stillhouse.stand_ins.balancing import ClassCounts
from stillhouse.stand_ins.held_out import HeldOut
from stillhouse.stand_ins.recentring import Recentring
from stillhouse.stand_ins.sampler import Sampler
from stillhouse.training.loop import History

# Raise it when a release changes what a checkpoint holds. Those of 0.1 have no number.
CHECKPOINT_FORMAT = 2

_VALUES: list[Any] = [Gathered, StandIns, Schedule, Sampler, Bank, ClassCounts, HeldOut, Recentring]
_VALUES += [Proposal, Tried, Student, Int8, Trained, History]
_GRAPHS: list[Any] = [Graph, Node, Ref, PerImage, frozenset]


def load_checkpoint(folder: RunFolder) -> dict[str, Any] | None:
    if (path := folder.checkpoint_file()) is None:
        return None
    try:
        with torch.serialization.safe_globals(_VALUES + _GRAPHS):
            return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:
        raise InputError(f"the checkpoint {path} is damaged: move it away to start this run afresh") from error
