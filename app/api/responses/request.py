"""This module translates the body of /v1/responses into the neutral request."""

from dataclasses import replace

from app.api import chat_input
from app.api.responses.messages import chat_messages
from app.api.responses.tools import chat_tool_choice, definitions
from app.api.schemas.chat import ChatBody
from app.api.schemas.responses import ResponseBody
from app.generation.job import RequestHead
from app.generation.request import GenerationRequest


def generation_request(body: ResponseBody) -> GenerationRequest:
    """Return the neutral request, or raise an `ApiError`."""
    # Chat's own translation reads this, so that both routes give a conversation the same prompt.
    chat = ChatBody.model_construct(
        messages=chat_messages(body.instructions, body.input),
        tools=definitions(body.tools),
        tool_choice=chat_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        chat_template_kwargs=body.chat_template_kwargs,
        reasoning_effort=body.reasoning.effort,
        thinking_token_budget=body.thinking_token_budget,
    )
    head = RequestHead(body.model, body.chosen_lora, 1, body.stream)
    return replace(
        chat_input.generation_request(chat, head, separate_reasoning=True),
        prompt_field="input",
        params=body.sampling_params(),
        max_tokens=body.max_output_tokens,
        logprobs=body.top_logprobs if body.wants_logprobs else None,
    )
