"""The run folder: config, vocabulary and checkpoints."""
