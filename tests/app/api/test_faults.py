"""What cannot be timed or caused from outside. The app runs in this process, on a real engine."""

import asyncio
import json
import shutil
import threading

import msgspec
import pytest

from app.api import limits
from app.generation.run import Run
from app.server import Server
from app.settings import Settings
from engines.native.client import NativeEngine
from engines.protocol import EngineError
from tests.app.api.client import CHAT, COMPLETIONS, HELLO, refusal
from tests.app.api.pieces import WEATHER
from tests.app.api.responses_client import RESPONSES, read_events

GREEDY = {"prompt": "a", "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tiny_adapters, tmp_path_factory):
    folder = tmp_path_factory.mktemp("changing")
    for name in "red", "blue":
        shutil.copytree(tiny_adapters / name, folder / name)
    return folder


@pytest.fixture(scope="module")
async def running(tiny_model, folder):
    flags = {"served_model_name": "org/base", "device": "cpu", "dtype": "float32"}
    app = Server(Settings(model=str(tiny_model), adapters=[folder], **flags), NativeEngine)
    try:
        yield app, await app.start()
    finally:
        await app.close()


async def serve_stream(app, body, send):
    """One streamed request whose client stays connected, and takes its bytes through `send`."""
    messages = asyncio.Queue()
    content = json.dumps(GREEDY | {"stream": True, "max_tokens": 1000} | body).encode()
    messages.put_nowait({"type": "http.request", "body": content})
    scope = {"type": "http", "method": "POST", "path": COMPLETIONS, "headers": []}
    await app(scope | {"query_string": b""}, messages.get, send)


async def test_a_models_id_may_hold_slashes(http):
    assert (await http.get("/v1/models/org/base")).json()["id"] == "org/base"
    assert (await http.get("/v1/models/org/base:red")).json()["parent"] == "org/base"
    refusal(await http.get("/v1/models/org/other"), 404)
    body = {"text_input": "a", "max_tokens": 1}
    answer = await http.post("/v2/models/org/base/generate", json=body)
    assert answer.json()["model_name"] == "org/base"


@pytest.mark.parametrize("stream", [False, True])
async def test_an_adapter_that_the_engine_refuses_is_a_400_even_in_a_stream(
    http, folder, tiny_adapters, stream
):
    name = f"cut-{stream}"
    weights = shutil.copytree(tiny_adapters / "red", folder / name) / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes().replace(b"layers.1.", b"layers.7."))
    error = refusal(await http.post(COMPLETIONS, json=GREEDY | {"model": name, "stream": stream}))
    assert error["code"] == "invalid_adapter" and "layers.7" in error["message"]


async def test_an_adapter_replaced_just_before_it_is_read_is_looked_up_again(
    http, service, folder, monkeypatch
):
    blue = (await http.post(COMPLETIONS, json=GREEDY | {"model": "blue"})).json()
    shutil.copytree(folder / "red", folder / "swapped")
    generate, versions = service.engine.generate, []

    def swap_then_generate(request):
        if not versions:
            shutil.copytree(folder / "blue", folder / "swapped", dirs_exist_ok=True)
        versions.append(request.adapter.version)
        return generate(request)

    monkeypatch.setattr(service.engine, "generate", swap_then_generate)
    answer = (await http.post(COMPLETIONS, json=GREEDY | {"model": "swapped"})).json()
    assert len(set(versions)) == 2
    assert answer["batching"]["adapter_digest"] == blue["batching"]["adapter_digest"]
    assert not service.registry.in_flight and not service.admission.queued


async def test_an_adapter_that_keeps_changing_is_given_up(http, service, folder, monkeypatch):
    config = shutil.copytree(folder / "red", folder / "restless") / "adapter_config.json"
    generate = service.engine.generate

    def touch_then_generate(request):
        config.write_text(config.read_text() + " ")
        return generate(request)

    monkeypatch.setattr(service.engine, "generate", touch_then_generate)
    error = refusal(await http.post(COMPLETIONS, json=GREEDY | {"model": "restless"}))
    assert error["code"] == "invalid_adapter"
    assert not service.registry.in_flight and not service.admission.queued


@pytest.mark.parametrize(
    ("feature", "fields"),
    [
        ("seed", {"seed": 1}),
        ("penalties", {"presence_penalty": 1}),
        ("penalties", {"frequency_penalty": 1}),
        ("penalties", {"repetition_penalty": 1.1}),
        ("min_p", {"min_p": 0.1}),
        ("min_tokens", {"min_tokens": 1}),
        ("logit_bias", {"logit_bias": {5: 1}}),
        ("bad_words", {"bad_words": ["a"]}),
        ("top_logprobs", {"logprobs": 1}),
        ("prompt_logprobs", {"echo": True, "logprobs": 0}),
        ("guide", {"response_format": {"type": "json_object"}}),
        ("guide", {"tools": [WEATHER], "tool_choice": "required", "messages": HELLO}),
        ("guide", {"guided_regex": "a+"}),
        ("cache_salt", {"cache_salt": "s"}),
        ("prompt_logprobs", {"prompt_logprobs": 0}),
        ("priority", {"priority": 1}),
    ],
)
async def test_what_the_engine_cannot_honour_is_refused_with_its_reason(
    http, service, monkeypatch, feature, fields
):
    info = msgspec.structs.replace(service.engine.info, unsupported={feature: "It would be lost."})
    monkeypatch.setattr(service.engine, "info", info)
    path, prompt = (CHAT, {}) if "messages" in fields else (COMPLETIONS, {"prompt": "a"})
    error = refusal(await http.post(path, json=prompt | fields))
    assert error["param"] == next(iter(fields)) and "It would be lost." in error["message"]
    plain = await http.post(COMPLETIONS, json={"prompt": "a", "max_tokens": 1, "logprobs": 0})
    assert (plain.json()["choices"][0]["seed"] is None) == (feature == "seed")


@pytest.mark.parametrize(
    "fields",
    [
        {"allowed_token_ids": [5]},
        {"logprob_token_ids": [5], "logprobs": 0},
        {"prompt_logprobs": 0},
        {"priority": -1},
    ],
    ids=str,
)
async def test_an_engine_of_the_first_release_never_gets_a_field_that_it_would_ignore(
    http, service, monkeypatch, fields
):
    info = msgspec.structs.replace(service.engine.info, opted_in=frozenset())
    monkeypatch.setattr(service.engine, "info", info)
    error = refusal(await http.post(COMPLETIONS, json={"prompt": "a"} | fields))
    assert (error["param"], error["code"]) == (next(iter(fields)), "unsupported_parameter")
    echoed = {"prompt": "a b", "max_tokens": 1, "echo": True, "logprobs": 1, "priority": 0}
    assert (await http.post(COMPLETIONS, json=echoed)).status_code == 200


def test_the_service_keeps_its_released_attribute_names(service):
    assert service.catalog is service.registry and service.traffic is service.admission


async def test_an_empty_prompt_is_refused_where_there_is_no_bos(http, service, monkeypatch):
    monkeypatch.setattr(service.tokenizer, "bos_token_id", None)
    assert "BOS" in refusal(await http.post(COMPLETIONS, json={"prompt": ""}))["message"]


async def test_a_huge_prompt_is_tokenized_off_the_loop_and_only_in_part(http, service, monkeypatch):
    encode, calls = service.tokenizer.encode, []

    def watched(text, **options):
        calls.append((len(text), threading.current_thread() is threading.main_thread()))
        return encode(text, **options)

    monkeypatch.setattr(service.tokenizer, "encode", watched)
    text = "word " * 400_000
    refusal(await http.post(COMPLETIONS, json={"prompt": text}))
    refusal(await http.post(CHAT, json={"messages": [{"role": "user", "content": text}]}))
    assert calls and all(size < 10_000 and not on_loop for size, on_loop in calls)


async def test_a_client_that_takes_no_bytes_is_dropped_in_the_end(running, service, monkeypatch):
    monkeypatch.setattr(limits, "STALLED_READER_SECONDS", 0.05)

    async def full_socket(message):
        if message["type"] == "http.response.body":
            await asyncio.Event().wait()

    await serve_stream(running[0], {"model": "red"}, full_socket)
    assert not service.registry.in_flight
    while service.engine.load.running:  # noqa: ASYNC110 - the engine has no event for this
        await asyncio.sleep(0.01)
    assert service.engine.load.kv_usage == 0


@pytest.mark.parametrize("good_reads", [0, 1])
async def test_a_failure_inside_a_responses_stream_ends_it_as_failed(
    http, service, monkeypatch, good_reads
):
    next_deltas, reads = Run.next_deltas, []

    async def read_then_fail(run):
        if len(reads) == good_reads:
            raise EngineError("The engine stopped.")
        reads.append(run)
        return await next_deltas(run)

    monkeypatch.setattr(Run, "next_deltas", read_then_fail)
    body = {"model": "red", "input": "a", "stream": True, "ignore_eos": True, "top_logprobs": 1}
    sent = await http.post(RESPONSES, json=body | {"logit_bias": {70: 100}})
    created, *_, error, failed = read_events(sent.text)
    assert created["type"] == "response.created" and failed["type"] == "response.failed"
    assert error["code"] == error["error"]["code"] == "engine_unavailable"
    assert failed["response"]["error"] == {"code": "server_error", "message": error["message"]}
    assert [item["status"] for item in failed["response"]["output"]] == ["incomplete"] * good_reads
    assert not service.registry.in_flight


async def test_a_failure_inside_a_stream_is_an_error_event(running, service):
    """Last in this file, since it closes the engine."""
    bodies = []

    async def send(message):
        bodies.append(message.get("body", b""))
        if len(bodies) == 2:
            await service.engine.close()

    await serve_stream(running[0], {"model": "red"}, send)
    *_, failure, done, _ = b"".join(bodies).split(b"\n\n")
    assert json.loads(failure.removeprefix(b"data: "))["error"]["type"] == "server_error"
    assert done == b"data: [DONE]" and not service.registry.in_flight
