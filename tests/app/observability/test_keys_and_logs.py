import json
import logging

import httpx
import openai
import pytest

from app.observability.logs import TextFormatter
from tests.app.support import ADMIN_KEY, API_KEY, SECOND_KEY, complete
from tests.support.server import eventually

HEALTH = ["/health", "/health/live", "/v2/health/ready", "/v2/health/live"]


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def entries(server):
    return [json.loads(line) for line in server.log.splitlines()]


def logged(server, request_id):
    return eventually(lambda: [e for e in entries(server) if e.get("request_id") == request_id])


@pytest.mark.parametrize("path", HEALTH)
def test_health_needs_no_key(guarded, path):
    assert httpx.get(guarded.url + path).status_code == 200
    assert httpx.head(guarded.url + path).status_code == 200


@pytest.mark.parametrize(
    "path", ["/v1/models", "/v1/adapters", "/metrics", "/dashboard/data", "/openapi.json"]
)
def test_everything_else_needs_either_key(guarded, path):
    for wrong in ["", "Bearer", f"Bearer {API_KEY}x", f"Basic {API_KEY}", b"Bearer \xff"]:
        refused = guarded.http.get(path, headers={"Authorization": wrong})
        assert refused.status_code == 401
        assert refused.headers["WWW-Authenticate"] == "Bearer"
    for right in [f"Bearer {API_KEY}", f"Bearer {SECOND_KEY}", f"bearer {ADMIN_KEY}"]:
        assert guarded.http.get(path, headers={"Authorization": right}).status_code == 200


def test_the_sdk_recognises_a_wrong_key(guarded):
    with pytest.raises(openai.AuthenticationError, match="--api-key") as error:
        guarded.openai.with_options(api_key="wrong").completions.create(model="base", prompt="a")
    assert error.value.code == "invalid_api_key"


def test_only_the_admin_key_changes_adapters(guarded, server):
    def unload(target, headers):
        return target.http.post("/v1/unload_lora_adapter", json={"lora_name": "x"}, headers=headers)

    assert unload(guarded, bearer(ADMIN_KEY)).status_code == 404
    assert unload(guarded, bearer("wrong")).status_code == 401
    for refused in unload(guarded, bearer(API_KEY)), unload(server, bearer(ADMIN_KEY)):
        assert refused.status_code == 403
        assert "--admin-key" in refused.json()["error"]["message"]


def test_a_request_is_one_log_line_under_its_id_with_no_prompt_or_key(guarded):
    answer = complete(guarded, "red", prompt="my private words", headers={"X-Request-Id": "job-17"})
    assert answer.headers["X-Request-Id"] == "job-17"
    (entry,) = logged(guarded, "job-17")
    expected = {"path": "/v1/completions", "status": 200, "model": "red", "outcome": "ok"}
    assert entry.items() >= (expected | {"completion_tokens": 4}).items()
    assert 0 < entry["first_token_ms"] <= entry["ms"]

    refused = guarded.http.get(f"/v1/models?key={ADMIN_KEY}", headers=bearer("a-near-miss"))
    assert logged(guarded, refused.headers["X-Request-Id"])[0]["status"] == 401
    for secret in ("my private words", API_KEY, ADMIN_KEY, "a-near-miss"):
        assert secret not in guarded.log


@pytest.mark.parametrize("unusable", [b"caf\xe9", "x" * 5000])
def test_an_unusable_request_id_is_replaced(server, unusable):
    answer = server.http.get("/v1/models", headers={"X-Request-Id": unusable})
    assert len(answer.headers["X-Request-Id"]) == 32


def test_probes_are_not_logged(guarded):
    guarded.http.get("/health")
    guarded.http.get("/metrics")
    logged(guarded, guarded.http.get("/v1/models").headers["X-Request-Id"])
    assert not {"/health", "/metrics"} & {entry.get("path") for entry in entries(guarded)}


def test_a_clients_text_cannot_start_a_log_line():
    hostile = "a\nINFO forged \x1b[2J"
    record = logging.makeLogRecord({"msg": hostile, "levelname": "INFO", "fields": {"x": hostile}})
    assert TextFormatter().format(record).isprintable()


def test_start_up_ends_with_one_summary(guarded, server):
    (summary,) = [entry for entry in entries(guarded) if entry["message"].startswith("Ready")]
    assert summary["url"] == f"{guarded.url}/v1"
    assert summary["adapters"] == "3: blue, green, red"
    assert summary["engine"].startswith("native")
    assert "KV cache" in summary["memory"]
    assert "Starting the native engine (--device cpu)" in server.log
    assert f"{server.url}/dashboard" in server.log
