"""Chats without `max_tokens` neither reserve the whole context nor are cut short."""

import pytest

from tests.engines.contract.harness import EOS
from tests.engines.trtllm.check.steps import serving

CROWD = 12


@pytest.fixture(scope="module")
def server(model):
    with serving.serve(model) as running:
        yield running


def chat(server, length):
    """A random model has no reason to stop, so the end token is made to come just at `length`."""
    answer = server.openai.chat.completions.create(
        model="base",
        messages=[{"role": "user", "content": "Tell me all."}],
        temperature=0,
        logit_bias={str(EOS): 100},
        extra_body={"min_tokens": length},
        timeout=600,
    )
    assert answer.choices[0].finish_reason == "stop"
    assert length <= answer.usage.completion_tokens <= length + 1


def test_a_crowd_runs_together(server, record_property):
    together, _ = serving.requests_per_step(
        server, lambda: serving.at_once(lambda _: chat(server, 200), range(CROWD))
    )
    record_property("crowd", f"{together:.1f} of {CROWD} chats a step, with KV for 2 full contexts")
    assert together > CROWD / 3, "the chats waited for each other"


def test_a_long_chat_reaches_its_end(server):
    chat(server, 2500)  # This takes several stretches.
