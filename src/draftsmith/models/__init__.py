"""Loads a transformers model and runs it, on whole sequences or with a KV cache."""
