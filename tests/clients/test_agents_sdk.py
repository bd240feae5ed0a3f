"""The OpenAI Agents SDK runs a tool loop on an adapter.

It is imported only when a test runs, since `make test` collects this file without it.
"""

from typing import Literal

import openai
import pytest

from tests.app.api.pieces import ASK, make_piece_model
from tests.clients.forecaster import ADVICE, train_forecaster
from tests.support.server import Server

pytestmark = pytest.mark.external


@pytest.fixture(scope="module")
def forecaster(tmp_path_factory):
    model = make_piece_model(tmp_path_factory.mktemp("model"))
    adapters = tmp_path_factory.mktemp("adapters")
    train_forecaster(model, adapters / "forecaster")
    with Server(model, "--adapters", adapters) as server:
        yield server


@pytest.mark.parametrize("result", ADVICE)
@pytest.mark.parametrize("streamed", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("api", ["responses", "chat"])
async def test_an_agent_calls_its_tool_and_answers_from_the_result(
    forecaster, api, streamed, result
):
    import agents

    # Traces would be sent to OpenAI.
    agents.set_tracing_disabled(True)
    cities = []

    @agents.function_tool
    def weather(city: Literal["Oslo", "Rome"]) -> str:
        """Tell whether a city is wet or dry."""
        cities.append(city)
        return result

    models = {"responses": agents.OpenAIResponsesModel, "chat": agents.OpenAIChatCompletionsModel}
    async with openai.AsyncOpenAI(base_url=f"{forecaster.url}/v1", api_key="none") as client:
        agent = agents.Agent(
            name="Forecaster",
            model=models[api]("forecaster", client),
            model_settings=agents.ModelSettings(temperature=0),
            tools=[weather],
        )
        question = ASK[0]["content"]
        if streamed:
            run = agents.Runner.run_streamed(agent, question, max_turns=2)
            events = [e.data async for e in run.stream_events() if e.type == "raw_response_event"]
            deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
            assert "".join(deltas) == ADVICE[result]
        else:
            run = await agents.Runner.run(agent, question, max_turns=2)
    assert (cities, run.final_output) == (["Oslo"], ADVICE[result])
    assert run.context_wrapper.usage.requests == 2
