"""The limits that make `evaluate` pass or fail."""

from dataclasses import replace
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from stillhouse.assessment.accuracy import Scores

_Points = Annotated[float, Field(ge=0, le=100)]


class Gate(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    max_loss: _Points | None = None
    min_agreement: _Points | None = None

    def judged(self, scores: Scores, multi_label: bool) -> Scores:
        """By the figures as they are printed, and not by the ends of their intervals."""
        # With several labels an image, top-1 would miss the loss of all but the likeliest.
        is_true = scores.loss is not None and not multi_label
        name, loss = ("loss", scores.loss) if is_true else ("expected loss", scores.expected_loss)
        failures = []
        if self.max_loss is not None and loss is not None and not loss <= self.max_loss:
            failures.append(f"the {name} of {loss:.2f} points is over --max-loss {self.max_loss:g}")
        if self.min_agreement is not None and (agreement := scores.agreement or 0) < self.min_agreement:
            failures.append(f"the agreement of {agreement:.2f}% is under --min-agreement {self.min_agreement:g}")
        return replace(scores, passed=not failures, failures=failures)
