"""A run's folder: its files, its checkpoint and its identity."""
