"""The messages that cross the socket between the front end and the engine's process."""

from typing import Literal

import msgspec
from msgspec import Struct

from adapters.errors import (
    AdapterChangedError,
    AdapterError,
    AdapterUnavailableError,
    LoraplexError,
)
from adapters.identity import AdapterInfo, AdapterRef
from engines.protocol import (
    Delta,
    EngineConfig,
    EngineInfo,
    Event,
    InvalidRequestError,
    Load,
    Request,
    Resident,
    Summary,
)

HEADER_BYTES = 4


class CheckConfig(Struct, tag=True):
    """The first message. The model's weights may still be missing."""

    config: EngineConfig


class Start(Struct, tag=True):
    """The second message, which says that the weights are there."""


class Submit(Struct, tag=True):
    id: int
    request: Request


class Stop(Struct, tag=True):
    id: int
    choice: int


class Cancel(Struct, tag=True):
    id: int


class LoadAdapter(Struct, tag=True):
    id: int
    adapter: AdapterRef
    pinned: bool


class UnloadAdapter(Struct, tag=True):
    version: str


Command = Submit | Stop | Cancel | LoadAdapter | UnloadAdapter
Message = CheckConfig | Start | Command


class Refusal(Struct, tag=True):
    """An error that ends one request or one load."""

    kind: Literal["changed", "unavailable", "adapter", "request"]
    message: str

    @classmethod
    def of(cls, error: LoraplexError) -> "Refusal":
        if isinstance(error, AdapterChangedError):
            return cls("changed", str(error))
        if isinstance(error, AdapterUnavailableError):
            return cls("unavailable", str(error))
        return cls("adapter" if isinstance(error, AdapterError) else "request", str(error))

    def error(self) -> LoraplexError:
        kinds = {
            "changed": AdapterChangedError,
            "unavailable": AdapterUnavailableError,
            "adapter": AdapterError,
        }
        return kinds.get(self.kind, InvalidRequestError)(self.message)


class Frame(Struct, omit_defaults=True):
    """All that happened in one step of the engine core. An empty frame is a heartbeat."""

    deltas: list[tuple[int, Delta]] = []
    finished: list[tuple[int, Summary]] = []
    loaded: list[tuple[int, AdapterInfo]] = []
    refused: list[tuple[int, Refusal]] = []
    events: list[Event] = []
    residents: dict[str, Resident | None] = {}
    """The adapters whose place changed. None means that the adapter has left memory."""
    load: Load | None = None
    reading: bool = False
    """True while an adapter is being read. A read has its own deadline, so it is no stall."""
    config_checked: bool = False
    ready: EngineInfo | None = None
    fatal: str | None = None


def encode(message: Message | Frame) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(HEADER_BYTES) + body
