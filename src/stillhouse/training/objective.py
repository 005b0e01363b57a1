"""The student with its loss: the one module that ranks keep in step."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stillhouse.carving.rescaling import rescaled
from stillhouse.graph.landmarks import pooled_features
from stillhouse.graph.network import Network
from stillhouse.graph.structure import Graph
from stillhouse.models.classifier import Classifier, top_class
from stillhouse.settings import Recipe
from stillhouse.training import losses
from stillhouse.training.features import FeatureMapping, feature_pairs, pooled
from stillhouse.training.teacher import Teacher

_EARLY_STAGES = 1 / 3
_POOLED = 0.0
_MODE = "both"


class Objective(nn.Module):
    def __init__(
        self, student: Network, graph: Graph, teacher: Teacher, recipe: Recipe, sample: Tensor, size=None
    ) -> None:
        """`sample` holds a few images, on which the feature mappings get their first values."""
        super().__init__()
        self.student, self.recipe, self.multi_label = student, recipe, teacher.description.multi_label
        self.teacher = self.guide = teacher
        if size and _MODE != "pooled":
            self.guide = Teacher(Classifier(rescaled(teacher.original, size), teacher.description), teacher.hardware)
        self.pairs = feature_pairs(graph, self.guide.graph, recipe.features == "stages") if recipe.beta else []
        if size and _MODE == "pooled":
            self.pairs = [(pooled_features(graph), pooled_features(teacher.graph))]
        self.embedding = pooled_features(graph)
        self.student_taps = [self.embedding, *(ours for ours, _ in self.pairs)]
        self.teacher_taps = [theirs for _, theirs in self.pairs]
        self.mappings = nn.ModuleDict()
        with torch.no_grad():
            ours, theirs = student.tapped(sample, self.student_taps)[1], self.ask(sample)[1]
            for index, (our_name, their_name) in enumerate(self.pairs):
                if recipe.features == "last" or ours[our_name].shape != theirs[their_name].shape:
                    self.mappings[str(index)] = FeatureMapping(ours[our_name], theirs[their_name])

    def ask(self, images: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The teacher's logits and features."""
        taught, features = self.guide.answer(images, self.teacher_taps)
        if self.guide is not self.teacher and _MODE == "both":
            taught = self.teacher.answer(images)[0]
        return taught, features

    def embed(self, images: Tensor) -> Tensor:
        """Φ: what the student's classifier reads."""
        return pooled(self.student.tapped(images, [self.embedding])[1][self.embedding])

    def forward(
        self, images: Tensor, labels: Tensor, taught: Tensor, features: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The loss and the student's logits. `taught` and `features` are the teacher's."""
        recipe = self.recipe
        logits, own_features = self.student.tapped(images, self.student_taps)
        logits = logits.float()
        if recipe.distil_loss == "kl":
            loss = losses.softened_kl(logits, taught, recipe.tau, self.multi_label)
        elif recipe.distil_loss == "ce":
            loss = losses.soft_cross_entropy(logits, taught, self.multi_label)
        else:
            loss = F.mse_loss(logits, taught)
        if recipe.label_weight:
            loss = loss + recipe.label_weight * losses.label_cross_entropy(logits, labels, self.multi_label)
        if recipe.focal_weight:
            # Of the image as the student sees it: augmentation may have changed its class.
            pseudo_labels = taught > 0 if self.multi_label else top_class(taught)
            loss = loss + recipe.focal_weight * losses.focal(logits, pseudo_labels, recipe.gamma, self.multi_label)
        for index, (our_name, their_name) in enumerate(self.pairs):
            ours, theirs = own_features[our_name], features[their_name]
            if str(index) in self.mappings:
                ours, theirs = self.mappings[str(index)](ours, theirs)
            error = F.mse_loss if recipe.features == "last" else losses.relative_error
            weight = 1.0 if index == len(self.pairs) - 1 else _EARLY_STAGES
            loss = loss + recipe.beta * weight * error(ours.float(), theirs.float())
        if _POOLED:
            loss = loss + _POOLED * losses.logit_error(logits, taught, self.multi_label)
        return loss, logits
