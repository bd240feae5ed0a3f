"""A real server whose disk hangs, or whose processes run out of descriptors."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.adapters.folders import CONFIG, WEIGHTS, edit_tensors, train
from tests.adapters.hung import hanging, no_descriptors
from tests.adapters.serving import admin, ask, cards, check, models, put, refusal
from tests.support.server import Server, eventually

TIMEOUT = 4


def start(model, root, timeout):
    flags = ["--adapters", root, "--admin-key", "admin", "--adapter-read-timeout", timeout]
    return Server(model, *flags, "--adapter-memory", "1MiB")


@pytest.fixture(scope="module")
def live(tiny_model, root):
    with start(tiny_model, root, TIMEOUT) as running:
        yield running


def engine_of(server):
    children = psutil.Process(server.process.pid).children()
    return max(children, key=lambda child: child.memory_info().rss)


def validate(server, name):
    """The front end checks the files now, so that a request goes straight to the engine."""
    assert server.http.get(f"/v1/models/{name}").status_code == 200


def check_unavailable(response, words):
    assert words in refusal(response, 503) and response.headers["Retry-After"]


@pytest.mark.parametrize("where", ["front end", "engine"])
def test_two_reads_that_never_return_fail_alone(live, root, versions, oracles, where):
    *hung, sound = [put(version, root / f"{where} {i}").name for i, version in enumerate(versions)]
    if where == "engine":
        for name in hung:
            validate(live, name)
    with ThreadPoolExecutor(20) as pool, hanging(*(root / n / WEIGHTS for n in hung)) as waiting:
        answers = [pool.submit(ask, live, name) for name in hung * 10]
        eventually(lambda: waiting() == 2)
        check(ask(live, sound), oracles[2])
        for answer in answers:
            check_unavailable(answer.result(5 * TIMEOUT), "--adapter-read-timeout")
        new = put(versions[0], root / f"{where} new").name
        eventually(lambda: new in models(live))
        assert admin(live, "load", new, new).status_code == 200
        assert [cards(live)[name]["status"] for name in hung] == ["unread", "unread"]
    assert "--adapter-read-timeout" in live.log
    for name, oracle in zip(hung, oracles, strict=False):
        # The version is refused until its hung read has returned, a moment after the lease ends.
        eventually(lambda name=name: ask(live, name).status_code == 200)
        check(ask(live, name), oracle)


def test_a_hung_folder_holds_up_no_listing_no_other_load_and_no_exit(
    tiny_model, tmp_path, versions
):
    put(versions[0], tmp_path / "hung")
    with hanging(tmp_path / "hung" / CONFIG) as waiting, start(tiny_model, tmp_path, 600) as server:
        began = time.monotonic()
        assert cards(server)["hung"]["status"] == "unread" and waiting()
        put(versions[1], tmp_path / "sound")
        assert admin(server, "load", "sound", "sound").status_code == 200
        server.process.terminate()
        server.process.wait(30)
        assert time.monotonic() - began < 30  # The kernel breaks the lease after 45 seconds.


def test_a_front_end_without_descriptors_forgets_and_blames_nothing(live, root, versions, oracles):
    warm, cold = put(versions[0], root / "warm").name, put(versions[1], root / "cold").name
    check(ask(live, warm), oracles[0])
    names = eventually(lambda: cold in (listed := models(live)) and listed)
    # The acceptor believes that there is room, as when files and not sockets have used it up.
    with no_descriptors(live.process.pid, limit=4):
        check_unavailable(ask(live, cold), "Too many open files")
        check_unavailable(admin(live, "load", cold, cold), "Too many open files")
        check(ask(live, warm), oracles[0])
        assert cards(live)[cold]["status"] == "unread" and models(live) == names
    assert "Too many open files" in live.log
    check(ask(live, cold), oracles[1])


def test_an_engine_without_descriptors_blames_nothing(live, root, versions, oracles):
    name = put(versions[0], root / "unlucky").name
    with no_descriptors(engine_of(live).pid):
        check_unavailable(ask(live, name), "Too many open files")
    assert cards(live)[name]["error"] is None
    check(ask(live, name), oracles[0])


def test_a_pin_reaches_the_new_version_after_a_passing_fault(live, root, versions):
    name = put(versions[0], root / "pinned").name
    first = admin(live, "load", name, name, pinned=True).json()
    with no_descriptors(engine_of(live).pid):
        put(versions[1], root / name)
        check_unavailable(ask(live, name), "Too many open files")
    eventually(lambda: cards(live)[name]["tier"] == "device")
    assert cards(live)[name]["digest"] != first["digest"]


@pytest.mark.parametrize("fault", ["--adapter-memory", "NaN"])
def test_a_refused_version_is_not_read_again(live, root, tiny_model, versions, oracles, fault):
    folder = train(tiny_model, root / f"refused for {fault}", r=8 if fault == "NaN" else 256)
    edit_tensors(folder, lambda found: {key: value * math.nan for key, value in found.items()})
    first = refusal(ask(live, folder.name))
    assert fault in first
    with hanging(folder / WEIGHTS) as waiting:
        assert {refusal(ask(live, folder.name)) for _ in range(13)} == {first}
        assert not waiting()
    put(versions[0], folder)
    check(ask(live, folder.name), oracles[0])
