"""The student with its loss: the one module that ranks keep in step."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stillhouse.graph.landmarks import pooled_features
from stillhouse.graph.network import Network
from stillhouse.graph.structure import Graph
from stillhouse.models.classifier import top_class
from stillhouse.models.logits import centred, label_cross_entropy, logit_error
from stillhouse.settings.options import LossOptions
from stillhouse.stand_ins.recentring import Kept
from stillhouse.stand_ins.teacher import Teacher
from stillhouse.training import losses
from stillhouse.training.features import FeatureMapping, feature_error, feature_pairs, on_grid_of, pooled

_EARLY_STAGES = 0.6


class Objective(nn.Module):
    def __init__(
        self,
        student: Network,
        graph: Graph,
        teacher: Teacher,
        options: LossOptions,
        sample: Tensor,
        kept: Kept | None = None,
    ) -> None:
        """`sample` holds a few images, on which the feature mappings get their first values.

        `kept` says which of the teacher's channels a thinned student has.
        """
        super().__init__()
        self.student, self.options, self.multi_label = student, options, teacher.description.multi_label
        self.teacher = teacher
        self.pairs = feature_pairs(graph, teacher.graph, options.features) if options.beta else []
        self.channels = (kept or {}).get(pooled_features(graph)) if options.features == "pooled" else None
        self.embedding = pooled_features(graph)
        self.student_taps = [ours for ours, _ in self.pairs]
        self.teacher_taps = [theirs for _, theirs in self.pairs]
        with torch.no_grad(), teacher.hardware.autocast():
            # As in training, or rounding would count as an error, and fresh batch norms would give another scale.
            logits, ours = student.train().tapped(sample, self.student_taps)
            taught, theirs = self.ask(sample)
        self.starting_error = float(logit_error(logits.float(), taught, self.multi_label))
        self.mappings = nn.ModuleDict()
        for index, (our_name, their_name) in enumerate(self.pairs):
            target = self._target(ours[our_name], theirs[their_name])
            if options.features == "last" or ours[our_name].shape != target.shape:
                self.mappings[str(index)] = FeatureMapping(ours[our_name], target)

    def ask(self, images: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The teacher's logits and features."""
        return self.teacher.answer(images, self.teacher_taps)

    def _target(self, ours: Tensor, theirs: Tensor) -> Tensor:
        if self.channels:
            theirs = theirs.index_select(self.channels[0], self.channels[1].to(theirs.device))
        return on_grid_of(ours, theirs)

    def embed(self, images: Tensor) -> Tensor:
        """Φ: what the student's classifier reads."""
        return pooled(self.student.tapped(images, [self.embedding])[1][self.embedding])

    def forward(
        self, images: Tensor, labels: Tensor, taught: Tensor, features: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The loss and the student's logits. `taught` and `features` are the teacher's."""
        options = self.options
        logits, own_features = self.student.tapped(images, self.student_taps)
        logits = logits.float()
        if options.distil_loss == "kl":
            loss = losses.softened_kl(logits, taught, options.tau, self.multi_label)
        elif options.distil_loss == "ce":
            loss = losses.soft_cross_entropy(logits, taught, self.multi_label)
        elif options.distil_loss == "relative":
            loss = feature_error(centred(logits, self.multi_label), centred(taught, self.multi_label))
        else:
            loss = F.mse_loss(logits, taught)
        if options.label_weight:
            loss = loss + options.label_weight * label_cross_entropy(logits, labels, self.multi_label)
        if options.focal_weight:
            # Of the image as the student sees it: augmentation may have changed its class.
            pseudo_labels = taught > 0 if self.multi_label else top_class(taught)
            loss = loss + options.focal_weight * losses.focal(logits, pseudo_labels, options.gamma, self.multi_label)
        for index, (our_name, their_name) in enumerate(self.pairs):
            ours = own_features[our_name]
            theirs = self._target(ours, features[their_name])
            if str(index) in self.mappings:
                ours, theirs = self.mappings[str(index)](ours, theirs)
            error = F.mse_loss if options.features == "last" else feature_error
            weight = 1.0 if index >= len(self.pairs) - 2 else _EARLY_STAGES
            loss = loss + options.beta * weight * error(ours.float(), theirs.float())
        return loss, logits
