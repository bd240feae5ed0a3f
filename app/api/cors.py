"""This module lets pages of the `--allowed-origins` call the server from a browser."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

_EXPOSED_HEADERS = ["Retry-After", "X-Request-Id"]
"""A page can read only the headers that are listed, and OpenAI's SDK reads these."""


def allow_origins(app: ASGIApp, origins: list[str]) -> ASGIApp:
    """Wrap the whole app, so that a preflight needs no key and a page can read every refusal."""
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=["*"],
        # OpenAI's SDK sends many headers of its own, and each release can add one.
        allow_headers=["*"],
        expose_headers=_EXPOSED_HEADERS,
    )
