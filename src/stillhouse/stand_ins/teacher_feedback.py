"""What the teacher asks of a synthesized image."""

from torch import Tensor

from stillhouse.models.classifier import class_logits
from stillhouse.models.logits import centred, label_cross_entropy
from stillhouse.stand_ins.statistics import absolute_distance, relative_distance, remembered_inputs
from stillhouse.stand_ins.teacher import Teacher

# Beside the statistics. A strong pull to the class gives images that only fool the teacher.
_STATISTICS, _CLASS = 10.0, 0.15
# The weight of the class's lead, with statistics and without.
_LEAD, _BLIND_LEAD = 0.02, 0.1


class TeacherFeedback:
    """L_T: the image is of its class, and the batch has the statistics that the teacher's batch norms remember."""

    def __init__(self, teacher: Teacher, absolute: bool, lead: bool = False) -> None:
        """With `lead`, it asks for the class's logit to lead the others, which goes on after the teacher is sure."""
        self.multi_label, self.absolute, self.lead = teacher.description.multi_label, absolute, lead
        self.network, self.statistics = teacher.network, teacher.statistics
        if absolute:
            self.network = teacher.hardware.frozen(teacher.original)
            self.statistics = [each.to(teacher.hardware.device) for each in remembered_inputs(teacher.original)]

    def __call__(self, images: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and the teacher's logits."""
        logits, values = self.network.tapped(images, {each.result for each in self.statistics})
        logits = logits.float()
        if self.lead:
            leads = centred(class_logits(logits), self.multi_label).gather(1, classes[:, None])
            loss = -(_LEAD if self.statistics else _BLIND_LEAD) * leads.mean()
        else:
            weight = _CLASS if self.statistics and not self.absolute else 1.0
            loss = weight * label_cross_entropy(logits, classes, self.multi_label)
        if not self.statistics:
            return loss, logits
        if self.absolute:
            return loss + absolute_distance(values, self.statistics), logits
        return loss + _STATISTICS * relative_distance(values, self.statistics), logits
