"""One tenant, acme, walks every route and finds no trace of another, globex.

A new route needs a line in `ROUTES`, and a new way to name an adapter needs one in `NAMINGS`.
"""

import json
from dataclasses import dataclass, field

import pytest

from app.api.routes import all_routers
from tests.app.support import ADMIN_KEY, complete
from tests.app.tenants.support import ACME, GLOBEX, OWN, SHARED, THEIRS, bearer
from tests.support.server import ROOT

NAME = "<name>"
"""This stands for the adapter's name in a body. In a path, any `{parameter}` does."""


@dataclass(frozen=True)
class Route:
    body: dict | None = None
    own: int = 200
    """acme gets this status for its own adapter, or from a route that takes no name."""
    theirs: int = 404
    """It gets this one for another's adapter, and for one that does not exist."""
    named: bool = False
    """If this is true, the body names the adapter, in each way of `NAMINGS`."""
    options: dict = field(default_factory=dict)
    """These are further arguments of httpx's `request`, such as `files`."""


SHORT = {"max_tokens": 1}
HELLO = [{"role": "user", "content": "hello"}]
ROUTES = {
    "POST /v1/completions": Route(SHORT | {"prompt": "a"}, named=True),
    "POST /v1/chat/completions": Route(SHORT | {"messages": HELLO, "stream": True}, named=True),
    "POST /v1/responses": Route({"input": "a", "max_output_tokens": 16}, named=True),
    "POST /classify": Route({"input": "a"}, own=400, named=True),
    "GET /v1/responses/{id}": Route(own=404),
    "GET /v1/responses/{id}/input_items": Route(own=404),
    "POST /v1/responses/{id}/cancel": Route(own=404),
    "DELETE /v1/responses/{id}": Route(own=404),
    "POST /v1/conversations": Route(own=404),
    "POST /tokenize": Route({"messages": HELLO}, named=True),
    "POST /detokenize": Route({"tokens": [5]}, named=True),
    "POST /v2/models/{name}/generate": Route(SHORT | {"text_input": "a"}, named=True),
    "POST /v2/models/{name}/generate_stream": Route(SHORT | {"text_input": "a"}, named=True),
    "GET /v1/models": Route(),
    "GET /v1/models/{model}": Route(),
    "GET /v1/adapters": Route(),
    "PUT /v1/adapters/{name}": Route(own=403, theirs=403),
    "DELETE /v1/adapters/{name}": Route(own=403),
    "POST /v1/load_lora_adapter": Route({"lora_name": NAME, "lora_path": NAME}, 403, 403),
    "POST /v1/unload_lora_adapter": Route({"lora_name": NAME}, 403, 403),
    "POST /load_lora_adapter": Route({"lora_name": NAME, "lora_path": NAME}, 403, 403),
    "POST /pause": Route(own=403),
    "POST /resume": Route(own=403),
    "GET /is_paused": Route(),
    "GET /server_info": Route(),
    "GET /version": Route(),
    "GET /metrics": Route(own=403),
    "GET /metrics/router": Route(own=403),
    "GET /dashboard/data": Route(own=403),
    "GET /health": Route(),
    "GET /health/live": Route(),
    "GET /v2/health/ready": Route(),
    "GET /v2/health/live": Route(),
    "GET /openapi.json": Route(),
    "GET /dashboard": Route(),
    "GET /docs": Route(),
    "GET /": Route(own=307),
    "GET /dashboard/": Route(own=307),
    "GET /docs/": Route(own=307),
}
NAMINGS = [
    {"model": NAME},
    {"model": f"base:{NAME}"},
    {"model": f"base:base:{NAME}"},
    {"model": "base", "lora": NAME},
    {"model": NAME, "lora": NAME},
    {"model": NAME, "lora": OWN},
    {"model": OWN, "lora": NAME},
    {"lora": [{"name": OWN, "scale": 0.5}, {"name": NAME, "scale": 0.5}]},
    {"model": NAME, "lora": [{"name": OWN, "scale": 0.5}]},
]
"""The first is the plain one, which must give the statuses of `ROUTES`."""
HIDDEN = [THEIRS, "globex-broken", "globex-unloaded", "globex", f"acme/%2E%2E/{THEIRS}"]


@pytest.fixture(scope="module")
def traces(walled):
    """Makes globex leave its marks on the server, and returns the words that would betray it."""
    answer = complete(walled, THEIRS, headers=GLOBEX).raise_for_status().json()
    complete(walled, SHARED, headers=GLOBEX).raise_for_status()
    assert complete(walled, "globex-broken", headers=GLOBEX).status_code == 400
    assert "globex-plan" in complete(walled, "drafts").text
    unload = {"json": {"lora_name": "globex-unloaded"}, "headers": bearer(ADMIN_KEY)}
    walled.http.post("/v1/unload_lora_adapter", **unload).raise_for_status()
    return ["globex", answer["batching"]["adapter_digest"]]


def call(server, route, naming, name):
    """Return what acme is told: the status, and the headers and body as one text."""
    entry, (method, path) = ROUTES[route], route.split()
    body = None if entry.body is None else entry.body | naming
    if "{" in path:
        # The path's parameter takes the place of `model`.
        model = body.pop("model", NAME) if body else NAME
        path = path[: path.index("{")] + model + path[path.index("}") + 1 :]
    # httpx would resolve the dots in a path, so there they stay escaped.
    body = json.loads(json.dumps(body).replace(NAME, name.replace("%2E", ".")))
    answer = server.http.request(
        method, path.replace(NAME, name), json=body, headers=ACME, **entry.options
    )
    headers = {k: v for k, v in answer.headers.items() if k not in ("date", "x-request-id")}
    return answer.status_code, f"{headers} {answer.text}"


def test_every_route_has_an_entry(walled):
    paths = walled.http.get("/openapi.json").json()["paths"]
    served = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    for route in (route for router in all_routers() for route in router.routes):
        served |= {f"{m} {route.path_format}" for m in route.methods - {"HEAD", "OPTIONS"}}
    assert served | {"GET /openapi.json"} == set(ROUTES)


@pytest.mark.parametrize("route", ROUTES)
def test_to_a_tenant_anothers_adapter_does_not_exist(walled, traces, route):
    entry = ROUTES[route]
    namings = NAMINGS if entry.named else [{}]
    status, text = call(walled, route, namings[0], OWN)
    assert status == entry.own, text
    assert not [trace for trace in traces if trace in text]
    if not (entry.named or "{" in route or NAME in str(entry.body)):
        return
    assert call(walled, route, namings[0], THEIRS)[0] == entry.theirs
    for naming in namings:
        for name in HIDDEN:
            status, text = call(walled, route, naming, name)
            # The two names are of one length, so that Content-Length is the same too.
            unknown_status, unknown = call(walled, route, naming, name.replace("globex", "nobody"))
            assert 400 <= status == unknown_status < 500
            assert text == unknown.replace("nobody", "globex")
            assert not [trace for trace in traces if trace in unknown]


def test_a_hidden_name_gets_the_404_of_a_name_that_is_just_missing(walled):
    hidden = complete(walled, THEIRS, headers=ACME)
    for headers, missing in (ACME, "acme/missing"), (None, "missing"):
        answer = complete(walled, missing, headers=headers)
        assert answer.status_code == 404
        assert answer.text.replace(missing, THEIRS) == hidden.text


def test_each_lists_its_own_adapters_and_the_operator_all(walled, traces):
    def listed(path, key, headers):
        cards = walled.http.get(path, headers=headers).json()["data"]
        return {card[key] for card in cards if not card[key].startswith("drafts")}

    assert listed("/v1/models", "id", ACME) == {"base", OWN, SHARED}
    assert listed("/v1/adapters", "name", ACME) == {OWN, SHARED}
    theirs = {THEIRS, SHARED, "globex-broken", "globex-unloaded"}
    assert listed("/v1/adapters", "name", GLOBEX) == theirs
    assert listed("/v1/adapters", "name", None) == theirs | {OWN}


def test_an_error_about_a_tenants_own_adapter_names_the_field_that_it_sent(walled):
    for fields in {"model": "globex-broken"}, {"lora": "globex-broken"}:
        error = complete(walled, headers=GLOBEX, **fields).json()["error"]
        assert (error["code"], [error["param"]]) == ("invalid_adapter", list(fields))


def test_an_error_does_not_suggest_the_hidden_adapters_in_a_visible_folder(walled, traces):
    error = complete(walled, "drafts", headers=ACME).json()["error"]
    assert error["code"] == "invalid_adapter" and "globex" not in error["message"]
    assert "not valid JSON" in complete(walled, "globex-broken", headers=GLOBEX).text


def test_only_the_wall_resolves_names():
    sources = (ROOT / "app").rglob("*.py")
    assert [file.name for file in sources if "registry.resolve(" in file.read_text()] == ["wall.py"]
