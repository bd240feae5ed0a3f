"""CORS on a server that has not started, which needs no model. test_cors_browser.py goes on."""

import httpx
import pytest

from app.server import Server
from app.settings import Settings

ORIGIN = "https://app.example"
CHAT = "/v1/chat/completions"
SDK_HEADERS = "authorization,content-type,x-stainless-lang,x-stainless-retry-count"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": SDK_HEADERS}


def page(origin, allowed):
    server = Server(Settings(model="m", api_key="k", allowed_origins=allowed), make_engine=None)
    transport = httpx.ASGITransport(server)
    return httpx.AsyncClient(transport=transport, base_url="http://s", headers={"Origin": origin})


@pytest.mark.parametrize("allowed", [ORIGIN, "*"])
async def test_a_preflight_needs_no_key_and_refusals_can_be_read(allowed):
    client = page(ORIGIN, [allowed])
    preflight = await client.options(CHAT, headers=PREFLIGHT)
    assert preflight.headers["Access-Control-Allow-Headers"] == SDK_HEADERS
    keyless = await client.post(CHAT)
    too_early = await client.post(CHAT, headers={"Authorization": "Bearer k"})
    for answer, status in (preflight, 200), (keyless, 401), (too_early, 503):
        assert answer.status_code == status
        assert answer.headers["Access-Control-Allow-Origin"] == allowed
    assert "Retry-After" in too_early.headers["Access-Control-Expose-Headers"]


@pytest.mark.parametrize("allowed", [[], [ORIGIN]])
async def test_any_other_origin_is_not_allowed(allowed):
    client = page("https://other.example", allowed)
    for answer in await client.options(CHAT, headers=PREFLIGHT), await client.get("/health/live"):
        assert "Access-Control-Allow-Origin" not in answer.headers
