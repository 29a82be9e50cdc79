"""Measures acceptance, speed and exactness."""
