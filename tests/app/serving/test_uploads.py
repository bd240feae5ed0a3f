"""Uploads to a real server: by the operator, by tenants, and with `loraplex adapter push`."""

import json
import resource
import shutil
import threading

import psutil
import pytest
import torch
from safetensors.torch import load_file, save

from adapters.errors import LoraplexError
from adapters.sources.files import PEFT_CONFIG, PICKLE, SAFETENSORS, TOOL_TEMPLATE
from app.cli.adapter.push import push
from app.serving.uploads import MAX_RUNNING
from tests.adapters.serving import ADMIN, Stream, admin, ask, cards, check, models, refusal
from tests.app.serving.uploading import (
    SlowUpload,
    delete,
    files_of,
    leftovers,
    outcome,
    staged_bytes,
    upload,
)
from tests.app.support import complete, loraplex
from tests.engines.trtllm.test_serve import serve as serve_trtllm
from tests.support.added_tokens import TOOL, TokenAdapter
from tests.support.oracle import Oracle
from tests.support.server import Server, eventually, free_port

LIMIT = 24 * 2**20
TENANTS = """
[tenants.acme]
keys = ["acme-key"]
adapters = ["acme/*", "fixed"]
upload = true
upload_quota = "{quota}B"

[tenants.beta]
keys = ["beta-key"]
adapters = ["beta/*"]
upload = true

[tenants.reader]
keys = ["reader-key"]
adapters = ["reader/*"]
"""
ACME, BETA, READER, USER = (
    {"Authorization": f"Bearer {name}-key"} for name in ("acme", "beta", "reader", "user")
)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return tmp_path_factory.mktemp("uploads")


@pytest.fixture(scope="module")
def size(versions):
    return sum(map(len, files_of(versions[0]).values()))


@pytest.fixture(scope="module")
def host(tiny_model, versions, root, stored, size, tmp_path_factory):
    """acme's quota has room for two and a half adapters. `kept` is there from an earlier run."""
    for folder in root / "fixed", root / "acme/given", stored / "kept", stored / ".upload-0/new":
        shutil.copytree(versions[0], folder)
    tenants = tmp_path_factory.mktemp("tenants") / "tenants.toml"
    tenants.write_text(TENANTS.format(quota=int(2.5 * size)))
    flags = ["--adapters", root, "--adapter", f"named={versions[0]}", "--pin", "kept"]
    flags += ["--upload-dir", stored, "--max-upload-size", LIMIT]
    flags += ["--admin-key", "admin", "--tenants", tenants]
    with Server(tiny_model, *flags, api_key="user-key") as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(autouse=True)
def nothing_is_left_over(stored):
    yield
    eventually(lambda: not leftovers(stored))


def test_an_upload_brings_its_added_tokens(host, tiny_model, tmp_path):
    folder = TokenAdapter(tiny_model, tmp_path, target_modules=["q_proj"]).folder
    assert upload(host, "tools", folder).is_success
    asked = {"model": "tools", "prompt": "<tool>"}
    assert host.http.post("/tokenize", json=asked, headers=ADMIN).json()["tokens"] == [TOOL]
    assert delete(host, "tools").is_success


def test_an_upload_is_served_listed_replaced_and_deleted(
    host, stored, tiny_model, versions, oracles
):
    answer = upload(host, "run/step 1", versions[0])
    assert answer.json() == cards(host)["run/step 1"]
    assert answer.json()["status"] == "ready"
    assert "run/step 1" in models(host) and "run" not in models(host)
    assert files_of(stored / "run/step 1") == files_of(versions[0])
    check(ask(host, "run/step 1"), Oracle(tiny_model, stored / "run/step 1"))

    first = Stream(host, "run/step 1", max_tokens=400)
    assert upload(host, "run/step 1", versions[1]).json()["digest"] != answer.json()["digest"]
    second = Stream(host, "run/step 1", max_tokens=400)
    assert delete(host, "run/step 1").json() == {"name": "run/step 1", "deleted": True}
    assert "run/step 1" not in models(host) and not (stored / "run").exists()
    assert outcome(ask(host, "run/step 1")) == (404, "model_not_found")
    assert outcome(delete(host, "run/step 1")) == (404, "model_not_found")
    first.check(oracles[0])
    second.check(oracles[1])


def test_an_upload_of_an_earlier_run_is_served_and_its_pin_moves_on(host, versions, oracles):
    check(ask(host, "kept"), oracles[0])
    assert upload(host, "kept", versions[1]).json()["pinned"]
    eventually(lambda: cards(host)["kept"]["tier"] == "device")
    check(ask(host, "kept"), oracles[1])


def test_an_upload_brings_an_unloaded_name_back(host, versions, oracles):
    upload(host, "again", versions[0])
    assert admin(host, "unload", "again").status_code == 200
    upload(host, "again", versions[1])
    check(ask(host, "again"), oracles[1])


def faults(version):
    tensors = load_file(version / SAFETENSORS)
    key, weights = next(iter(tensors)), files_of(version)[SAFETENSORS]
    config = json.loads((version / PEFT_CONFIG).read_text())
    return {
        "lacks adapter_config.json": {PEFT_CONFIG: None},
        "lacks adapter_model.safetensors": {SAFETENSORS: None},
        "adapter convert": {SAFETENSORS: None, PICKLE: b"PK"},
        "cannot hold 'training_args.bin'": {"training_args.bin": b"PK"},
        "cannot hold '../../x'": {"../../x": b"x"},
        "cannot hold 'additional_chat": {"additional_chat_templates/../../x.jinja": b"x"},
        "not valid JSON": {PEFT_CONFIG: b"{"},
        "is empty": {SAFETENSORS: b""},
        "Git LFS": {SAFETENSORS: b"version https://git-lfs.github.com/spec/v1"},
        "cut short": {SAFETENSORS: weights[:-1]},
        "NaN": {SAFETENSORS: save(tensors | {key: tensors[key] * torch.nan})},
        "shape": {SAFETENSORS: save(tensors | {key: tensors[key][:, 1:].contiguous()})},
        "IA3": {PEFT_CONFIG: json.dumps(config | {"peft_type": "IA3"}).encode()},
        "not valid Jinja": {"chat_template.jinja": b"{% for %}"},
        "Cannot read tool_use.jinja": {TOOL_TEMPLATE: b"caf\xe9 au lait"},
    }


def test_a_refused_upload_changes_nothing(host, stored, versions, oracles):
    before = upload(host, "steady", versions[0]).json()
    for reason, changes in faults(versions[1]).items():
        for name in "steady", "never/there":
            response = upload(host, name, versions[1], changes)
            assert outcome(response) == (400, "invalid_adapter"), reason
            assert reason in refusal(response) and str(stored) not in response.text
    assert cards(host)["steady"] == before
    assert "never/there" not in cards(host) and not (stored / "never").exists()
    check(ask(host, "steady"), oracles[0])


@pytest.mark.parametrize(
    "name",
    [
        *("", "..", "../x", "/x", "a//b", "a/", ".lock", "a/.b", "a\\b", "a\0", "a/b/c/d"),
        *("a,b", "base", "base:fixed", "x" * 256, "é" * 200, f"a/{PEFT_CONFIG}"),
    ],
    ids=lambda name: ascii(name[:24]),
)
def test_a_bad_name_is_refused(host, versions, name):
    assert outcome(upload(host, name, versions[0])) == (400, "invalid_name")
    assert outcome(delete(host, name)) == (404, "model_not_found")


def test_an_upload_takes_no_other_adapters_name(host, versions, oracles):
    assert admin(host, "load", "loaded", "fixed").status_code == 200
    for name in "fixed", "acme/given", "named", "loaded":
        assert outcome(upload(host, name, versions[1])) == (409, "name_taken")
        assert outcome(delete(host, name)) == (409, "not_an_upload")
        check(ask(host, name), oracles[0])
    # The upload's parent folder has the name of an adapter under --adapters.
    assert upload(host, "fixed/next", versions[1]).status_code == 200
    check(ask(host, "fixed"), oracles[0])
    check(ask(host, "fixed/next"), oracles[1])


def test_of_two_uploads_that_would_nest_the_first_to_end_wins(host, stored, versions):
    outer = SlowUpload(host, "nest", files_of(versions[0])).send(keep=100)
    eventually(lambda: staged_bytes(stored))
    assert upload(host, "nest/inner", versions[0]).status_code == 200
    assert "'nest/final'" in refusal(outer.send().answer(), 409)
    assert outcome(delete(host, "nest")) == (404, "model_not_found")
    assert "nest/inner" in models(host)


def test_the_old_version_serves_while_an_upload_arrives_and_after_it_is_cut(
    host, stored, versions, oracles
):
    upload(host, "cut", versions[0])
    arriving = SlowUpload(host, "cut", files_of(versions[1])).send(keep=1000)
    eventually(lambda: staged_bytes(stored))
    check(ask(host, "cut"), oracles[0])
    arriving.close()
    eventually(lambda: not leftovers(stored))
    check(ask(host, "cut"), oracles[0])


def test_a_write_that_fails_is_a_507_and_the_old_version_serves(host, versions, oracles):
    upload(host, "full", versions[0])
    process = psutil.Process(host.process.pid)
    before = process.rlimit(resource.RLIMIT_FSIZE)
    process.rlimit(resource.RLIMIT_FSIZE, (2**20, before[1]))
    try:
        response = upload(host, "full", versions[1], {"README.md": bytes(2**21)})
    finally:
        process.rlimit(resource.RLIMIT_FSIZE, before)
    assert outcome(response) == (507, "insufficient_storage")
    check(ask(host, "full"), oracles[0])


def test_concurrent_uploads_fail_no_request_and_mix_no_files(host, stored, versions, pool):
    digests = [upload(host, "busy", version).json()["digest"] for version in versions]
    done = threading.Event()

    def keep_asking():
        seen = []
        while not done.is_set():
            response = ask(host, "busy", prompt=[5, 6], max_tokens=1)
            assert response.status_code == 200, response.text
            seen.append(response.json()["batching"]["adapter_digest"])
        return seen

    asking = [pool.submit(keep_asking) for _ in range(2)]
    try:
        answers = list(pool.map(lambda version: upload(host, "busy", version), versions * 4))
    finally:
        done.set()
    assert [answer.json()["digest"] for answer in answers] == digests * 4
    assert {digest for future in asking for digest in future.result()} <= set(digests)
    winner = versions[digests.index(cards(host)["busy"]["digest"])]
    assert files_of(stored / "busy") == files_of(winner)


def test_the_limits_on_size_are_not_those_of_other_bodies(host, versions):
    assert upload(host, "large", versions[0], {"README.md": bytes(10 * 2**20)}).status_code == 200
    response = upload(host, "large", versions[0], {PEFT_CONFIG: bytes(5 * 2**20)})
    assert "limit of 4 MiB" in refusal(response, 413)
    unsent = SlowUpload(host, "large", files_of(versions[0]), declared=2 * LIMIT)
    assert "--max-upload-size" in refusal(unsent.answer(), 413)

    def chunks():
        disposition = f'form-data; name="files"; filename="{SAFETENSORS}"'
        yield f"--edge\r\nContent-Disposition: {disposition}\r\n\r\n".encode()
        yield bytes(LIMIT + 100)

    headers = ADMIN | {"Content-Type": "multipart/form-data; boundary=edge"}
    response = host.http.put("/v1/adapters/large", content=chunks(), headers=headers)
    assert "--max-upload-size" in refusal(response, 413)


def test_only_the_admin_key_and_a_tenant_in_its_own_names_may_upload(host, versions):
    assert upload(host, "beta/own", versions[0], headers=BETA).status_code == 200
    for headers, name, expected in [
        ({"Authorization": "Bearer wrong"}, "x", (401, "invalid_api_key")),
        (USER, "beta/own", (403, "admin_key_required")),
        (READER, "reader/x", (403, "upload_not_allowed")),
        (ACME, "fixed", (403, "upload_not_allowed")),
    ]:
        assert outcome(upload(host, name, versions[1], headers=headers)) == expected
        assert outcome(delete(host, name, headers)) == expected
    for name in "acme", "acmes/x", "acme/../beta/own":
        assert upload(host, name, versions[1], headers=ACME).status_code in (400, 403)

    def acmes_view():
        tried = upload(host, "beta/own", versions[1], headers=ACME), delete(host, "beta/own", ACME)
        return [(response.status_code, response.text) for response in tried]

    while_it_exists = acmes_view()
    assert delete(host, "beta/own", BETA).status_code == 200
    assert acmes_view() == while_it_exists
    assert [status for status, _ in while_it_exists] == [403, 404]


def test_a_tenant_stays_within_its_quota(host, stored, versions, size):
    files, over = files_of(versions[0]), (413, "upload_quota_exceeded")
    assert upload(host, "acme/one", versions[0], headers=ACME).status_code == 200
    first = SlowUpload(host, "acme/two", files, ACME).send(keep=10)
    eventually(lambda: staged_bytes(stored) > 0.75 * size)
    assert outcome(upload(host, "acme/three", versions[0], headers=ACME)) == over
    assert first.send().answer().status_code == 200
    assert outcome(SlowUpload(host, "acme/three", files, ACME, 10 * size).answer()) == over
    # A new version takes the place of the old one.
    assert upload(host, "acme/two", versions[1], headers=ACME).status_code == 200
    assert delete(host, "acme/one", ACME).status_code == 200

    late = SlowUpload(host, "acme/three", files, ACME).send(keep=10)
    eventually(lambda: staged_bytes(stored))
    # Another server that shares the folder takes an upload meanwhile.
    shutil.copytree(versions[0], stored / "acme/elsewhere")
    assert outcome(late.send().answer()) == over


def test_a_tenants_slow_uploads_hold_up_only_its_own(host, stored, versions):
    slow = [SlowUpload(host, f"beta/{i}", {PEFT_CONFIG: b""}, BETA) for i in range(MAX_RUNNING)]
    eventually(lambda: len(leftovers(stored)) == MAX_RUNNING)
    assert outcome(upload(host, "beta/x", versions[0], headers=BETA)) == (429, "too_many_uploads")
    assert upload(host, "other", versions[0]).status_code == 200
    for each in slow:
        each.close()


def test_uploads_are_off_without_the_flag(server, versions):
    assert "--upload-dir" in refusal(upload(server, "x", versions[0]), 403)
    assert "--upload-dir" in refusal(delete(server, "red"), 403)


def test_push_sends_a_checkpoints_adapter_and_nothing_else(
    host, stored, tiny_model, versions, oracles, tmp_path
):
    folder = shutil.copytree(versions[2], tmp_path / "checkpoint-5")
    (folder / TOOL_TEMPLATE).parent.mkdir()
    (folder / TOOL_TEMPLATE).write_text("{{ tools }}")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    for file in tiny_model.glob("tokenizer*"):
        shutil.copy(file, folder)
    own = {path.relative_to(folder) for path in folder.rglob("*")}
    for file in "optimizer.pt", "rng_state.pth", "trainer_state.json", "training_args.bin", PICKLE:
        (folder / file).write_bytes(b"PK")
    shutil.copytree(versions[0], folder / "ref")

    name, env = "pushed/é #5?", {"LORAPLEX_ADMIN_KEY": "admin"}
    result = loraplex("adapter", "push", f"{host.url}/v1", name, folder, env=env)
    assert result.returncode == 0, result.stderr
    assert cards(host)[name]["digest"] in result.stdout and "KiB" in result.stderr
    assert {path.relative_to(stored / name) for path in (stored / name).rglob("*")} == own
    check(ask(host, name), oracles[2])
    chat = {"model": name, "messages": [{"role": "user", "content": "the"}]}
    plain = host.http.post("/tokenize", json={"model": name, "prompt": "the"}).json()
    assert host.http.post("/tokenize", json=chat).json()["tokens"] == plain["tokens"]


def test_push_says_why_it_failed(host, versions, tmp_path):
    def reason(name="p", folder=versions[0], headers=ADMIN, url=host.url):
        with pytest.raises(LoraplexError) as caught:
            push(url, headers, name, folder)
        return str(caught.value)

    assert "(401). Missing or wrong API key" in reason(headers={})
    assert "(409). 'named' names an adapter that was not uploaded" in reason("named")
    assert "cannot be a part of a name" in reason("../x")
    assert "Cannot connect" in reason(url=f"http://127.0.0.1:{free_port()}")
    folder = shutil.copytree(versions[0], tmp_path / "run/checkpoint-1")
    assert "checkpoint-1" in reason(folder=folder.parent)
    with (folder / SAFETENSORS).open("ab") as weights:
        weights.truncate(2**32)
    assert "--max-upload-size" in reason(folder=folder)
    (folder / SAFETENSORS).rename(folder / PICKLE)
    assert "adapter convert" in reason(folder=folder)


@pytest.mark.external
def test_a_server_that_is_killed_midway_restarts_with_the_old_version(
    tiny_model, versions, oracles, tmp_path
):
    flags = ["--upload-dir", tmp_path / "new/folder", "--allow-runtime-lora-updating"]
    with Server(tiny_model, *flags) as first:
        assert upload(first, "a/b", versions[0], headers={}).status_code == 200
        arriving = SlowUpload(first, "a/b", files_of(versions[1])).send(keep=1000)
        eventually(lambda: staged_bytes(flags[1]))
        first.process.kill()
        arriving.close()
    assert leftovers(flags[1])
    with Server(tiny_model, *flags[:2]) as second:
        assert not leftovers(flags[1])
        assert models(second) == ["base", "a/b"]
        check(ask(second, "a/b"), oracles[0])
        assert outcome(upload(second, "a/b", versions[1])) == (403, "admin_key_not_set")
        assert "Nobody may upload" in second.log


@pytest.mark.external
def test_the_stand_in_for_tensorrt_llm_checks_an_upload_too(tiny_model, tiny_adapters, tmp_path):
    flags = ["--upload-dir", tmp_path, "--admin-key", "admin"]
    flags += ["--engine-option", "lora_config.max_lora_rank=16"]
    with serve_trtllm("1.2.1", tiny_model, *flags) as running:
        digest = upload(running, "a/b", tiny_adapters / "red").json()["digest"]
        assert "rank" in refusal(upload(running, "a/b", tiny_adapters / "blue"))
        assert complete(running, "a/b").json()["batching"]["adapter_digest"] == digest
        assert delete(running, "a/b").status_code == 200
