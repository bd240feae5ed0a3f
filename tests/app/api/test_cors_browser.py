"""A page on another origin calls a real server, in Chromium."""

import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.app.support import API_KEY, events
from tests.support.server import Server

pytestmark = pytest.mark.external

STREAM_A_REPLY = """async ([url, key]) => {
  const messages = [{ role: "user", content: "hello" }];
  const body = { model: "base", messages, max_tokens: 20, ignore_eos: true, stream: true };
  const headers = {
    Authorization: `Bearer ${key}`,
    "Content-Type": "application/json",
    "X-Stainless-Lang": "js",
  };
  try {
    const request = { method: "POST", headers, body: JSON.stringify(body) };
    const response = await fetch(`${url}/v1/chat/completions`, request);
    let text = "";
    for await (const part of response.body.pipeThrough(new TextDecoderStream())) text += part;
    return { status: response.status, id: response.headers.get("X-Request-Id"), text };
  } catch (error) {
    return { blocked: error.name };
  }
}"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The port of a web site with one empty page."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "index.html").write_text("<!doctype html><title>An app</title>")
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as http:
        threading.Thread(target=http.serve_forever).start()
        yield http.server_port
        http.shutdown()


def test_a_page_streams_a_reply_from_an_allowed_origin_only(page, site, tiny_model):
    origin = f"http://localhost:{site}"
    with Server(tiny_model, "--allowed-origins", origin, api_key=API_KEY) as server:
        page.goto(origin)
        reply = page.evaluate(STREAM_A_REPLY, [server.url, API_KEY])
        *_, last, done = events(reply["text"].splitlines())
        assert (last["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
        assert len(reply["id"]) == 32

        refused = page.evaluate(STREAM_A_REPLY, [server.url, "wrong"])
        assert json.loads(refused["text"])["error"]["code"] == "invalid_api_key"

        page.goto(f"http://127.0.0.1:{site}")
        assert page.evaluate(STREAM_A_REPLY, [server.url, API_KEY]) == {"blocked": "TypeError"}


def test_without_the_flag_the_browser_blocks_it(page, site, server):
    page.goto(f"http://localhost:{site}")
    assert page.evaluate(STREAM_A_REPLY, [server.url, "none"]) == {"blocked": "TypeError"}
    # The same script works from the server's own origin.
    page.goto(f"{server.url}/health")
    assert page.evaluate(STREAM_A_REPLY, [server.url, "none"])["status"] == 200
