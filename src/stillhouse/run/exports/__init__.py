"""Other files from a finished run."""
