"""Measurement: acceptance, speed, exactness, and the report."""
