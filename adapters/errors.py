"""This module defines the root of the project's errors, and the errors about adapters.

Every message is written for the user: it names the cause and the remedy.
"""


class LoraplexError(Exception):
    """This failure is shown to the user as one message, never as a traceback."""


class AdapterError(LoraplexError):
    """The adapter cannot be applied exactly, so it is refused."""


class AdapterChangedError(AdapterError):
    """The files are no longer the version that was asked for; look the name up again."""


class AdapterUnavailableError(AdapterError):
    """The server could not read the adapter just now, through no fault of its files.

    It is never remembered against the adapter, and the client may retry.
    """
