"""Each layout on disk, in both directions. Every one carries a format version."""
