"""The target's answers: writing them, and reading them back for training."""
