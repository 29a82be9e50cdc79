"""The exception for mistakes that the user can fix."""


class DraftsmithError(Exception):
    """The message names the file, line or key that is at fault, and says how to fix it."""
