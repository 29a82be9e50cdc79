"""Turns a target, its traffic, the hardware and a time budget into a method and its sizes."""
