"""Images without data: where they come from, and how they are balanced, kept and augmented."""
