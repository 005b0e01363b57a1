"""Carves students out of the teacher: prices the cuts, plans them for a speed or a size, and refits."""
