"""Making images under feedback from the teacher and the student."""
