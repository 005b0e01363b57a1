"""A model's likeliest classes for each image."""

from dataclasses import dataclass

from stillhouse.assessment.inference import Model, likeliest, logits_in_batches
from stillhouse.images.files import PictureSet
from stillhouse.progress import Progress


@dataclass(frozen=True)
class Guess:
    label: str
    index: int
    probability: float


@dataclass(frozen=True)
class Prediction:
    """The likeliest class, and in `top` the likeliest few. `image` is a path or, without one, a place in the set."""

    image: str
    label: str
    index: int
    probability: float
    top: list[Guess]


def classify(model: Model, pictures: PictureSet, top: int, progress: Progress) -> list[Prediction]:
    names, predictions = model.description.class_names, []
    for images, (logits,) in logits_in_batches([model], pictures, progress, "classifying"):
        best = likeliest(logits, top)
        probabilities = model.description.probabilities(logits).gather(1, best)
        for image, indices, values in zip(images, best.tolist(), probabilities.tolist(), strict=True):
            guesses = [Guess(names[i], i, round(value, 6)) for i, value in zip(indices, values, strict=True)]
            first = guesses[0]
            predictions.append(Prediction(pictures.name(image), first.label, first.index, first.probability, guesses))
    return predictions
