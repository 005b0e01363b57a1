"""The four kinds of teacher, by what can stand in for its data."""

from dataclasses import dataclass, replace

from stillhouse.stand_ins.inversion import Style
from stillhouse.stand_ins.relevance import Fitness


@dataclass(frozen=True)
class Kind:
    """`styles` are those that the long rounds for training take in turn, with `long_share` of the work.

    Where images are `few`, the student learns from varied views of them, which the teacher answers once.
    """

    name: str
    few: bool
    styles: tuple[Style, ...] = ()
    long_share: float = 0.0
    recentred: bool = False


# The user's images are like the teacher's data. Long rounds serve only the classes that they lack.
REAL = Kind("real", few=True, styles=("fine",), long_share=0.1)
# Arbitrary images are like it, so there are as many as the run can use.
NEAR = Kind("near", few=False)
# They are far from its batch-norm statistics, or it finds them dull: the usual case after fine-tuning.
FAR = Kind("far", few=True, styles=("fine", "coarse"), long_share=0.65, recentred=True)
# It has no statistics to say, and more images of its own making add little.
BLIND = Kind("blind", few=True, styles=("coarse",), long_share=0.25)


def kind_of(has_real_images: bool, fitness: Fitness | None, recentre: bool, long_rounds: bool) -> Kind:
    """`fitness` is that of arbitrary images. A run without `long_rounds` makes its images in another way."""
    kind = REAL if has_real_images else NEAR if fitness == "good" else FAR if fitness else BLIND
    kind = kind if long_rounds else replace(kind, few=False, styles=(), long_share=0.0)
    return kind if recentre else replace(kind, recentred=False)
