"""The one exception that means "the user can mend this"."""


class DraftsmithError(Exception):
    """A mistake in the input. Its message names the file, line or key, and the mend."""
