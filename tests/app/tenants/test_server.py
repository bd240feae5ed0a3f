"""Keys, prefix caches, limits, weights and billing, through a real server."""

from concurrent.futures import as_completed
from itertools import islice

import httpx
import pytest

from tests.app.support import ADMIN_KEY, API_KEY, body, complete, engine_paused, is_idle
from tests.app.tenants.support import (
    ACME,
    ACME_KEY,
    ACME_SECOND_KEY,
    GLOBEX,
    GLOBEX_KEY,
    OWN,
    SHARED,
    TENANTS,
    bearer,
    hashed,
    log_entries,
)
from tests.engines.trtllm import standin
from tests.support.server import Server, eventually


def billed(server, tenant):
    name, kinds = "loraplex_tenant_tokens_total", ("prompt", "completion")
    return [server.metric(name, tenant=tenant, kind=kind) for kind in kinds]


def logged(server, request_id):
    def entries():
        return [entry for entry in log_entries(server) if entry.get("request_id") == request_id]

    return eventually(entries)[0]


def in_flight(server, name, headers):
    cards = server.http.get("/v1/adapters", headers=headers).json()["data"]
    return next(card["in_flight"] for card in cards if card["name"] == name)


def check_prefix_caches(server):
    def reuses(headers, salt):
        fields = {"prompt": list(range(100, 240)), "cache_salt": salt, "headers": headers}
        usage = complete(server, SHARED, 1, **fields).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    # No salt leads into another's cache, not even one that spells out the other's name.
    salts = [None, "acme", "globex", '["acme", null]']
    callers = [(headers, salt) for headers in (ACME, GLOBEX, None) for salt in salts]
    assert not any(reuses(*caller) for caller in callers)
    assert all(reuses(*caller) for caller in callers)
    assert reuses(bearer(ACME_SECOND_KEY), None)


def test_plain_and_hashed_keys_work_and_nothing_else_does(walled):
    for key in ACME_KEY, ACME_SECOND_KEY, API_KEY, ADMIN_KEY:
        assert complete(walled, OWN, headers=bearer(key)).status_code == 200
    for wrong in "", "Bearer", f"Basic {ACME_KEY}", f"Bearer {hashed(ACME_SECOND_KEY)}":
        refused = complete(walled, headers={"Authorization": wrong})
        assert (refused.status_code, refused.json()["error"]["code"]) == (401, "invalid_api_key")


@pytest.mark.parametrize("path", ["/metrics", "/metrics/router", "/dashboard/data"])
def test_only_the_operators_keys_watch_the_server(walled, path):
    for key in API_KEY, ADMIN_KEY:
        assert walled.http.get(path, headers=bearer(key)).status_code == 200
    assert httpx.get(walled.url + path).status_code == 401
    assert walled.http.get(path, headers=ACME).json()["error"]["code"] == "operator_key_required"


def test_the_summary_names_the_tenants(walled):
    (summary,) = [entry for entry in log_entries(walled) if entry["message"].startswith("Ready")]
    assert summary["tenants"].startswith("2: acme, globex;")


def test_prefix_caches_are_not_shared(walled):
    check_prefix_caches(walled)


@pytest.mark.external
def test_prefix_caches_are_not_shared_on_the_stand_in_for_tensorrt_llm(
    tiny_model, tiny_adapters, tenants_file
):
    flags = ["--engine", "trtllm", "--device", "auto", "--tenants", tenants_file]
    flags += ["--adapter", f"{SHARED}={tiny_adapters / 'green'}"]
    with Server(tiny_model, *flags, api_key=API_KEY, env=standin.environment("1.2.1")) as server:
        check_prefix_caches(server)


def test_max_requests_holds_one_tenant_and_the_other_sees_nothing_of_it(walled, pool):
    with engine_paused(walled):
        sent = [pool.submit(complete, walled, SHARED, 50, headers=GLOBEX) for _ in range(4)]
        refused = [done.result() for done in islice(as_completed(sent, 60), 2)]
        other = pool.submit(complete, walled, SHARED, 50, headers=ACME)
        operator = pool.submit(complete, walled, SHARED, 50)
        eventually(lambda: in_flight(walled, SHARED, None) == 4)
        assert [in_flight(walled, SHARED, headers) for headers in (ACME, GLOBEX)] == [1, 2]
    for answer in refused:
        assert (answer.status_code, answer.headers["Retry-After"]) == (429, "1")
        assert "(max_requests)" in answer.json()["error"]["message"]
    assert sorted(request.result().status_code for request in sent) == [200, 200, 429, 429]
    proofs = [request.result().json()["batching"] for request in (other, operator)]
    assert [proof["max_requests"] for proof in proofs] == [1, 4]
    assert proofs[0]["mean_requests"] == 1
    assert complete(walled, headers=GLOBEX).status_code == 200


def test_usage_is_billed_to_its_tenant_in_the_metric_and_the_log(walled):
    acme, globex = billed(walled, "acme"), billed(walled, "globex")
    answer = complete(walled, SHARED, 7, prompt=[5, 6, 7], n=2, headers=ACME)
    complete(walled, SHARED)
    assert billed(walled, "acme") == [acme[0] + 3, acme[1] + 14]
    assert (billed(walled, "globex"), billed(walled, "")) == (globex, [0, 0])
    expected = {"tenant": "acme", "prompt_tokens": 3, "completion_tokens": 14, "cached_tokens": 0}
    assert logged(walled, answer.headers["X-Request-Id"]).items() >= expected.items()


def test_a_cancelled_request_is_billed_for_what_it_had(walled):
    before = billed(walled, "acme")
    fields = body(OWN, 1000, prompt=[5, 6, 7], n=64, stream=True)
    with walled.http.stream("POST", "/v1/completions", json=fields, headers=ACME) as answer:
        assert len(list(islice(filter(None, answer.iter_lines()), 5))) == 5
    entry = logged(walled, answer.headers["X-Request-Id"])
    assert (entry["tenant"], entry["outcome"]) == ("acme", "cancelled")
    assert 5 <= entry["completion_tokens"] < 64 * 1000
    assert billed(walled, "acme") == [before[0] + 3, before[1] + entry["completion_tokens"]]
    eventually(lambda: is_idle(walled))


def test_weights_of_two_and_one_get_tokens_two_to_one_whatever_the_priority(walled, pool):
    """Both ask for the same. When acme has it all, globex has had half."""
    with engine_paused(walled):
        acme = pool.submit(complete, walled, SHARED, 100, n=12, headers=ACME)
        globex = pool.submit(complete, walled, SHARED, 100, n=12, headers=GLOBEX, priority=-9)
        eventually(lambda: in_flight(walled, SHARED, None) == 2)
    passes = [request.result().json()["batching"]["steps"] for request in (acme, globex)]
    # Every pass has six rows, until both have their 1,200 tokens.
    assert passes[1] == pytest.approx(2400 / 6, rel=0.02)
    globex_meanwhile = 6 * passes[0] - 1200
    assert 1200 / globex_meanwhile == pytest.approx(2, rel=0.1)


def test_an_edit_is_followed_and_a_broken_one_is_not_and_no_key_is_logged(walled, tenants_file):
    def status(key):
        return walled.http.get("/v1/models", headers=bearer(key)).status_code

    tenants_file.write_text(TENANTS.replace(GLOBEX_KEY, "sk-rotated-41"))
    try:
        eventually(lambda: status("sk-rotated-41") == 200)
        assert status(GLOBEX_KEY) == 401
        tenants_file.write_text(TENANTS.replace(GLOBEX_KEY, ACME_KEY))
        eventually(lambda: "The last good version stays in use" in walled.log)
        assert status("sk-rotated-41") == 200
        assert complete(walled, OWN, headers=ACME).status_code == 200
    finally:
        tenants_file.write_text(TENANTS)
        eventually(lambda: status(GLOBEX_KEY) == 200)
    walled.http.get(f"/v1/models?api_key={ACME_KEY}", headers={"Authorization": ACME_KEY})
    keys = [ACME_KEY, ACME_SECOND_KEY, GLOBEX_KEY, "sk-rotated-41", API_KEY, ADMIN_KEY]
    watched = "".join(walled.http.get(path).text for path in ("/metrics", "/dashboard/data"))
    for secret in keys + [hashed(key).removeprefix("sha256:") for key in keys]:
        assert secret not in walled.log + watched


@pytest.mark.external
def test_the_dashboard_asks_again_when_it_is_given_a_tenants_key(walled, page):
    page.goto(f"{walled.url}/dashboard")
    page.fill("#key", ACME_KEY)
    page.press("#key", "Enter")
    page.wait_for_selector("#login-error")
    page.fill("#key", API_KEY)
    page.press("#key", "Enter")
    page.get_by_text(SHARED).first.wait_for()
