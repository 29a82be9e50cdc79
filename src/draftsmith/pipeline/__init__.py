"""A run: its checks, its stages in order, and what it hands over."""
