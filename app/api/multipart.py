"""This module reads the files of a multipart body piece by piece, as they arrive.

Starlette's own form parser would first spool every file to a temporary folder.
"""

from collections.abc import AsyncIterator

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from adapters.sources.upload_files import MAX_FILES
from app.errors import ApiError

FIELD = "files"
FRAMING_BYTES = MAX_FILES * 2**10
"""A body may have this many bytes that belong to no file: boundaries and the parts' headers."""
_EXAMPLE = "as in `curl -X PUT -F files=@adapter_config.json -F files=@adapter_model.safetensors`"


def least_file_bytes(request: Request) -> int:
    """Return how many bytes the files will have at least, going by the body's declared length."""
    declared = request.headers.get("content-length", "")
    return max(0, int(declared) - FRAMING_BYTES) if declared.isdecimal() else 0


def read_files(request: Request) -> AsyncIterator[tuple[str, bytes]]:
    """Return the pieces of each file in turn, with its name. Every file has at least one.

    A wrong Content-Type is refused at once. Nothing is read until the caller iterates.
    """
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind != b"multipart/form-data" or not options.get(b"boundary"):
        raise ApiError(
            f"The body must be multipart/form-data with a boundary, {_EXAMPLE}.",
            status=415,
            code="unsupported_media_type",
        )
    return _pieces(request, options[b"boundary"])


async def _pieces(request: Request, boundary: bytes) -> AsyncIterator[tuple[str, bytes]]:
    try:
        parts = _Parts(boundary)
        async for chunk in request.stream():
            for piece in parts.feed(chunk):
                yield piece
    except FormParserError as error:
        raise _invalid(f"The multipart body is malformed ({error}).") from None
    if not parts.ended:
        raise _invalid("The body ends before its closing boundary.")


class _Parts:
    """This turns the parser's callbacks into pieces of named files."""

    def __init__(self, boundary: bytes) -> None:
        self.ended = False
        self._files: list[str] = []
        self._pieces: dict[str, list[bytes]] = {}
        self._framing = 0
        self._header_name = self._header_value = self._disposition = b""
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._on_header_name,
                "on_header_value": self._on_header_value,
                "on_header_end": self._on_header_end,
                "on_headers_finished": self._on_file_begin,
                "on_part_data": self._on_data,
                "on_end": self._on_end,
            },
        )

    def feed(self, chunk: bytes) -> list[tuple[str, bytes]]:
        self._framing += len(chunk)
        self._parser.write(chunk)
        if self._framing > FRAMING_BYTES:
            raise _invalid(f"Over {FRAMING_BYTES >> 10} KiB of the body lie outside its files.")
        pieces, self._pieces = self._pieces, {}
        return [(file, b"".join(data)) for file, data in pieces.items()]

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = self._header_value = b""

    def _on_file_begin(self) -> None:
        _, options = parse_options_header(self._disposition)
        self._disposition = b""
        field = options.get(b"name", b"").decode(errors="replace")
        file = options.get(b"filename", b"").decode(errors="replace")
        if field != FIELD:
            raise _invalid(f"A part is named {field[:64]!r}.")
        if not file:
            raise _invalid("A part has no file name.")
        if file in self._files:
            raise _invalid(f"Two parts have the file name {file[:200]!r}.")
        if len(self._files) == MAX_FILES:
            message = f"The upload is over the limit of {MAX_FILES} files. Send fewer."
            raise ApiError(message, status=413, param=FIELD, code="request_too_large")
        self._files.append(file)
        self._pieces[file] = []

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        self._framing -= end - start
        self._pieces.setdefault(self._files[-1], []).append(data[start:end])

    def _on_end(self) -> None:
        self.ended = True


def _invalid(fault: str) -> ApiError:
    return ApiError(
        f"{fault} Send each file once, in a part named `{FIELD}`, {_EXAMPLE}.",
        param=FIELD,
        code="invalid_multipart",
    )
