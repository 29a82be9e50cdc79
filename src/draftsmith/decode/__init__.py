"""Draft policies, verification, and the one engine."""
