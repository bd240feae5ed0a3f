"""schemathesis sends what the server's own OpenAPI document allows, and what it forbids."""

import os

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "25"))
KNOWN = st.sampled_from(["base", "red"])


@pytest.fixture(scope="module")
def operations(server):
    schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    return [result.ok() for result in schema.get_all_operations()]


def keep_small(body):
    """Most random numbers would only make the test slow, or be refused for the context's sake."""
    for name, most in {"n": 2, "best_of": 3, "num_return_sequences": 2, "min_tokens": 2}.items():
        if type(body.get(name)) is int and body[name] > most:
            body[name] = most
    for name in "max_tokens", "max_completion_tokens", "max_output_tokens":
        if type(body.get(name)) is int and body[name] > 4:
            body[name] = 4


@pytest.mark.parametrize("mode", list(GenerationMode))
def test_no_request_gets_a_server_error(server, operations, mode):
    served = set()
    for operation in operations:
        if mode is GenerationMode.NEGATIVE and not operation.body:
            continue

        @settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
        @given(
            case=operation.as_strategy(generation_mode=mode), model=KNOWN, known=st.integers(0, 7)
        )
        def check(case, model, known):
            # Random names alone would stop nearly every request at a 404.
            if known < 7 and isinstance(case.body, dict):
                case.body.pop("lora", None)
                if "name" in case.path_parameters:
                    case.path_parameters["name"] = model
                elif "model" in case.body:
                    case.body["model"] = model
            if isinstance(case.body, dict):
                keep_small(case.body)
                if "chat" in case.path:
                    case.body.setdefault("max_tokens", 4)
                elif "responses" in case.path:
                    case.body.setdefault("max_output_tokens", 4)
            response = case.call(base_url=server.url, timeout=120)
            assert response.status_code < 500 and response.status_code != 422, response.text
            if response.status_code == 200:
                served.add(case.path)

        check()
    assert "Traceback" not in server.log
    if mode is GenerationMode.POSITIVE:
        assert {"/v1/completions", "/v2/models/{name}/generate", "/v1/models"} <= served
