"""What a reader does with the pages, in a real browser."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web

from tests.app.observability.support import burst, row_of
from tests.app.support import API_KEY, complete
from tests.support.server import ROOT, Server, free_port

pytestmark = pytest.mark.external

AWKWARD = """Bob's "best" $(echo x) `echo y` \\ !! é"""
TWINS = [f"{'customers-europe-support-tickets-' * 3}checkpoint-{step}" for step in (1000, 2000)]
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True}
AXIS_LABELS = """() => {
  window.labels = [];
  const draw = CanvasRenderingContext2D.prototype.fillText;
  CanvasRenderingContext2D.prototype.fillText = function (text, ...place) {
    window.labels.push(String(text));
    draw.call(this, text, ...place);
  };
}"""


@pytest.fixture(scope="module")
def named(tiny_model, tiny_adapters, tmp_path_factory):
    folder = tmp_path_factory.mktemp("named")
    for name in (AWKWARD, *TWINS):
        shutil.copytree(tiny_adapters / "red", folder / name)
    with Server(tiny_model, "--adapters", folder, "--max-queue", 6) as server:
        yield server


@pytest.fixture
def prefixed(named):
    """The address of `named` behind a proxy that serves it under /llm/ and nowhere else."""
    loop, port = asyncio.new_event_loop(), free_port()

    async def forward(request):
        url = named.url + request.path_qs.removeprefix("/llm")
        options = {"data": await request.read(), "allow_redirects": False}
        async with aiohttp.request(request.method, url, **options) as answer:
            kept = {k: v for k, v in answer.headers.items() if k in ("Location", "Content-Type")}
            return web.Response(body=await answer.read(), status=answer.status, headers=kept)

    app = web.Application()
    app.router.add_route("*", "/llm/{rest:.*}", forward)
    runner = web.AppRunner(app)
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    def call(work):
        asyncio.run_coroutine_threadsafe(work, loop).result()

    call(runner.setup())
    call(web.TCPSite(runner, "127.0.0.1", port).start())
    yield f"http://127.0.0.1:{port}/llm"
    call(runner.cleanup())
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def paste(command, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path} | variables
    return subprocess.run(["sh", "-c", command], cwd=ROOT, env=env, capture_output=True, text=True)


def open_chart(page, server):
    complete(server, "base", 150)
    page.goto(f"{server.url}/dashboard")
    page.locator("#timeline").wait_for()


def await_polls(page, count=3):
    for _ in range(count):
        page.wait_for_event("response")


def test_the_commands_work_as_printed_behind_a_path_prefix(page, prefixed):
    page.goto(f"{prefixed}/")
    row_of(page, AWKWARD).wait_for()
    assert page.locator("#rows .name").all_inner_texts() == ["base", AWKWARD, *TWINS]
    assert json.loads(paste(page.inner_text("#curl")).stdout)["model"] == "base"

    row_of(page, AWKWARD).get_by_role("button").click()
    page.locator("#curl", has_text="Bob").wait_for()
    assert json.loads(paste(page.inner_text("#curl")).stdout)["model"] == AWKWARD
    report = paste(page.inner_text("#doctor"))
    assert "Coalescing ratio" in report.stdout, report.stderr

    page.goto(f"{prefixed}/dashboard/")
    page.get_by_role("link", name="API").click()
    page.get_by_text("POST /v1/completions").wait_for()
    assert page.url == f"{prefixed}/docs"


def test_the_commands_take_the_key_from_the_shell(open_page, guarded):
    page = open_page(permissions=["clipboard-read", "clipboard-write"])
    page.goto(guarded.url)
    page.fill("#key", API_KEY)
    page.keyboard.press("Enter")
    page.get_by_text("export LORAPLEX_API_KEY=").wait_for()
    assert API_KEY not in page.content()
    page.get_by_label("Copy the curl command").click()
    page.get_by_text("Copied").wait_for()
    curl = page.evaluate("navigator.clipboard.readText()")
    assert json.loads(paste(curl, LORAPLEX_API_KEY=API_KEY).stdout)["choices"]
    report = paste(page.inner_text("#doctor"), LORAPLEX_API_KEY=API_KEY)
    assert "Coalescing ratio" in report.stdout, report.stderr


def test_under_the_pointer_the_chart_is_marked_as_paused_and_its_ages_stay_true(page, named):
    open_chart(page, named)
    page.evaluate(AXIS_LABELS)
    page.locator("#timeline").hover()
    assert "Paused" in page.inner_text("#paused")
    picked = page.inner_text("#tip strong")
    complete(named, TWINS[0], 150)
    page.locator("#tip", has_text=re.compile(r"s[4-9] s ago")).wait_for()
    newest = [label for label in page.evaluate("labels") if label.endswith("ago")][-1]
    assert float(newest.split()[0]) >= 3
    assert page.inner_text("#tip strong") == picked
    assert page.inner_text("#legend") == "base model"

    page.mouse.move(0, 0)
    assert page.locator("#paused").is_hidden()
    assert page.inner_text("#legend") == TWINS[0]


def test_a_tap_shows_a_pass_until_the_next_tap(open_page, named):
    page = open_page(**PHONE)
    open_chart(page, named)
    page.locator("#timeline").tap()
    await_polls(page)
    assert "1 request in" in page.inner_text("#tip")
    assert page.locator("#tip").is_visible()
    page.locator("h1").tap()
    assert page.locator("#tip").is_hidden()


def test_the_keyboard_reaches_every_pass(page, named):
    complete(named, "base", 150)
    complete(named, "base", 2, prompt=[9, 8, 7, 6, 5])
    page.goto(f"{named.url}/dashboard")
    page.locator("#timeline").wait_for()
    page.focus("#pause")
    page.keyboard.press("Tab")
    assert "1 sequence, 1 token" in page.inner_text("#tip")
    page.keyboard.press("ArrowLeft")
    await_polls(page)
    assert "1 sequence, 5 tokens" in page.inner_text("#tip")
    page.keyboard.press("Escape")
    assert page.locator("#tip").is_hidden()


def test_a_selection_outlasts_polls_and_a_new_order(page, named, pool):
    burst(named, pool, "base", 8, refused=2)
    page.goto(f"{named.url}/dashboard")
    page.locator("#limit code", has_text="--max-queue").first.select_text()
    burst(named, pool, "base", 8, refused=2)
    await_polls(page)
    assert page.evaluate("getSelection().toString()") == "--max-queue"

    row_of(page, TWINS[1]).locator(".name").select_text()
    complete(named, TWINS[1], 200, n=32)
    page.locator("#rows tr:first-child", has_text=TWINS[1]).wait_for()
    assert page.evaluate("getSelection().toString()") == TWINS[1]


@pytest.mark.parametrize("options", [{}, PHONE], ids=["wide", "narrow"])
def test_long_names_are_shown_whole(open_page, named, options):
    for name in TWINS:
        complete(named, name, 20)
    page = open_page(**options)
    page.goto(f"{named.url}/dashboard")
    for part in "#legend", "#rows", "#device":
        for name in TWINS:
            label = page.locator(part).get_by_text(name, exact=True)
            assert label.evaluate("node => node.scrollWidth <= node.clientWidth")
            box = label.bounding_box()
            assert box["x"] + box["width"] <= page.viewport_size["width"]
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.parametrize("keyed", [False, True])
def test_the_api_reference_needs_no_internet(page, named, guarded, keyed):
    server, asked = guarded if keyed else named, []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(f"{server.url}/docs")
    if keyed:
        page.fill("#key", API_KEY)
        page.keyboard.press("Enter")
    page.get_by_text("POST /v1/chat/completions").click()
    fields = page.locator("details[open] dt").all_inner_texts()
    assert {"messages", "temperature", "role"} <= set(fields)
    paths = server.http.get("/openapi.json").json()["paths"]
    assert page.locator("details").count() == sum(map(len, paths.values()))
    assert page.get_by_text("Swagger UI").is_hidden() == keyed
    assert all(url.startswith(server.url) for url in asked)
