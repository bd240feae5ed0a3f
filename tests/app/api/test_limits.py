"""Large bodies and large answers. The app runs in this process, so that limits can be lowered."""

import asyncio
import json
import threading
import tracemalloc

import pytest

from app.api import body as body_module
from app.api import limits, streams
from app.generation import logprob_limit, run
from app.server import Server
from app.settings import Settings
from engines.native.client import NativeEngine
from tests.app.api.client import CHAT, COMPLETIONS, HELLO, refusal

TRITON = "/v2/models/ensemble/generate"
SHORT_CHAT = {"messages": HELLO, "max_tokens": 1}


@pytest.fixture(scope="module")
async def running(tiny_model):
    app = Server(Settings(model=str(tiny_model), device="cpu", dtype="float32"), NativeEngine)
    try:
        yield app, await app.start()
    finally:
        await app.close()


async def serve(app, path, body, send):
    """One request whose client stays connected, and takes its bytes through `send`."""
    messages = asyncio.Queue()
    messages.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
    scope = {"type": "http", "method": "POST", "path": path, "headers": [], "query_string": b""}
    await app(scope, messages.get, send)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110 - there is no event for this
            await asyncio.sleep(0.01)


@pytest.mark.parametrize(
    ("path", "field"),
    [("/tokenize", "prompt"), (COMPLETIONS, "prompt"), (TRITON, "text_input")],
)
async def test_millions_of_characters_are_refused_untokenized(
    http, service, monkeypatch, path, field
):
    monkeypatch.setattr(service.tokenizer, "encode", None)
    body = {field: " " * 8_300_000} | ({"max_tokens": 1} if path == TRITON else {})
    assert refusal(await http.post(path, json=body))["param"] == field


async def test_a_chat_does_not_wait_for_longer_texts(http, service, monkeypatch):
    encode, release, held = service.tokenizer.encode, threading.Event(), []

    def slow_if_long(text, **options):
        if len(text) > 20_000:
            held.append(text)
            release.wait(60)
        return encode(text, **options)

    monkeypatch.setattr(service.tokenizer, "encode", slow_if_long)
    long = [http.post("/tokenize", json={"prompt": "a" * 30_000}) for _ in range(8)]
    answers = asyncio.gather(*long)
    try:
        await until(lambda: len(held) >= 4)
        assert (await http.post(CHAT, json=SHORT_CHAT)).status_code == 200
        assert len(held) < 8
    finally:
        release.set()
    assert {answer.status_code for answer in await answers} == {200}


async def test_token_ids_that_are_parsed_in_pieces_give_the_same_answers(http, monkeypatch):
    ids = list(range(5, 300))
    fields = {"seed": 1, "max_tokens": 2, "echo": True, "return_token_ids": True}

    async def ask():
        bodies = [fields | {"prompt": prompt} for prompt in (ids, [ids, ids[:9]])]
        answers = [(await http.post(COMPLETIONS, json=body)).json()["choices"] for body in bodies]
        for bad in [ids, []], [*ids, 320]:
            answers.append(refusal(await http.post(COMPLETIONS, json={"prompt": bad})))
        return answers, (await http.post("/detokenize", json={"tokens": ids})).json()["prompt"]

    expected = await ask()
    monkeypatch.setattr(limits, "JSON_VALUES", 10)
    assert await ask() == expected


async def test_stalled_uploads_give_way_and_the_budget_comes_back(http, monkeypatch):
    monkeypatch.setattr(limits, "BODIES_BYTES", 2**20)
    budget, finish = body_module._BUDGET, asyncio.Event()
    padded = json.dumps(SHORT_CHAT).encode() + b" " * 400_000

    async def stalled():
        yield padded
        await finish.wait()

    uploads = [asyncio.create_task(http.post(CHAT, content=stalled())) for _ in range(3)]
    await until(lambda: budget.used > 1_000_000)
    assert (await http.post(CHAT, json=SHORT_CHAT)).status_code == 200
    assert not any(upload.done() for upload in uploads)
    assert (await http.post(CHAT, content=padded)).status_code == 200
    dropped = await uploads[0]
    assert refusal(dropped, 503)["code"] == "server_overloaded" and dropped.headers["retry-after"]
    finish.set()
    assert [(await upload).status_code for upload in uploads[1:]] == [200, 200]
    assert budget.used == 0


@pytest.mark.parametrize(("ordinary", "statuses"), [(1, [200, 503]), (3, [503, 503, 200, 503])])
async def test_huge_bodies_leave_ordinary_uploads_their_quarter(
    http, monkeypatch, ordinary, statuses
):
    monkeypatch.setattr(limits, "BODIES_BYTES", 4 * 2**20)
    budget, finish, uploads = body_module._BUDGET, asyncio.Event(), []

    def padded(size):
        return json.dumps(SHORT_CHAT).encode() + b" " * size

    async def stalled(size):
        yield padded(size)
        await finish.wait()

    for size in [600_000] * ordinary + [1_200_000]:
        used = budget.used
        uploads.append(asyncio.create_task(http.post(CHAT, content=stalled(size))))
        await until(lambda used=used: budget.used > used)
    assert (await http.post(CHAT, content=padded(2_000_000))).status_code == 200
    finish.set()
    assert [(await upload).status_code for upload in uploads] == statuses
    assert budget.used == 0


async def test_a_body_is_charged_until_its_answer_is_sent(running, http, monkeypatch):
    monkeypatch.setattr(limits, "BODIES_BYTES", 2**19)
    large, statuses = SHORT_CHAT | {"user": " " * 400_000}, []

    async def send(message):
        if message["type"] == "http.response.start":
            for body in large, SHORT_CHAT:
                statuses.append((await http.post(CHAT, json=body)).status_code)

    await serve(running[0], CHAT, large, send)
    assert statuses == [503, 200] and body_module._BUDGET.used == 0


SCORED = {"n": 3, "seed": 2, "max_tokens": 20, "ignore_eos": True, "return_token_ids": True}
ECHO = SCORED | {"prompt": ["one 🦜", "a"], "echo": True, "logprobs": 3}
SCORED_CHAT = SCORED | {"messages": HELLO, "logprobs": True, "top_logprobs": 3}
SCORED_TRITON = {"text_input": "a", "max_tokens": 9, "seed": 2, "return_log_probs": True}


@pytest.mark.parametrize("buffered", [0, 2**20])
@pytest.mark.parametrize(
    ("path", "body"), [(COMPLETIONS, ECHO), (CHAT, SCORED_CHAT), (TRITON, SCORED_TRITON)]
)
async def test_an_answer_written_in_pieces_is_the_same(http, monkeypatch, path, body, buffered):
    whole = (await http.post(path, json=body)).json()
    monkeypatch.setattr(streams, "_INLINE_ENTRIES", 0)
    monkeypatch.setattr(streams, "_BUFFERED_BYTES", buffered)
    response = await http.post(path, json=body)
    assert response.headers.get("content-length") == (
        str(len(response.content)) if buffered else None
    )
    varying = dict.fromkeys(["id", "created", "batching", "usage"])
    assert response.json() | varying == whole | varying


@pytest.mark.parametrize("stream", [False, True])
async def test_a_long_echo_for_many_choices_never_lies_in_memory_whole(
    running, monkeypatch, stream
):
    monkeypatch.setattr(streams, "_BUFFERED_BYTES", 2**18)
    sizes = []

    async def send(message):
        sizes.append(len(message.get("body", b"")))

    body = {"prompt": [5] * 300, "n": 64, "echo": True, "logprobs": 20, "max_tokens": 1}
    tracemalloc.start()
    try:
        await serve(running[0], COMPLETIONS, body | {"stream": stream}, send)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sum(sizes) > 10**7 and max(sizes) < 2**19 and peak < sum(sizes)


OPEN_CHAT = {"messages": HELLO, "logprobs": True, "top_logprobs": 9}
ENDLESS = {"logit_bias": {"5": 100}}


@pytest.fixture
def few_entries(monkeypatch):
    monkeypatch.setattr(logprob_limit, "MAX_ENTRIES", 5000)
    # One turn's deltas must be far below the limit, as they are at its real value.
    monkeypatch.setattr(run, "_DELTAS_PER_TURN", 16)


async def test_a_request_for_too_many_logprobs_is_refused_at_once(http):
    body = {"prompt": ["a"] * 8, "n": 128, "max_tokens": 1000, "logprobs": 20}
    error = refusal(await http.post(COMPLETIONS, json=body))
    assert (error["code"], error["param"]) == ("too_many_logprobs", "logprobs")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, OPEN_CHAT | {"max_tokens": 501}),
        (CHAT, OPEN_CHAT | {"min_tokens": 501}),
        (CHAT, OPEN_CHAT | {"ignore_eos": True}),
        (COMPLETIONS, {"prompt": "a", "best_of": 100, "max_tokens": 51}),
        (TRITON, SCORED_TRITON | {"num_return_sequences": 100, "max_tokens": 51}),
    ],
    ids=range(5),
)
async def test_every_route_counts_what_is_asked_for(
    http, service, monkeypatch, few_entries, path, body
):
    monkeypatch.setattr(service.engine, "generate", None)
    assert refusal(await http.post(path, json=body))["code"] == "too_many_logprobs"


async def test_a_chat_without_max_tokens_is_counted_as_it_grows(http, few_entries):
    ends_at_once = {"logit_bias": {"2": 100}}
    assert (await http.post(CHAT, json=OPEN_CHAT | ends_at_once)).status_code == 200
    assert refusal(await http.post(CHAT, json=OPEN_CHAT | ENDLESS))["code"] == "too_many_logprobs"


async def lagging_stream(app, service, body):
    """The events of a stream whose client reads nothing until the engine is done with it."""
    parts = []

    async def send(message):
        parts.append(message.get("body", b""))
        if len(parts) == 2:
            await until(lambda: not service.engine.load.running)
            await asyncio.sleep(0.2)

    await serve(app, CHAT, body | {"stream": True}, send)
    *events, done, _ = b"".join(parts).split(b"\n\n")
    assert done == b"data: [DONE]"
    return [json.loads(event.removeprefix(b"data: ")) for event in events]


async def test_a_stream_counts_only_what_its_client_has_yet_to_read(running, http, few_entries):
    prompt_reader = await http.post(CHAT, json=OPEN_CHAT | ENDLESS | {"stream": True})
    assert '"finish_reason":"length"' in prompt_reader.text
    *_, last = await lagging_stream(*running, OPEN_CHAT | ENDLESS)
    assert last["error"]["code"] == "too_many_logprobs"


async def test_a_lagging_reader_loses_nothing(running, http):
    body = SCORED_CHAT | {"max_tokens": 400, "temperature": 0}
    whole = (await http.post(CHAT, json=body)).json()
    events = await lagging_stream(*running, body)
    assert events[-1]["batching"]["steps"] >= 400
    for expected in whole["choices"]:
        parts = [c for e in events for c in e["choices"] if c["index"] == expected["index"]]
        scores = [entry for c in parts if c["logprobs"] for entry in c["logprobs"]["content"]]
        assert [t for c in parts for t in c["token_ids"]] == expected["token_ids"]
        assert [s["token"] for s in scores] == [s["token"] for s in expected["logprobs"]["content"]]
