"""Cuts a student out of the teacher: one file for each kind of cut, the planner and the refit."""
