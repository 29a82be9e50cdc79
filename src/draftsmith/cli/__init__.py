"""The command line. Nothing else in the package imports it."""

from draftsmith.cli.app import main

__all__ = ["main"]
