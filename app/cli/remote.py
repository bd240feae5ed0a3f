"""This module holds what is shared by the commands that talk to a running server."""

from typing import TYPE_CHECKING, Annotated, NamedTuple
from urllib.parse import urlsplit

import msgspec
import typer

from adapters.errors import LoraplexError
from app.settings import VLLM_KEY_VARIABLE, one_or_several

if TYPE_CHECKING:
    from aiohttp import ClientResponse

Url = Annotated[
    str, typer.Argument(metavar="URL", help="The server's address, with or without /v1.")
]
ApiKey = Annotated[
    str | None,
    typer.Option(
        "--api-key",
        envvar=["LORAPLEX_API_KEY", VLLM_KEY_VARIABLE],
        metavar="KEY",
        help="The server's bearer key.",
    ),
]
AdminKey = Annotated[
    str | None,
    typer.Option(
        "--api-key",
        "--admin-key",
        envvar=["LORAPLEX_ADMIN_KEY", "LORAPLEX_API_KEY", VLLM_KEY_VARIABLE],
        metavar="KEY",
        help="The server's admin key, or a tenant's key.",
    ),
]


def server_root(url: str) -> str:
    """Return the server's root URL. For example, `host:8000/v1/` becomes `http://host:8000`."""
    root = url if "://" in url else f"http://{url}"
    try:
        parts = urlsplit(root)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise LoraplexError(f"{url!r} is not a server's URL, such as http://127.0.0.1:8000.")
    return root.rstrip("/").removesuffix("/v1")


def auth_headers(api_key: str | None) -> dict[str, str]:
    """Return the header for a key. Of a variable that lists several keys, the first is sent."""
    keys = one_or_several(api_key or None)
    return {"Authorization": f"Bearer {keys[0].strip()}"} if keys else {}


class ErrorBody(NamedTuple):
    """This is the body of a response that reports a failure."""

    text: str
    message: str | None
    """This is the error's message if the body has OpenAI's form, and None otherwise."""


async def read_error(response: "ClientResponse") -> ErrorBody:
    """Read the body of a failed response, which may come from any server or proxy."""
    text = await response.text(errors="replace")
    try:
        return ErrorBody(text, str(msgspec.json.decode(text)["error"]["message"]))
    except (msgspec.MsgspecError, ValueError, LookupError, TypeError):
        return ErrorBody(text, None)
