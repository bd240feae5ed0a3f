"""This module reads how long a request says that its body is."""

from collections.abc import Iterable


def declared_length(headers: Iterable[tuple[bytes, bytes]]) -> int:
    """Return the Content-Length among ASGI's headers, or 0 if there is none."""
    for name, value in headers:
        if name == b"content-length":
            # HTTP allows any number of leading zeros, but `int` takes only so many digits.
            digits = value.strip().lstrip(b"0")
            return int(digits) if digits.isdigit() else 0
    return 0
