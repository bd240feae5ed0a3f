"""LangChain uses tools and structured output on a real model whose template knows no tools.

It is imported only when a test runs, since `make test` collects this file without it.
"""

from typing import Literal

import pydantic
import pytest

from tests.support.models import REAL_MODEL
from tests.support.server import Server

pytestmark = pytest.mark.external

QUESTION = "What is the weather in Oslo? Call the tool."


class Weather(pydantic.BaseModel):
    """Get the weather in a city."""

    city: Literal["Oslo", "Rome"]


@pytest.fixture(scope="module")
def smol():
    with Server(REAL_MODEL, "--kv-cache-memory", "128MiB", "--max-model-len", 1024) as server:
        yield server


@pytest.fixture(params=[False, True], ids=["chat", "responses"])
def model(smol, request):
    from langchain_openai import ChatOpenAI
    from langsmith import tracing_context

    # Traces would be sent to LangSmith.
    with tracing_context(enabled=False):
        yield ChatOpenAI(
            model="base",
            base_url=f"{smol.url}/v1",
            api_key="none",
            temperature=0,
            max_tokens=64,
            use_responses_api=request.param,
        )


def test_bind_tools_gives_an_answer_or_a_valid_call(model):
    reply = model.bind_tools([Weather]).invoke(QUESTION)
    assert (reply.text or reply.tool_calls) and not reply.invalid_tool_calls
    for call in reply.tool_calls:
        Weather.model_validate(call["args"])


def test_a_streamed_call_and_its_result_go_back_into_the_prompt(model):
    first, *rest = model.bind_tools([Weather], tool_choice="Weather").stream(QUESTION)
    reply = sum(rest, first)
    (call,) = reply.tool_calls
    assert (call["name"], call["args"]) == ("Weather", {"city": "Oslo"})

    def prompt_tokens(result):
        message = {"role": "tool", "tool_call_id": call["id"], "content": result}
        answer = model.bind_tools([Weather]).invoke([QUESTION, reply, message], max_tokens=1)
        return answer.usage_metadata["input_tokens"]

    # What so small a model makes of a result is chance, but each word of it is one token.
    assert prompt_tokens("wet" + " and wet" * 10) == prompt_tokens("wet") + 20


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_with_structured_output_returns_the_callers_type(model, method):
    answer = model.with_structured_output(Weather, method=method).invoke(QUESTION)
    assert answer == Weather(city="Oslo")
