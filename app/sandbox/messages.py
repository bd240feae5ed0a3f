"""These messages pass between the front end and the sandbox's processes.

The front end's messages are pickled, which keeps every value exactly as it is. A worker runs
clients' programs, so its replies are plain text.
"""

import hashlib
import pickle
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from app.errors import ApiError

JOB_HEADER = struct.Struct("!QQ")
"""This has the size of the pickled job that follows, and the memory that it may use."""
REPLY_HEADER = struct.Struct("!Q??d")
"""This has the size of the text that follows, whether it is a refusal, whether the worker now
exits, and the worker's CPU time so far. A new worker first sends its process id as a reply."""
TEMPLATE_REFUSED = "The chat template refused these messages: "


class TemplateError(ApiError):
    """The template itself raised an exception. It did not run out of time or memory."""


@dataclass(frozen=True)
class Setup:
    """This is what the sandbox must know of the model."""

    added_tokens: Mapping[str, int]
    templates: Sequence[str]
    """The model's chat templates are compiled once, for all workers."""


@dataclass(frozen=True)
class PackedRenderJob:
    template: str
    pickled: bytes
    sha256: bytes


@dataclass(frozen=True)
class RenderJob:
    """These are the arguments of transformers' `apply_chat_template`."""

    template: str
    messages: list[dict[str, Any]]
    variables: Mapping[str, Any]

    def pack(self) -> PackedRenderJob:
        """Return the job ready to be sent. A long conversation takes too long for an event loop."""
        pickled = pickle.dumps(self)
        return PackedRenderJob(self.template, pickled, hashlib.sha256(pickled).digest())


@dataclass(frozen=True)
class Reply:
    text: str
    """This is a template's prompt, nothing for a grammar that passed, or a refusal's message."""
    refused: bool = False
