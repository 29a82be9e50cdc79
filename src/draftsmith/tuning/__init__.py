"""Models what a round costs, and searches for the fastest policy."""
