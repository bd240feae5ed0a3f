"""Adapters that come, change and go under a real server."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.adapters.folders import CONFIG, WEIGHTS, train
from tests.adapters.serving import Stream, admin, ask, body, cards, check, models, put, refusal
from tests.support.server import eventually


@pytest.fixture
def folder(root, request):
    """A place for an adapter that is named after the test."""
    yield root / request.node.name
    shutil.rmtree(root / request.node.name, ignore_errors=True)


def held(server):
    return server.metric("loraplex_adapter_cache_bytes", tier="host")


def idle(server):
    gauges = ("requests_running", "requests_waiting", "kv_cache_usage_ratio")
    return not any(server.metric(f"loraplex_{gauge}") for gauge in gauges)


@pytest.fixture
def empty(live):
    """The server with no adapter in memory."""
    for name, card in cards(live).items():
        if card["status"] == "ready":
            admin(live, "unload", name)
    eventually(lambda: not held(live))


def test_a_folder_is_unread_until_its_first_use(live, folder, versions, oracles):
    name = put(versions[0], folder).name
    assert cards(live)[name]["status"] == "unread"
    batching = check(ask(live, name), oracles[0])["batching"]
    assert batching["adapter_source"] == "disk"
    card = eventually(lambda: (card := cards(live)[name])["in_flight"] == 0 and card)
    assert card.pop("bytes") > 0
    assert card == {
        "name": name, "status": "ready", "tier": "device", "ranks": [8], "format": "peft",
        "digest": batching["adapter_digest"], "pinned": False, "in_flight": 0, "error": None,
    }  # fmt: skip


def test_one_long_prompt_gets_each_adapters_own_answer(live, root, versions, oracles):
    for name, version in zip("ab", versions, strict=False):
        put(version, root / name)
    check(ask(live, "a"), oracles[0])
    assert check(ask(live, "a"), oracles[0])["usage"]["prompt_tokens_details"]["cached_tokens"]
    check(ask(live, "b"), oracles[1])
    assert (cards(live)["a"]["tier"], cards(live)["b"]["tier"]) == ("host", "device")


def test_replaced_files_answer_at_once_and_running_requests_finish_on_the_old(
    live, empty, folder, versions, oracles
):
    name = put(versions[0], folder).name
    running = Stream(live, name, n=1)
    one = held(live)
    put(versions[1], folder)
    check(ask(live, name), oracles[1])
    running.check(oracles[0])
    eventually(lambda: held(live) == one)


def test_a_first_copy_is_a_clear_error_until_it_ends(live, folder, versions, oracles):
    folder.mkdir()
    assert "Wait for the copy" in refusal(ask(live, folder.name))
    shutil.copy(versions[0] / CONFIG, folder)
    (folder / WEIGHTS).write_bytes((versions[0] / WEIGHTS).read_bytes()[:20_000])
    assert "cut short" in refusal(ask(live, folder.name))
    shutil.copy(versions[0] / WEIGHTS, folder)
    check(ask(live, folder.name), oracles[0])


@pytest.mark.parametrize(
    "temporary",
    [f".{WEIGHTS}.Xy12aB", ".cache/huggingface/download/abc.incomplete"],
    ids=["rsync", "hf"],
)
def test_a_new_config_is_not_mixed_with_old_weights_that_are_being_replaced(
    live, folder, versions, oracles, temporary
):
    name = put(versions[0], folder).name
    check(ask(live, name), oracles[0])
    (folder / temporary).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(versions[1] / WEIGHTS, folder / temporary)
    shutil.copy(versions[1] / CONFIG, folder)
    check(ask(live, name), oracles[0])
    old = cards(live)[name]["digest"]
    (folder / temporary).rename(folder / WEIGHTS)
    eventually(lambda: ask(live, name).json()["batching"]["adapter_digest"] != old)
    check(ask(live, name), oracles[1])


def test_requests_during_overwrites_get_one_version_or_another(live, folder, versions, oracles):
    name, digests = folder.name, set()
    for version, oracle in zip(versions[:2], oracles, strict=False):
        put(version, folder)
        digests.add(check(ask(live, name), oracle)["batching"]["adapter_digest"])

    def overwrite():
        for version in versions[:2] * 2:
            shutil.copy(version / CONFIG, folder)
            time.sleep(0.05)
            shutil.copy(version / WEIGHTS, folder)
            time.sleep(0.7)

    copier = threading.Thread(target=overwrite)
    copier.start()
    while copier.is_alive():
        response = ask(live, name, max_tokens=1)
        if response.status_code == 200:
            assert response.json()["batching"]["adapter_digest"] in digests
        else:
            assert "copy" in refusal(response)


def test_new_and_deleted_folders_are_noticed_unasked(live, empty, folder, versions, oracles):
    name = put(versions[0], folder).name
    eventually(lambda: name in models(live))
    check(ask(live, name), oracles[0])
    shutil.rmtree(folder)
    eventually(lambda: name not in models(live) and not held(live))
    refusal(ask(live, name), 404)


def test_unloading_lets_running_requests_finish_and_then_frees_the_memory(
    live, empty, folder, versions, oracles
):
    name = put(versions[0], folder).name
    assert len(ask(live, name, n=16, temperature=1).json()["choices"]) == 16
    Stream(live, name, n=4).cancel()
    running = Stream(live, name)
    assert admin(live, "unload", name).json()["status"] == "unloaded"
    assert "was unloaded" in refusal(ask(live, name), 404)
    assert name not in models(live)
    running.check(oracles[0])
    eventually(lambda: idle(live) and not held(live) and not cards(live)[name]["in_flight"])
    refusal(admin(live, "unload", name), 404)


def test_an_unloaded_name_returns_when_loaded_or_changed(live, folder, versions, oracles):
    name = put(versions[0], folder).name
    admin(live, "unload", name)
    assert admin(live, "load", name, folder).json()["status"] == "ready"
    check(ask(live, name), oracles[0])
    admin(live, "unload", name)
    put(versions[1], folder)
    eventually(lambda: name in models(live))
    check(ask(live, name), oracles[1])


def test_cancelled_requests_leave_the_only_place_free(live, root, versions, oracles):
    for name, version in zip(("running", "queued", "next"), versions, strict=True):
        put(version, root / name)
        admin(live, "load", name, name)
    running = Stream(live, "running", n=16)
    with pytest.raises(httpx.ReadTimeout):
        live.http.post("/v1/completions", json=body("queued"), timeout=0.2)
    running.cancel()
    check(ask(live, "next"), oracles[2])
    eventually(lambda: idle(live) and not any(card["in_flight"] for card in cards(live).values()))


def test_fifty_requests_for_a_cold_adapter_cause_one_read(live, folder, versions):
    name = put(versions[0], folder).name
    before = live.metric("loraplex_adapter_load_seconds_count")
    with ThreadPoolExecutor(50) as pool:
        responses = list(pool.map(lambda _: ask(live, name, max_tokens=1), range(50)))
    assert {response.status_code for response in responses} == {200}
    assert live.metric("loraplex_adapter_load_seconds_count") == before + 1


def test_an_adapter_over_the_budget_is_a_400_that_names_the_flag(live, tiny_model, folder):
    train(tiny_model, folder, r=256)
    assert "--adapter-memory" in refusal(ask(live, folder.name))
    assert "--adapter-memory" in cards(live)[folder.name]["error"]


def test_a_loaded_name_is_replaced_only_on_request_and_only_by_a_sound_folder(
    live, folder, versions, oracles
):
    old, new = put(versions[0], folder / "v1"), put(versions[1], folder / "v2")
    assert admin(live, "load", "team/sql", old).status_code == 200
    assert admin(live, "load", "team/sql", old).status_code == 200
    assert "load_inplace" in refusal(admin(live, "load", "team/sql", new))
    assert "one level down" in refusal(admin(live, "load", "team/sql", folder, load_inplace=True))
    check(ask(live, "team/sql"), oracles[0])
    relative = f"{folder.name}/v2"
    assert admin(live, "load", "team/sql", relative, load_inplace=True).status_code == 200
    check(ask(live, "base:team/sql"), oracles[1])
    assert admin(live, "unload", "team/sql").status_code == 200
    assert "team/sql" not in cards(live)


def test_a_pin_holds_its_place_through_a_new_version(live, root, folder, versions, oracles):
    name, other = put(versions[0], folder).name, put(versions[2], root / "crowded-out").name
    first = admin(live, "load", name, folder, pinned=True).json()
    assert (first["pinned"], first["tier"]) == (True, "device")
    assert "--max-loras" in refusal(ask(live, other))
    put(versions[1], folder)
    eventually(
        lambda: (c := cards(live)[name])["tier"] == "device" and c["digest"] != first["digest"]
    )
    assert "--max-loras" in refusal(ask(live, other))
    check(ask(live, name), oracles[1])
    assert not admin(live, "load", name, folder, pinned=False).json()["pinned"]
    check(ask(live, other), oracles[2])


@pytest.mark.parametrize("verb", ["load", "unload"])
def test_changing_adapters_needs_the_admin_key(live, server, verb):
    route, fields = f"/v1/{verb}_lora_adapter", {"lora_name": "red"}
    refusal(live.http.post(route, json=fields), 401)
    assert "--admin-key" in refusal(server.http.post(route, json=fields), 403)


@pytest.mark.parametrize(
    "name", ["", "a,b", "base", "two\nlines", pytest.param("x" * 256, id="long"), 7]
)
def test_the_load_route_refuses_unusable_names(live, folder, versions, name):
    assert "name" in refusal(admin(live, "load", name, put(versions[0], folder)))


def test_a_folder_with_an_unusable_name_is_reported(live, root, versions):
    reasons = {"a,b": "comma", "base": "base model", "caf\udce9": "printable"}
    for name in reasons:
        put(versions[0], root / name)
    eventually(lambda: all(cards(live)[ascii(name)[1:-1]]["error"] for name in reasons))
    for name, reason in reasons.items():
        assert reason in cards(live)[ascii(name)[1:-1]]["error"]
    assert "comma" in refusal(ask(live, "a,b"))
    assert ask(live, "base").json()["batching"]["adapter_digest"] is None
    assert models(live).count("base") == 1


def test_a_runs_folder_is_served_as_it_lies(live, folder, versions, oracles):
    run = folder.name
    first, second = f"{run}/checkpoint-1", f"{run}/checkpoint-2"
    folder.mkdir()
    eventually(lambda: run in cards(live))
    put(versions[0], folder / "checkpoint-1")
    put(versions[1], folder / "checkpoint-2")
    eventually(lambda: {first, second} <= set(models(live)) and run not in cards(live))
    check(ask(live, second), oracles[1])
    assert first in refusal(ask(live, run))
    assert live.http.get(f"/v1/models/{first}").json()["id"] == first
    for path in first, f"{first}/versions/1", first.replace("/", "%2F"):
        answer = live.http.post(f"/v2/models/{path}/generate", json={"text_input": "the fox"})
        assert answer.json()["model_name"] == first
    put(versions[2], folder)
    eventually(lambda: {run, first, second} <= set(models(live)))
    check(ask(live, run), oracles[2])
    check(ask(live, first), oracles[0])


@pytest.mark.parametrize("file", [CONFIG, WEIGHTS])
def test_an_unusable_folder_is_no_model_until_it_is_repaired(live, root, versions, file):
    name = f"damaged/{file}"
    (put(versions[0], root / name) / file).write_text("damaged")
    refusal(ask(live, name))
    assert name not in models(live) and cards(live)[name]["status"] == "unusable"
    eventually(lambda: f"code=invalid_adapter model={name}" in live.log)
    put(versions[0], root / name)
    eventually(lambda: name in models(live))
