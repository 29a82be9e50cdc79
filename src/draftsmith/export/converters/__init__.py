"""One converter for each family that a serving engine can run."""
