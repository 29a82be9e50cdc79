"""The version lives here, not in the installed metadata, so that a checkout on PYTHONPATH knows it too."""

VERSION = "0.1.0"
