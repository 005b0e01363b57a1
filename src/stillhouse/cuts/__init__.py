"""One file for each kind of cut, and what they have in common."""
