"""Which student ships: the held-out images, the measurement of a candidate, the estimate and the choice."""
