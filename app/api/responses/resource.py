"""This module writes the response object, which is a plain reply's body and part of some events."""

import secrets
import time

from app.api.envelope import batching
from app.api.responses.output import Output
from app.api.schemas.base import Json
from app.api.schemas.response_tools import AnyTool, CustomTool, InputGrammar, ToolNamespace
from app.api.schemas.responses import ResponseBody
from app.generation.run import Run


class Resource:
    def __init__(self, body: ResponseBody, model: str) -> None:
        self._started: Json = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            **_settings(body),
        }

    def started(self) -> Json:
        return self._started

    def finished(self, run: Run, output: Output) -> Json:
        response = self._started | {
            "status": output.status,
            "output": output.as_json(),
            "usage": _usage(run, output),
            "stop_reason": output.stop_reason,
            "seed": run.seeds[0],
            "batching": batching(run.summary),
        }
        if output.status == "completed":
            response["completed_at"] = int(time.time())
        else:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return response

    def failed(self, output: Output, error: Json) -> Json:
        # OpenAI has a closed list of codes here. The `error` event carries the server's own.
        code = "server_error" if error["type"] == "server_error" else "invalid_prompt"
        return self._started | {
            "status": "failed",
            "error": {"code": code, "message": error["message"]},
            "output": output.as_json(),
        }


def _usage(run: Run, output: Output) -> Json:
    cached = run.summary.cached_tokens or 0
    return {
        "input_tokens": run.prompt_tokens,
        # OpenAI counts cache writes to charge for them. The prefix cache keeps no such count.
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": run.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": output.reasoning_tokens},
        "total_tokens": run.prompt_tokens + run.completion_tokens,
    }


def _settings(body: ResponseBody) -> Json:
    """Return the request's settings as they were applied. A response repeats them."""
    choice = body.tool_choice
    return {
        "instructions": body.instructions,
        "tools": [_applied_tool(tool) for tool in body.tools],
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
        "parallel_tool_calls": body.parallel_tool_calls,
        "text": body.text.model_dump(by_alias=True),
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "max_output_tokens": body.max_output_tokens,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "presence_penalty": body.presence_penalty,
        "frequency_penalty": body.frequency_penalty,
        "top_logprobs": body.top_logprobs,
        "metadata": body.metadata,
        "store": False,
        "background": False,
        "previous_response_id": None,
        "truncation": "disabled",
        "service_tier": "default",
        "max_tool_calls": None,
        "prompt_cache_key": None,
        "safety_identifier": None,
    }


def _applied_tool(tool: AnyTool) -> Json:
    shown = tool.model_dump()
    match tool:
        case ToolNamespace():
            shown["tools"] = [_applied_tool(member) for member in tool.tools]
        case CustomTool(format=InputGrammar(syntax="lark")):
            # Such a grammar is shown to the model, but not enforced.
            shown["format"] = {"type": "text"}
    return shown
