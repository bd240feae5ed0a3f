"""This module has the error for a command line that cannot be read."""

from adapters.errors import LoraplexError


class UsageError(LoraplexError):
    """The command ends with status 2, as it does for Typer's own errors of this kind."""
