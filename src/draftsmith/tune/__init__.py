"""The cost model, and the search for the fastest policy."""
