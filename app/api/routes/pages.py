"""These routes serve the HTML pages, which hold no data and so need no key.

They answer from the moment that the port is bound. Every address in them is relative, so that they
work behind a proxy that adds a path prefix.
"""

import re
from importlib import resources

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse, RedirectResponse

PAGE_PATHS = ("/", "/dashboard", "/dashboard/", "/docs", "/docs/")

_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; "
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'"
)
_FOLDER = resources.files("app.observability") / "dashboard"
_METHODS = ["GET", "HEAD"]

router = APIRouter(include_in_schema=False)


def _assemble(name: str) -> str:
    """Return a page with each file that it names as `/* file */` inlined, for one response."""

    def content(match: re.Match[str]) -> str:
        return (_FOLDER / match[1]).read_text("utf-8")

    return re.sub(r"/\* (\w+\.(?:css|js|html)) \*/", content, (_FOLDER / name).read_text("utf-8"))


_DASHBOARD = _assemble("page.html")
_REFERENCE = _assemble("reference.html")


@router.api_route("/dashboard", methods=_METHODS)
async def dashboard() -> Response:
    return HTMLResponse(_DASHBOARD, headers={"Content-Security-Policy": _POLICY})


@router.api_route("/docs", methods=_METHODS)
async def reference() -> Response:
    return HTMLResponse(_REFERENCE, headers={"Content-Security-Policy": _POLICY})


@router.api_route("/", methods=_METHODS)
async def root() -> Response:
    return RedirectResponse("./dashboard")


@router.api_route("/dashboard/", methods=_METHODS)
async def dashboard_with_slash() -> Response:
    return RedirectResponse("../dashboard")


@router.api_route("/docs/", methods=_METHODS)
async def reference_with_slash() -> Response:
    return RedirectResponse("../docs")
