"""What the dashboard says about a server, in a real browser."""

import re
import shutil
from contextlib import suppress

import httpx
import pytest

from tests.app.observability.support import add_broken, add_many, burst, row_of
from tests.app.support import API_KEY, complete, engine_paused, engine_process
from tests.engines.trtllm import standin
from tests.support.server import Server, eventually

pytestmark = pytest.mark.external

PAINTED_COLOURS = """() => {
  const canvas = document.getElementById("timeline");
  const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const colours = new Set();
  for (let i = 0; i < data.length; i += 4) colours.add(`rgb(${data.slice(i, i + 3).join(", ")})`);
  return [...colours];
}"""


def wait_for(page, selector, text):
    page.locator(selector, has_text=text).first.wait_for()


def listens(server):
    with suppress(httpx.TransportError):
        return server.http.get("/health/live")


def test_the_timeline_shows_adapters_sharing_passes(
    page, tiny_model, tiny_adapters, tmp_path, pool
):
    markup = "<img src=x onerror=alert(1)>"
    for name, source in {markup: "red", "__proto__": "green"}.items():
        shutil.copytree(tiny_adapters / source, tmp_path / name)
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    with Server(tiny_model, "--adapters", tmp_path) as server:
        page.goto(f"{server.url}/dashboard")
        page.get_by_text("No forward pass yet").wait_for()
        page.select_option("#span", "1000")
        list(pool.map(lambda model: complete(server, model, 600), ["base", markup, "__proto__"]))
        page.locator("#legend li").nth(2).wait_for()
        assert set(page.locator("#legend span").all_inner_texts()) == {
            "base model",
            markup,
            "__proto__",
        }
        assert page.locator("img").count() == 0
        swatches = page.locator("#legend i").evaluate_all("all => all.map(i => i.style.background)")
        assert len(set(swatches) & set(page.evaluate(PAINTED_COLOURS))) == 3
        assert float(page.inner_text("#ratio")) > 1
        assert page.locator("#device li").count() == 2

        page.wait_for_timeout(1000)
        box = page.locator("#timeline").bounding_box()
        page.mouse.move(box["x"] + 0.75 * box["width"], box["y"] + 100)
        assert "3 requests in" in page.inner_text("#tip")
    wait_for(page, "#status", "unreachable")
    assert "Idle" not in page.inner_text("#activity")
    assert all(url.startswith(server.url) for url in asked)


def test_it_asks_for_the_key_and_then_names_the_limit(page, guarded, pool):
    page.goto(f"{guarded.url}/dashboard")
    page.fill("#key", "wrong")
    page.keyboard.press("Enter")
    page.get_by_text("That key was refused").wait_for()
    assert page.locator("main").is_hidden()

    page.fill("#key", API_KEY)
    page.keyboard.press("Enter")
    wait_for(page, "#status", "ready")
    requests = [pool.submit(complete, guarded, model, 1000) for model in ("red", "green", "blue")]
    wait_for(page, "#limit", "--max-loras")
    assert all(request.result().status_code == 200 for request in requests)


def test_it_follows_a_server_from_start_up_through_a_long_pass_to_a_failure(page, tiny_model, pool):
    server = Server(tiny_model, fresh=True)
    try:
        eventually(lambda: listens(server), 60)
        page.goto(server.url)
        assert page.url == f"{server.url}/dashboard"
        wait_for(page, "#activity", "Starting")
        server.wait_ready()
        wait_for(page, "#activity", "Idle")

        # The engine has never reported this request, so only the front end knows of it.
        with engine_paused(server):
            request = pool.submit(complete, server)
            wait_for(page, "#activity", re.compile("No pass has finished for [6-9] s"))
            assert "1 request in flight" in page.inner_text("#activity")
            assert not re.search("idle|nothing", page.inner_text("#findings"), re.IGNORECASE)
            assert "1 waiting" in row_of(page, "base").inner_text()
        assert request.result().status_code == 200
        wait_for(page, "#activity", "Idle")

        engine_process(server).kill()
        wait_for(page, "#activity", "no longer answers")
        assert "The engine's process ended" in page.inner_text("#activity")
        assert page.inner_text("#status") == "failed"
    finally:
        server.stop()


def test_refusals_show_with_their_flag_and_outlast_the_burst(open_page, tiny_model, pool):
    page, late = open_page(), open_page()
    with Server(tiny_model, "--max-queue", 3) as server:
        page.goto(f"{server.url}/dashboard/")
        for _ in range(2):
            burst(server, pool, "base", 8, refused=5)
        wait_for(page, "#limit", "10 requests got a 429")
        assert page.locator("#limit code").all_inner_texts() == ["--max-queue"]
        assert "Nothing" not in page.inner_text("#findings")
        assert row_of(page, "base").locator(".refusals").inner_text() == "10 by --max-queue"

        wait_for(page, "#ratio-note", re.compile("Measured [6-9] s ago"))
        late.goto(f"{server.url}/dashboard")
        for reader in page, late:
            wait_for(reader, "#limit", re.compile(r"Last limit.*--max-queue.*\d s ago"))
            assert float(reader.inner_text("#ratio")) > 1
            assert re.search(
                r"Measured \d+ s ago\s+\d\.\d\d since", reader.inner_text("#ratio-note")
            )


def test_folders_show_when_added_and_can_be_found_among_thousands(
    page, tiny_model, tiny_adapters, tmp_path
):
    add_many(tiny_adapters / "red", tmp_path, 3000)
    with Server(tiny_model, "--adapters", tmp_path) as server:
        page.goto(f"{server.url}/dashboard")
        wait_for(page, "#census", "3,000 adapters")
        assert page.locator("#rows tr").count() == 20
        page.click("#next")
        row_of(page, "customer-00020").wait_for()
        assert page.inner_text("#page-number") == "Page 2 of 151"

        shutil.copytree(tiny_adapters / "red", tmp_path / "new-unused")
        add_broken(tiny_adapters / "red", tmp_path / "new-broken")
        wait_for(page, "#census", "3,002 adapters, 1 unusable")
        page.fill("#search", "NEW-")
        wait_for(page, "#rows tr", re.compile("new-unused.*not used yet"))
        assert "adapter_config.json" in row_of(page, "new-broken").inner_text()
        assert page.locator("#rows tr").count() == 2

        page.fill("#search", "no such name")
        page.get_by_text("No model matches").wait_for()
        page.fill("#search", "")
        page.select_option("#show", "unusable")
        page.wait_for_function("document.querySelectorAll('#rows tr').length === 1")
        assert page.inner_text("#rows .name") == "new-broken"


@pytest.mark.parametrize("engine", ["native", "trtllm"])
def test_each_model_has_its_share_and_its_wait(page, tiny_model, tiny_adapters, engine):
    flags, env = ["--adapters", tiny_adapters], None
    if engine == "trtllm":
        flags += ["--engine", "trtllm", "--device", "auto"]
        env = standin.environment("1.2.1")
    with Server(tiny_model, *flags, env=env) as server:
        page.goto(f"{server.url}/dashboard")
        complete(server, "base", 22, prompt=[5, 6, 7]).raise_for_status()
        complete(server, "red", 72, prompt=[5, 6, 7]).raise_for_status()
        wait_for(page, "#rows tr:first-child", re.compile("red.*75%.*3 in, 72 out"))
        assert "25%" in row_of(page, "base").inner_text()
        assert re.match(r"[\d.]+ m?s on average", row_of(page, "red").locator(".wait").inner_text())
        assert row_of(page, "blue").locator(".share").inner_text() == ""
