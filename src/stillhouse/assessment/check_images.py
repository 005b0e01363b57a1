"""The real images that a student is measured on, and never trained on."""

import copy
import math
from itertools import islice

import torch
from scipy.special import betaincinv
from torch import Tensor

from stillhouse.assessment.estimate import Figure
from stillhouse.errors import InputError
from stillhouse.images.files import Images
from stillhouse.models.classifier import Description
from stillhouse.stand_ins.own_images import OwnImages, digest

# The chance that the truth lies under the low end, and that it lies over the high end.
_RISK = 0.05
_MOST_IMAGES, _MOST_BYTES, _COMPARED_AT_ONCE = 2000, 512 << 20, 1000
# With a target, the risk is split: four fifths for the ladder of candidates, and one fifth for the trained student.
LADDER_LOOKS, TRAINED_LOOKS = 1.25, 5.0


def exact_figure(agreeing: int, images: int, looks: float = 1) -> Figure:
    """Clopper and Pearson's interval, wide enough to hold for the best of `looks` students."""
    low = betaincinv(agreeing, images - agreeing + 1, _RISK / looks) if agreeing else 0.0
    high = betaincinv(agreeing + 1, images - agreeing, 1 - _RISK) if agreeing < images else 1.0
    return Figure(round(100 * agreeing / images, 1), math.floor(1000 * low) / 10, math.ceil(1000 * high) / 10)


def read_check_images(source: Images, description: Description, own: OwnImages, agreement: float | None) -> Tensor:
    """Different images, in bytes. Of a very large set, a random sample."""
    pictures = OwnImages([source], description)
    most = min(_MOST_IMAGES, _MOST_BYTES // math.prod(description.input_shape))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        found = {digest(image): image for image in islice(pictures.shuffled(), most)}
        trained_on = islice(copy.copy(own).shuffled(), _COMPARED_AT_ONCE)
        if twice := len(found.keys() & set(map(digest, trained_on))):
            raise InputError(f"{twice} of the --check-images are in --images too: a check needs images not trained on")
    own.forbidden = set(found)
    if pictures.unreadable:
        raise InputError(f"{pictures.unreadable} of the --check-images cannot be read: take them out, or mend them")
    if agreement and exact_figure(len(found), len(found), LADDER_LOOKS).low < agreement:
        needed = (
            math.ceil(math.log(_RISK / LADDER_LOOKS) / math.log(math.ceil(10 * agreement) / 1000))
            if agreement <= 99.9
            else "more than 3,000"
        )
        raise InputError(
            f"{len(found)} different check images are too few to show --target-agreement {agreement:g}: even a student "
            f"that agrees on all needs {needed}"
        )
    return torch.stack(list(found.values()))
