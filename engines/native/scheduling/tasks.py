"""A request either generates or classifies, and an adapter can do only one of the two."""

from adapters.identity import AdapterInfo
from engines.protocol import Request


def wrong_task(request: Request, info: AdapterInfo | None) -> str | None:
    """Return why the request's adapter, which `info` describes, cannot do its task."""
    classifies = bool(info and info.num_labels)
    if classifies == (request.task == "classify"):
        return None
    name = f"Adapter {request.adapter.name!r}" if request.adapter else "The base model"
    if classifies:
        return f"{name} has a classifier head, and generates no text. Send it to POST /classify."
    return (
        f"{name} generates text, and has no classifier head. Send it to POST /v1/completions or "
        "/v1/chat/completions."
    )
