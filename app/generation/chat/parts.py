"""A reply is read as a list of parts, in the order in which the model wrote them."""

from typing import Literal

from msgspec import Struct

Kind = Literal["reasoning", "content", "call", "arguments"]


class Part(Struct, gc=False):
    """A `call` has a tool's name as its text. The `arguments` after it are stretches of JSON."""

    kind: Kind
    text: str
