"""The real images that a student is measured on, and never trained on."""

import copy
import math
from itertools import islice

import torch
from scipy.special import betaincinv

from stillhouse.errors import InputError
from stillhouse.images.files import Images
from stillhouse.models.classifier import Description
from stillhouse.selection.copies import first_of_each, scenes
from stillhouse.selection.estimate import Figure
from stillhouse.selection.held_out import HeldOut
from stillhouse.stand_ins.own_images import OwnImages, digest

# The chance that the truth lies under the low end, and that it lies over the high end.
_RISK = 0.05
_MOST_IMAGES, _MOST_BYTES, _COMPARED_AT_ONCE = 2000, 512 << 20, 1000
# A promised agreement is tested at four fifths of that risk until a candidate fails, and then at the last fifth.
PROMISE_LOOKS = 1.25, 5.0


def exact_figure(agreeing: int, images: int, looks: float = 1) -> Figure:
    """Clopper and Pearson's interval, wide enough to hold for the best of `looks` students."""
    low = betaincinv(agreeing, images - agreeing + 1, _RISK / looks) if agreeing else 0.0
    high = betaincinv(agreeing + 1, images - agreeing, 1 - _RISK) if agreeing < images else 1.0
    return Figure(round(100 * agreeing / images, 1), math.floor(1000 * low) / 10, math.ceil(1000 * high) / 10)


def read_check_images(source: Images, description: Description, own: OwnImages, agreement: float | None) -> HeldOut:
    """One image of each scene. Of a very large set, a random sample."""
    pictures = OwnImages([source], description)
    most = min(_MOST_IMAGES, _MOST_BYTES // math.prod(description.input_shape))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        found = {digest(image): image for image in islice(pictures.shuffled(), most)}
        trained_on = list(islice(copy.copy(own).shuffled(), min(_COMPARED_AT_ONCE, most)))
    if twice := len(found.keys() & set(map(digest, trained_on))):
        raise InputError(f"{twice} of the --check-images are in --images too: a check needs images not trained on")
    own.forbidden = set(found)
    if pictures.unreadable:
        raise InputError(f"{pictures.unreadable} of the --check-images cannot be read: take them out, or mend them")
    every = torch.stack(list(found.values()))
    images = every[first_of_each(scenes(every))]
    if agreement and exact_figure(len(images), len(images), PROMISE_LOOKS[0]).low < agreement:
        needed = (
            math.ceil(math.log(_RISK / PROMISE_LOOKS[0]) / math.log(math.ceil(10 * agreement) / 1000))
            if agreement <= 99.9
            else "more than 3,000"
        )
        raise InputError(
            f"{len(images)} check images of different scenes are too few to show --target-agreement {agreement:g}: "
            f"even a student that agrees on all needs {needed}"
        )
    return HeldOut("check-images", images, pictures.used, every)
