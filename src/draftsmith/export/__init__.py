"""Drafters on disk: saving and loading them, converting them for serving engines, and publishing them to the Hub."""
