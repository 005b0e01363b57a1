"""Results as lines of text for the terminal."""

from stillhouse.summaries.exports import of_export
from stillhouse.summaries.runs import of_preview, of_run
from stillhouse.summaries.scores import of_predictions, of_scores
from stillhouse.summaries.teachers import of_inspection

__all__ = ["of_export", "of_inspection", "of_predictions", "of_preview", "of_run", "of_scores"]
