"""Objectives, the one loss and the one trainer."""
