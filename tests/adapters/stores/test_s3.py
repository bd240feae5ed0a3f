"""A real server whose adapters lie in a real S3 server. The last test ends that one."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from adapters.errors import AdapterError
from app.serving.adapter_flags import check_adapter_flags
from app.settings import Settings
from tests.adapters.folders import CONFIG, WEIGHTS, train
from tests.adapters.serving import Stream, admin, ask, cards, check, models, put, refusal
from tests.adapters.stores.s3 import BUCKET, KEY, S3, SECRET, TOKEN
from tests.support.server import Server, eventually

pytestmark = pytest.mark.external

URL = f"s3://{BUCKET}/team/adapters"
PREFIX = "team/adapters"
MANY = [f"many/{index:04}" for index in range(1100)]
COPIES = 4


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    log = tmp_path_factory.mktemp("s3") / "log"
    with pytest.MonkeyPatch.context() as patch, S3(log, patch) as running:
        yield running


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch")


@pytest.fixture(scope="module")
def limit(versions):
    size = sum((versions[0] / file).stat().st_size for file in (CONFIG, WEIGHTS))
    return COPIES * size + 100


@pytest.fixture(scope="module")
def live(s3, tiny_model, versions, root, scratch, limit):
    for name in MANY:
        s3.put(f"{PREFIX}/{name}/{CONFIG}")
    s3.put_folder(versions[0], f"{PREFIX}/pinned")
    s3.put_folder(versions[1], f"{PREFIX}/zebra")
    s3.put_folder(versions[2], f"{PREFIX}-of-others/secret")
    put(versions[2], root / "local")
    flags = ["--adapters", f"{URL}/", "--adapters", root, "--pin", "pinned", "--admin-key", "admin"]
    flags += ["--adapter-disk-cache", limit, "--adapter-memory", "16MiB", "--log-level", "debug"]
    with Server(tiny_model, *flags, env={"TMPDIR": str(scratch)}) as running:
        yield running
        assert "Traceback" not in running.log
        assert not any(secret in running.log for secret in (KEY, SECRET, TOKEN))
    assert not copied_files(scratch)


def copied_files(scratch):
    return [path for path in scratch.glob("loraplex-copies-*/**/*") if path.is_file()]


def digest(live, name):
    response = ask(live, name, max_tokens=1)
    assert response.status_code == 200, response.text
    return response.json()["batching"]["adapter_digest"]


def test_every_page_is_listed_and_nothing_is_downloaded_for_that(live, s3, oracles):
    assert models(live) == ["base", "local", *MANY, "pinned", "zebra"]
    assert cards(live)["zebra"]["status"] == "unread"
    assert f"GET /{BUCKET}/{PREFIX}/zebra/" not in s3.log
    check(ask(live, "zebra"), oracles[1])
    check(ask(live, "local"), oracles[2])
    assert "Wait for the copy" in refusal(ask(live, MANY[-1]))


def test_a_new_adapter_is_served_at_once_from_only_the_files_it_needs(
    live, s3, versions, oracles, scratch
):
    s3.put_folder(versions[2], f"{PREFIX}/run/checkpoint-5")
    for unneeded in "optimizer.pt", "adapter_model.bin", "logs/events":
        s3.put(f"{PREFIX}/run/checkpoint-5/{unneeded}")
    with ThreadPoolExecutor(10) as pool:
        for response in pool.map(lambda _: ask(live, "run/checkpoint-5"), range(10)):
            check(response, oracles[2])
    assert {file.name for file in copied_files(scratch)} == {CONFIG, WEIGHTS}
    assert s3.log.count(f"GET /{BUCKET}/{PREFIX}/run/checkpoint-5/") == 2


@pytest.mark.parametrize("name", ["two words", "café", "100%", "a%2Fb", "x[1]#2?", "a+b=c&d"])
def test_a_name_is_no_part_of_an_address(live, s3, versions, oracles, name):
    s3.put_folder(versions[0], f"{PREFIX}/{name}")
    check(ask(live, name), oracles[0])


def test_changed_objects_are_a_new_version_and_half_of_one_is_never_served(
    live, s3, versions, oracles
):
    s3.put_folder(versions[0], f"{PREFIX}/changing")
    old, running = digest(live, "changing"), Stream(live, "changing")
    s3.put(f"{PREFIX}/changing/{CONFIG}", (versions[1] / CONFIG).read_bytes())
    end = time.monotonic() + 8
    while time.monotonic() < end:
        assert digest(live, "changing") == old
        time.sleep(0.2)
    s3.put(f"{PREFIX}/changing/{WEIGHTS}", (versions[1] / WEIGHTS).read_bytes())
    eventually(lambda: digest(live, "changing") != old)
    check(ask(live, "changing"), oracles[1])
    running.check(oracles[0])
    s3.delete(f"{PREFIX}/changing/{CONFIG}", f"{PREFIX}/changing/{WEIGHTS}")
    eventually(lambda: "changing" not in models(live), timeout=120)
    refusal(ask(live, "changing"), 404)


def test_a_pin_moves_to_the_new_version_unasked(live, s3, versions, oracles):
    old = cards(live)["pinned"]["digest"]
    s3.put_folder(versions[2], f"{PREFIX}/pinned")
    eventually(lambda: cards(live)["pinned"]["digest"] not in (old, None), timeout=120)
    check(ask(live, "pinned"), oracles[2])


def test_the_copies_stay_within_their_limit(
    live, s3, tiny_model, versions, oracles, scratch, limit, tmp_path
):
    for index in range(2 * COPIES):
        s3.put_folder(versions[index % 3], f"{PREFIX}/turn-{index}")
    with ThreadPoolExecutor(2 * COPIES) as pool:
        for _ in range(2):
            answers = list(pool.map(lambda i: ask(live, f"turn-{i}"), range(2 * COPIES)))
            for index, answer in enumerate(answers):
                check(answer, oracles[index % 3])
            assert 0 < sum(file.stat().st_size for file in copied_files(scratch)) <= limit
    assert cards(live)["pinned"]["tier"] == "device"
    s3.put_folder(train(tiny_model, tmp_path, r=64), f"{PREFIX}/large")
    assert "--adapter-disk-cache" in refusal(ask(live, "large"))


def test_copies_that_a_cleaner_deleted_are_made_again(live, s3, versions, oracles, scratch):
    s3.put_folder(versions[1], f"{PREFIX}/cleaned")
    assert live.http.get("/v1/models/cleaned").status_code == 200
    shutil.rmtree(next(scratch.glob("loraplex-copies-*")))
    check(ask(live, "cleaned"), oracles[1])


def test_the_load_route_takes_what_lies_under_the_prefix(live, oracles):
    for path in "zebra", f"{URL}/zebra/":
        assert admin(live, "load", "alias", path).json()["status"] == "ready"
        check(ask(live, "alias"), oracles[1])
    assert "load_inplace" in refusal(admin(live, "load", "alias", "pinned"))
    for path in f"{URL}-of-others/secret", "../adapters-of-others/secret":
        refusal(admin(live, "load", "other", path))
        refusal(ask(live, path), 404)
    assert admin(live, "unload", "alias").status_code == 200
    assert "alias" not in cards(live)


def test_a_name_in_a_folder_and_in_the_store_is_reported(live, s3, root, versions):
    s3.put_folder(versions[0], f"{PREFIX}/twin")
    digest(live, "twin")
    put(versions[1], root / "twin")
    eventually(lambda: ask(live, "twin").status_code == 400)
    assert f"{URL}/twin" in refusal(ask(live, "twin"))


def test_keys_that_are_no_paths_hide_only_their_own_folder(live, s3, versions, oracles, scratch):
    bad = [f"{PREFIX}/odd/{key}" for key in (f"../../../escaped/{CONFIG}", f"/x/{CONFIG}")]
    for key in bad:
        s3.put(key)
    s3.put_folder(versions[1], f"{PREFIX}/zz-after")
    eventually(lambda: "zz-after" in models(live), timeout=240)
    assert "odd' cannot be listed" in live.log and set(MANY) < set(cards(live))
    check(ask(live, "zz-after"), oracles[1])
    assert not list(scratch.parent.rglob("escaped"))
    s3.delete(*bad)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"adapters": ["s3://absent"]}, "--adapters s3://absent: it answers 404 NoSuchBucket"),
        ({"adapters": [f"{URL}/zebra"]}, "itself an adapter"),
        ({"adapters": [URL], "pin": ["absent"]}, "--pin absent"),
    ],
)
async def test_a_bad_flag_stops_the_start(live, flags, words):
    with pytest.raises(AdapterError, match=words):
        await check_adapter_flags(Settings(model="base", **flags))


def test_while_the_store_is_down_only_what_is_in_memory_is_served(live, s3, oracles):
    def check_outage():
        check(ask(live, "zebra"), oracles[1])
        check(ask(live, "local"), oracles[2])
        for name in "turn-0", "unknown":
            response = ask(live, name)
            assert "object store" in refusal(response, 503) and response.headers["Retry-After"]
        assert models(live) == names

    eventually(lambda: "turn-0" in models(live))
    for name in "turn-1", "turn-2", "turn-3", "turn-4", "zebra":
        digest(live, name)
    names = models(live)
    with s3.hanging():
        check_outage()
    eventually(lambda: ask(live, "unknown").status_code == 404)
    s3.kill()
    check_outage()
