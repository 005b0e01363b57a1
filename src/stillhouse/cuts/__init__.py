"""Cutting a student out of its teacher."""
