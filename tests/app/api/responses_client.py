"""Requests to /v1/responses, checked on the way against the SDK's types and the events' order."""

import json

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.app.api.client import post

RESPONSES = "/v1/responses"
_EVENT = TypeAdapter(ResponseStreamEvent)
_TEXT_EVENTS = {
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


def respond(server, input="hello", **body):
    answer = post(server, RESPONSES, **{"model": "base", "input": input} | body)
    Response.model_validate(answer, strict=True)
    return answer


def respond_both_ways(server, input="hello", **body):
    """Return the plain answer, after checking that a stream's events add up to the same."""
    body = {"model": "base", "input": input, "seed": 1} | body
    plain = respond(server, **body)
    sent = server.http.post(RESPONSES, json=body | {"stream": True})
    assert sent.status_code == 200, sent.text
    assert sent.headers["content-type"].startswith("text/event-stream")
    streamed = _check_life_cycle(read_events(sent.text))
    assert without_ids(streamed["output"]) == without_ids(plain["output"])
    assert streamed["status"] == plain["status"]
    for count in "input_tokens", "output_tokens", "output_tokens_details":
        assert streamed["usage"][count] == plain["usage"][count]
    return plain


def read_events(text):
    *frames, rest = text.split("\n\n")
    assert rest == ""
    events = []
    for number, frame in enumerate(frames):
        name, data = frame.split("\n")
        event = json.loads(data.removeprefix("data: "))
        _EVENT.validate_python(event, strict=True)
        assert (name, event["sequence_number"]) == (f"event: {event['type']}", number)
        events.append(event)
    return events


def text_of(item):
    field = _TEXT_EVENTS[item["type"]][1]
    return item["content"][0]["text"] if field == "text" else item[field]


def summary(answer):
    return [(item["type"], text_of(item)) for item in answer["output"]]


def without_ids(items):
    return [{key: item[key] for key in item.keys() - {"id", "call_id"}} for item in items]


def _check_life_cycle(events):
    created, in_progress, *middle, last = events
    response = last["response"]
    assert (created["type"], in_progress["type"]) == ("response.created", "response.in_progress")
    assert last["type"] == f"response.{response['status']}"
    assert (created["response"]["id"], created["response"]["output"]) == (response["id"], [])
    indices = [event["output_index"] for event in middle]
    assert indices == sorted(indices) and set(indices) == set(range(len(response["output"])))
    for index, item in enumerate(response["output"]):
        _check_item(item, [event for event in middle if event["output_index"] == index])
    return response


def _check_item(item, events):
    added, *inner, done = events
    assert (added["type"], added["item"]["status"]) == ("response.output_item.added", "in_progress")
    assert (added["item"]["id"], added["item"].get("call_id")) == (item["id"], item.get("call_id"))
    assert (done["type"], done["item"]) == ("response.output_item.done", item)
    assert {event["item_id"] for event in inner} == {item["id"]}
    if "content" in item:
        part_added, *inner, part_done = inner
        assert (part_added["type"], part_added["part"]["text"]) == (
            "response.content_part.added",
            "",
        )
        assert part_done["type"] == "response.content_part.done"
        assert [part_done["part"]] == item["content"] and added["item"]["content"] == []
    name, field = _TEXT_EVENTS[item["type"]]
    *deltas, whole = inner
    assert all(delta["type"] == f"response.{name}.delta" for delta in deltas)
    assert whole["type"] == f"response.{name}.done"
    assert "".join(delta["delta"] for delta in deltas) == whole[field] == text_of(item)
    if item["type"] == "message":
        entries = [entry for delta in deltas for entry in delta["logprobs"]]
        assert entries == whole["logprobs"] == item["content"][0]["logprobs"]
