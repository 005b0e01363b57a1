"""The images that judge a student. No student is fitted to them or trained on them."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from stillhouse.selection.copies import first_of_each, scenes

Source = Literal["check-images", "held-out-images", "synthesized"]

# Fewer real images than this show less than made-up ones do.
FEWEST_HELD_OUT = 6
_SHARE, _MOST_HELD_OUT = 1 / 3, 200


@dataclass(frozen=True)
class HeldOut:
    """`images` are bytes, each of another scene. They stand for `given` images, copies included.

    Check images have `with_copies`: all that were read, but for exact copies.
    """

    source: Source
    images: Tensor
    given: int
    with_copies: Tensor | None = None

    def first(self, count: int) -> "HeldOut":
        return replace(self, images=self.images[:count])


@dataclass(frozen=True)
class Split:
    """Places among the user's images. Copies of one that `judges` are in neither list."""

    learned: list[int]
    judges: list[int]


def split(images: Tensor, classes: Tensor) -> Split:
    """Sets aside a third of the scenes, in each class that has two or more. `images` come in a random order."""
    scene = scenes(images)
    firsts = first_of_each(scene)
    share = min(_SHARE, _MOST_HELD_OUT / len(firsts))
    members = [firsts[classes[firsts] == each] for each in classes[firsts].unique()]
    alone = torch.cat([firsts[:0], *(each for each in members if len(each) == 1)])
    chosen = [each[: max(round(share * len(each)), 1)] for each in members if len(each) > 1]
    # With about as many classes as images, most are alone in theirs.
    judges = torch.cat([*chosen, alone[: int(share * len(alone)) if len(alone) > len(firsts) / 4 else 0]])
    judges = judges.sort().values[:_MOST_HELD_OUT]
    if len(judges) < FEWEST_HELD_OUT:
        return Split(list(range(len(images))), [])
    return Split((~torch.isin(scene, scene[judges])).nonzero()[:, 0].tolist(), judges.tolist())


def apart_from(images: Tensor, held_out: HeldOut) -> Split:
    """Where other images judge, all of the user's are learned, but for near copies of those."""
    judging = held_out.images if held_out.with_copies is None else held_out.with_copies
    scene, count = scenes(torch.cat([judging, images])), len(judging)
    return Split((~torch.isin(scene[count:], scene[:count])).nonzero()[:, 0].tolist(), [])
