"""The four stages of a run in order, and its folder."""
