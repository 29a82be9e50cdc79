"""The exceptions for mistakes that the user can fix."""


class DraftsmithError(Exception):
    """The message names the file, line or key that is at fault, and says how to fix it."""


class StaleWorkError(DraftsmithError):
    """A folder holds work that was made from other inputs."""
