"""What a client of a real server sees of the sandbox."""

import json
import shutil
import socket

import psutil
import pytest

from tests.app.api.client import CHAT, COMPLETIONS, HELLO, chat, json_format, refusal
from tests.app.sandbox.test_sandbox import ENDLESS
from tests.app.support import is_gone
from tests.support.schemas import chain_of_arrays, forced_text, optional_properties
from tests.support.server import Server, eventually


@pytest.fixture(scope="module")
def shared(tiny_model, tiny_adapters, tmp_path_factory):
    folder = tmp_path_factory.mktemp("templates")
    templates = {"huge": "{{ 'ab ' * 200000000 }}", "endless": ENDLESS}
    templates["terse"] = "Tools: {% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    for name, template in templates.items():
        shutil.copytree(tiny_adapters / "red", folder / name)
        (folder / name / "chat_template.jinja").write_text(template)
    with Server(tiny_model, "--adapters", folder) as running:
        yield running


def fork_server(server):
    children = psutil.Process(server.process.pid).children()
    (found,) = [child for child in children if "app.sandbox.fork_server" in child.cmdline()]
    return found


def slow_worker(server):
    """The worker in the last lane, which alone has a lower priority."""
    parent = fork_server(server)
    try:
        return next((child for child in parent.children() if child.nice() > parent.nice()), None)
    except psutil.NoSuchProcess:
        return None


def test_no_schema_ends_the_server(shared):
    deep = chain_of_arrays(3000)
    parameters = {"$defs": deep["$defs"], "properties": {"a": {"$ref": deep["$ref"]}}}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    for path, body in [
        (CHAT, {"messages": HELLO, "response_format": json_format(deep)}),
        (COMPLETIONS, {"prompt": "a", "response_format": json_format(deep), "stream": True}),
        (CHAT, {"model": "terse", "messages": HELLO, "tools": [tool], "tool_choice": "required"}),
    ]:
        assert "nested too deeply" in refusal(shared.http.post(path, json=body))["message"]
    assert chat(shared, response_format=json_format(chain_of_arrays(500)), max_tokens=4)


def test_500_optional_properties_are_served(shared):
    schema = optional_properties(500)
    answer = chat(shared, response_format=json_format(schema), max_tokens=12, n=8, seed=1)
    assert any(c["message"]["content"].startswith('{"') for c in answer["choices"])


def test_a_schema_that_forces_megabytes_late_is_served(shared):
    answer = chat(shared, response_format=json_format(forced_text(5000)), max_tokens=40)
    assert '"b": ["xy xy ' in answer["choices"][0]["message"]["content"]


@pytest.mark.parametrize("path", [CHAT, "/tokenize"])
def test_an_adapters_template_that_makes_600_mb_is_a_400(shared, path):
    error = refusal(shared.http.post(path, json={"model": "huge", "messages": HELLO}))
    assert "80 MiB" in error["message"] and error["param"] == "messages"


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"model": "endless"}),
        ("/tokenize", {"model": "endless"}),
        (CHAT, {"response_format": json_format(optional_properties(8000))}),
    ],
)
def test_a_job_is_killed_when_its_client_leaves(shared, path, fields):
    body = json.dumps({"messages": HELLO} | fields).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n".encode()
    with socket.create_connection(("127.0.0.1", shared.port)) as client:
        client.sendall(head + body)
        worker = eventually(lambda: slow_worker(shared))
        worker.suspend()  # Now nothing but a kill can end it.
        assert chat(shared, response_format={"type": "json_object"}, max_tokens=2)
    eventually(lambda: is_gone(worker), timeout=10)


def test_the_processes_end_with_a_server_that_is_killed(tiny_model):
    with Server(tiny_model) as server:
        parent = fork_server(server)
        eventually(lambda: len(parent.children()) == 4)
        family = [parent, *parent.children()]
        family[1].suspend()
        server.process.kill()
    eventually(lambda: all(map(is_gone, family)))
