"""The corpus: generating the target's responses, storing them in shards, and the sources of their hidden states."""
