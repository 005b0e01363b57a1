"""Classifiers: a graph with its preprocessing and class names, and where they come from."""
