"""This module keeps a balancer from replaying a request that may have killed the engine.

A refusal and an engine's failure are both a 503, and HAProxy chooses what to replay by the status
alone. So a balancer that replays every 503 says so in a header. It then gets an engine's failure as
a 500, with a header that tells it to give its client the 503.
"""

from starlette.datastructures import Headers
from starlette.types import Message

from app.serving.lifecycle import Lifecycle

REPLAYS_HEADER = "x-loraplex-replays"
STATUS_HEADER = b"x-loraplex-status"


def prevent_replay(
    start: Message, request_headers: Headers, error_code: str | None, lifecycle: Lifecycle
) -> None:
    """Change the start of a response, if the balancer would replay it and must not."""
    # A request that the server ended, because it outlasted a drain, has done no harm.
    engine_failed = error_code == "engine_unavailable" and not lifecycle.closed
    if engine_failed and request_headers.get(REPLAYS_HEADER) == "503":
        start["status"] = 500
        start["headers"] = [*start["headers"], (STATUS_HEADER, b"503")]
