"""The losses, the budget and the one loop."""
