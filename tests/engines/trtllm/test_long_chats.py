"""Chats without `max_tokens` through a server, with stretches of their true length."""

from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from engines.trtllm.stretches import LAST_STRETCH, STRETCH
from tests.engines.trtllm.test_serve import serve
from tests.support.models import make_model

pytestmark = pytest.mark.external

CONTEXT = 2 * LAST_STRETCH


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its KV cache holds one whole context."""
    model = make_model(tmp_path_factory.mktemp("long"), max_position_embeddings=CONTEXT)
    with serve("1.2.1", model, "--engine-option", f"kv_cache_config.max_tokens={CONTEXT}") as ready:
        yield ready


def chat(server, **fields):
    messages = [{"role": "user", "content": "Go on."}]
    return server.openai.chat.completions.create(model="base", messages=messages, extra_body=fields)


def test_a_crowd_runs_together_past_a_stretch_and_a_seed_repeats(server):
    fields = {"min_tokens": STRETCH + 10, "logit_bias": {2: 100}, "seed": 1}
    with ThreadPoolExecutor(4) as clients:
        replies = list(clients.map(lambda _: chat(server, **fields), range(4)))
    ends = {(reply.usage.completion_tokens, reply.choices[0].finish_reason) for reply in replies}
    assert ends == {(STRETCH + 11, "stop")}
    assert len({reply.choices[0].message.content for reply in replies}) == 1
    steps = server.metric("loraplex_step_sequences_count")
    assert server.metric("loraplex_step_sequences_sum") / steps > 3.5


def test_structured_output_ends_at_its_bound_and_the_log_says_why(server):
    reply = chat(server, structured_outputs={"regex": "([0-9]{1000}){100}"})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (8192, "length")
    assert "Set max_tokens to allow more" in server.log


def test_a_chat_just_after_a_worker_died_fails_and_the_server_exits(tiny_model):
    with serve("1.2.1", tiny_model) as server:
        chat(server, max_tokens=1)
        children = psutil.Process(server.process.pid).children()
        [worker] = [child for child in children if "mpi4py.futures.server" in child.cmdline()]
        worker.kill()
        with pytest.raises(openai.InternalServerError):
            chat(server)
        assert server.process.wait(60) == 1
        assert "lost a worker process" in server.log
