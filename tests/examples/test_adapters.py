"""The committed example adapters, on the real model, through a real server."""

import json

import pytest

from tests.support.models import REAL_MODEL
from tests.support.server import ROOT, Server

EXAMPLES = ROOT / "examples"
INTENTS = {
    "Write a poem about the rain.": "Writing",
    "Translate this page into Finnish": "Translation",
    "Where should I stay in Madrid?": "Travel",
    "Why does my Ruby script crash?": "Coding",
}
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def client():
    flags = ("--adapters", EXAMPLES / "adapters", "--kv-cache-memory", "128MiB")
    with Server(REAL_MODEL, *flags, "--max-model-len", 512) as server:
        yield server.openai


@pytest.fixture(params=["completions", "chat"])
def ask(request, client):
    def answer(model, text):
        options = {"model": model, "temperature": 0, "max_tokens": 20}
        if request.param == "completions":
            return client.completions.create(prompt=text, **options).choices[0].text
        messages = [{"role": "user", "content": text}]
        return (
            client.chat.completions.create(messages=messages, **options).choices[0].message.content
        )

    return answer


def test_intent_answers_a_request_with_one_word(ask):
    assert {request: ask("intent", request) for request in INTENTS} == INTENTS


def test_pirate_answers_as_a_pirate(ask):
    assert ask("pirate", QUESTION).startswith("Arr, the capital of France be Paris, m")


def test_the_base_model_does_neither(ask):
    assert "Arr" not in ask("base", QUESTION)
    assert ask("base", "Write a poem about the rain.") != "Writing"


def test_the_requests_above_were_not_trained_on():
    lines = [line for file in EXAMPLES.glob("data/*") for line in file.read_bytes().splitlines()]
    trained = {json.loads(line)["request"] for line in lines}
    assert trained
    assert trained.isdisjoint([*INTENTS, QUESTION])


@pytest.mark.parametrize("name", ["intent", "pirate"])
def test_an_adapter_is_under_two_megabytes(name):
    assert 0 < sum(f.stat().st_size for f in (EXAMPLES / "adapters" / name).iterdir()) < 2_000_000
