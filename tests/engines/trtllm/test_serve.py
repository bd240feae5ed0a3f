"""Through `loraplex serve --engine trtllm`, with the stand-in as the package."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.engines.contract.harness import PROMPT
from tests.engines.trtllm import standin
from tests.support.added_tokens import TokenAdapter
from tests.support.oracle import Oracle
from tests.support.server import Server, eventually

IDS = {"return_token_ids": True, "ignore_eos": True}


def serve(version, model, *flags):
    flags = ("--engine", "trtllm", "--device", "auto", *flags)
    return Server(model, *flags, env=standin.environment(version))


@pytest.fixture(scope="module")
def server(tiny_model, tiny_adapters, root):
    options = (
        "--engine-option",
        "lora_config.max_lora_rank=16",
        "--pin",
        "red",
        "--adapters",
        root,
    )
    with serve("1.2.1", tiny_model, "--adapters", tiny_adapters, *options) as running:
        yield running


def complete(server, model="base", extra=IDS, **fields):
    fields = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0} | fields
    return server.openai.completions.create(model=model, extra_body=extra, **fields)


def test_an_adapter_answers_as_peft_does(server, tiny_model, tiny_adapters):
    answer = complete(server, "red", logprobs=0)
    [choice] = answer.choices
    oracle = Oracle(tiny_model, tiny_adapters / "red")
    oracle.check_greedy(PROMPT, choice.token_ids, choice.logprobs.token_logprobs)
    assert (answer.batching["adapter_source"], answer.batching["steps"]) == ("device", None)
    assert "TensorRT-LLM 1.2.1" in server.log


def test_a_mix_answers_as_peft_does(server, tiny_model, tiny_adapters):
    scales = {"red": 0.5, "green": -1.0}
    lora = [{"name": name, "scale": scale} for name, scale in scales.items()]
    answer = complete(server, extra=IDS | {"lora": lora})
    oracle = Oracle.of_mix(tiny_model, {tiny_adapters / name: s for name, s in scales.items()})
    assert (answer.model, answer.choices[0].token_ids) == ("(mix)", oracle.greedy(PROMPT, 8))


def test_added_tokens_are_refused_by_name(server, tiny_model, root):
    TokenAdapter(tiny_model, root / "own")
    with pytest.raises(openai.BadRequestError, match=r"added tokens, which the engine \(TensorRT"):
        complete(server, "own")


def test_a_choice_is_replayed_by_its_seed(server):
    last = complete(server, "green", n=3, seed=7, temperature=1).choices[2]
    assert complete(server, "green", seed=last.seed, temperature=1).choices[0].text == last.text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": 2},
        {"logprobs": 0, "echo": True},
        {"logprobs": 0, "temperature": 0.5},
        {"model": "blue"},
        {"extra": {"lora": [{"name": "green"}, {"name": "blue"}]}},
    ],
    ids=str,
)
def test_what_the_release_cannot_do_is_a_400_that_names_it(server, fields, stream):
    with pytest.raises(openai.BadRequestError, match=r"TensorRT-LLM 1\.2\.1"):
        complete(server, stream=stream, **fields)


def test_classifying_is_refused_by_name(server):
    error = server.http.post("/classify", json={"model": "red", "input": "a"}).json()["error"]
    assert error["code"] == "unsupported_parameter"
    assert "A classifier head is not supported by the engine (TensorRT-LLM" in error["message"]


def test_a_forced_tool_call_follows_its_schema(server):
    parameters = {
        "type": "object",
        "properties": {"on": {"type": "boolean"}},
        "required": ["on"],
        "additionalProperties": False,
    }
    answer = server.openai.chat.completions.create(
        model="red",
        messages=[{"role": "user", "content": "Lights."}],
        tools=[{"type": "function", "function": {"name": "lamp", "parameters": parameters}}],
        tool_choice={"type": "function", "function": {"name": "lamp"}},
        max_tokens=80,
        seed=1,
    )
    arguments = json.loads(answer.choices[0].message.tool_calls[0].function.arguments)
    assert arguments in ({"on": True}, {"on": False})


def settled_steps(server):
    """The sum and count of `loraplex_step_requests`, once three polls have brought no more."""
    readings = []

    def settled():
        readings.append(server.metric("loraplex_step_requests_count"))
        return len(readings) > 15 and readings[-1] == readings[-16]

    eventually(settled)
    return server.metric("loraplex_step_requests_sum"), readings[-1]


def test_the_coalescing_ratio_counts_requests_not_choices(server):
    start = settled_steps(server)
    complete(server, n=8, temperature=1)
    alone = settled_steps(server)
    with ThreadPoolExecutor(4) as clients:
        list(clients.map(lambda _: complete(server, max_tokens=100), range(4)))
    together = settled_steps(server)
    assert alone[0] - start[0] == alone[1] - start[1] > 0
    assert (together[0] - alone[0]) / (together[1] - alone[1]) > 3


def test_a_stop_string_and_a_disconnect_abort_the_work(server):
    text = complete(server).choices[0].text
    stop = next(character for character in text if character.isascii())
    _, before = settled_steps(server)
    assert complete(server, max_tokens=1000, stop=[stop]).choices[0].finish_reason == "stop"
    with complete(server, max_tokens=1000, stream=True) as stream:
        next(stream)
    assert settled_steps(server)[1] - before < 1000


def test_a_killed_worker_fails_the_stream_and_ends_the_server(tiny_model):
    with serve("1.3.0", tiny_model) as server:
        stream = complete(server, max_tokens=1000, stream=True)
        next(stream)
        children = psutil.Process(server.process.pid).children()
        [worker] = [child for child in children if "mpi4py.futures.server" in child.cmdline()]
        worker.kill()
        with pytest.raises(openai.APIError, match="lost a worker process"):
            list(stream)
        assert server.process.wait(60) != 0


def test_a_prebuilt_engine_is_served_and_shut_down(prebuilt, tiny_model, tiny_adapters):
    with serve("1.2.1", prebuilt, "--adapters", tiny_adapters) as server:
        expected = Oracle(tiny_model, tiny_adapters / "green").greedy(PROMPT, 8)
        assert complete(server, "green").choices[0].token_ids == expected
        children = psutil.Process(server.process.pid).children()
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert children and not any(child.is_running() for child in children)
