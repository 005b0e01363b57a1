"""The options, the presets and the reading of text files. Nothing here imports PyTorch."""
