"""The messages that cross the socket between the front end and the engine's process."""

from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from adapters.errors import (
    AdapterChangedError,
    AdapterError,
    AdapterUnavailableError,
    LoraplexError,
)
from adapters.identity import AdapterInfo, AdapterRef
from engines.packed_logprobs import PackedLogprobs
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


class PromptScores(Struct):
    """A prompt's log-probabilities, which cross the socket packed, and once for all its choices."""

    buffers: list[memoryview]
    deltas: list[int]
    """These are the positions in `Frame.deltas` of the deltas that carry them."""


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
    preparing: bool = False
    """True while an adapter is read or a grammar compiled. Those have deadlines of their own."""
    config_checked: bool = False
    ready: EngineInfo | None = None
    fatal: str | None = None
    prompt_scores: list[PromptScores] = []
    """Only `encode` and `decode_frame` use this field."""


_FRAMES = msgspec.msgpack.Decoder(Frame)


def encode(message: Message | Frame) -> bytes:
    if isinstance(message, Frame):
        message = _with_prompt_scores(message)
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(HEADER_BYTES) + body


def decode_frame(body: bytes) -> Frame:
    frame = _FRAMES.decode(body)
    while frame.prompt_scores:
        scores = frame.prompt_scores.pop()
        packed = PackedLogprobs.from_buffers(scores.buffers)
        for position in scores.deltas:
            key, delta = frame.deltas[position]
            frame.deltas[position] = key, replace(delta, prompt_logprobs=packed)
    return frame


def _with_prompt_scores(frame: Frame) -> Frame:
    """Return the frame with its prompts' log-probabilities moved out of the deltas."""
    deltas = list(frame.deltas)
    # The choices of a prompt share one object.
    by_identity: dict[int, PromptScores] = {}
    for position, (key, delta) in enumerate(frame.deltas):
        packed = delta.prompt_logprobs
        if packed is not None and isinstance(packed, PackedLogprobs):
            scores = by_identity.setdefault(id(packed), PromptScores(packed.to_buffers(), []))
            scores.deltas.append(position)
            deltas[position] = key, replace(delta, prompt_logprobs=None)
    return replace(frame, deltas=deltas, prompt_scores=list(by_identity.values()))
