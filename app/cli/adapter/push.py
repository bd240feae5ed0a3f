"""This module uploads an adapter's folder to a server, and shows how far it has got."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

import aiohttp
import msgspec
from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
    TransferSpeedColumn,
)

from adapters.errors import AdapterError, LoraplexError
from adapters.sources.files import SAFETENSORS, find_files, unreadable
from adapters.sources.upload_files import CONVERT, is_upload_file
from adapters.sources.uploads import path_problem
from app.cli.remote import read_error

_CHUNK_BYTES = 2**20
_CONNECT_SECONDS = 30
_SILENCE_SECONDS = 600
"""The server has this long to take the next chunk, and after the last one to check the adapter."""


class Card(msgspec.Struct):
    """These are the fields of the server's answer that the command shows."""

    name: str
    ranks: list[int] | None = None
    digest: str | None = None


@dataclass(frozen=True)
class _Part:
    file: str
    stream: BinaryIO
    size: int


def push(root: str, headers: dict[str, str], name: str, folder: Path) -> Card:
    """Upload the adapter in `folder` under `name`, or raise a `LoraplexError` with the reason."""
    # A part such as `..` would make the URL mean another route.
    if problem := path_problem(name) if name.isprintable() else "A name is printable text.":
        raise LoraplexError(problem)
    with ExitStack() as stack:
        # The files stay open, so a trainer that deletes the checkpoint meanwhile does no harm.
        parts = [_open(folder, file, stack) for file in choose_files(folder)]
        progress = stack.enter_context(_progress_bar())
        bar = progress.add_task("Sending", total=sum(part.size for part in parts))

        def on_sent(size: int) -> None:
            progress.advance(bar, size)
            if progress.finished:
                progress.update(bar, description="Checking")

        card = asyncio.run(_put(root, headers, name, _Body(parts), on_sent))
        progress.update(bar, description="Done")
    return card


def choose_files(folder: Path) -> list[str]:
    """Return the adapter's own files. The weights come last, after all that is quick to refuse."""
    weights = find_files(folder).weights.name
    if weights != SAFETENSORS:
        raise AdapterError(f"An upload's weights must be {SAFETENSORS}, not {weights}. {CONVERT}")
    paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
    files = filter(is_upload_file, (path.relative_to(folder).as_posix() for path in paths))
    return sorted(files, key=lambda file: (file == SAFETENSORS, file))


def _open(folder: Path, file: str, stack: ExitStack) -> _Part:
    path = folder / file
    try:
        stream = stack.enter_context(path.open("rb"))
    except OSError as error:
        raise unreadable(path, error) from None
    return _Part(file, stream, os.fstat(stream.fileno()).st_size)


def _progress_bar() -> Progress:
    return Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        DownloadColumn(binary_units=True),
        TransferSpeedColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
    )


class _Body:
    """This is a multipart body that knows its length, so that the server can refuse it early.

    aiohttp's own writer reports no progress, and has no length for a file that comes as a stream.
    """

    def __init__(self, parts: list[_Part]) -> None:
        self._parts = parts
        self._boundary = secrets.token_hex(16)
        self._closing = f"--{self._boundary}--\r\n".encode()
        self.fault: LoraplexError | None = None
        """This says why the body broke off, which aiohttp reports as a failed connection."""

    @property
    def headers(self) -> dict[str, str]:
        size = sum(len(self._head(part)) + part.size + len(b"\r\n") for part in self._parts)
        return {
            "Content-Type": f"multipart/form-data; boundary={self._boundary}",
            "Content-Length": str(size + len(self._closing)),
        }

    async def chunks(self, on_sent: Callable[[int], None]) -> AsyncIterator[bytes]:
        for part in self._parts:
            yield self._head(part)
            for start in range(0, part.size, _CHUNK_BYTES):
                chunk = self._read(part, min(_CHUNK_BYTES, part.size - start))
                yield chunk
                on_sent(len(chunk))
            yield b"\r\n"
        yield self._closing

    def _head(self, part: _Part) -> bytes:
        disposition = f'form-data; name="files"; filename="{part.file}"'
        return f"--{self._boundary}\r\nContent-Disposition: {disposition}\r\n\r\n".encode()

    def _read(self, part: _Part, size: int) -> bytes:
        try:
            chunk = part.stream.read(size)
        except OSError as error:
            self.fault = unreadable(Path(part.file), error)
            raise self.fault from None
        if len(chunk) < size:
            self.fault = AdapterError(f"{part.file} changed while it was sent. Push it again.")
            raise self.fault
        return chunk


async def _put(
    root: str, headers: dict[str, str], name: str, body: _Body, on_sent: Callable[[int], None]
) -> Card:
    loop = asyncio.get_running_loop()
    timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS)
    silence = asyncio.timeout(_SILENCE_SECONDS)

    def on_progress(size: int) -> None:
        silence.reschedule(loop.time() + _SILENCE_SECONDS)
        on_sent(size)

    try:
        async with (
            silence,
            aiohttp.ClientSession(timeout=timeout) as session,
            session.put(
                f"{root}/v1/adapters/{quote(name)}",
                data=body.chunks(on_progress),
                headers=headers | body.headers,
                allow_redirects=False,
            ) as response,
        ):
            return await _read_card(response)
    except aiohttp.ClientConnectorError as error:
        raise LoraplexError(f"Cannot connect to {root}: {error.strerror}. Check the URL.") from None
    except (aiohttp.ClientError, TimeoutError) as error:
        raise body.fault or LoraplexError(
            f"The connection to {root} failed ({str(error) or 'no answer'}). The server has the "
            "old version or the whole new one, so it is safe to push again."
        ) from None


async def _read_card(response: aiohttp.ClientResponse) -> Card:
    if response.status != 200:
        error = await read_error(response)
        reason = error.message or error.text.strip()[:300] or response.reason
        if response.status == 413 and error.message is None:
            reason = "A proxy before the server limits the size of bodies. Raise its limit."
        elif location := response.headers.get("Location"):
            reason = f"It redirects to {location}. Push to that server."
        raise LoraplexError(f"The server refused the upload ({response.status}). {reason}")
    try:
        return msgspec.json.decode(await response.read(), type=Card)
    except msgspec.MsgspecError:
        raise LoraplexError(f"{response.url} did not answer as loraplex. Check the URL.") from None
