"""Two replicas behind deploy/haproxy.cfg that share uploads, a file of tenants and a bucket."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.adapters.serving import ask, cards, check, models
from tests.adapters.stores.s3 import BUCKET, S3
from tests.app.serving.uploading import SlowUpload, delete, files_of, leftovers, outcome, upload
from tests.app.support import complete, loraplex
from tests.deploy.balancer import haproxy, ready
from tests.support.server import Server, eventually

pytestmark = pytest.mark.external

TENANTS = """
[tenants.acme]
keys = {keys}
upload = true

[tenants.small]
keys = ["small-key"]
upload = true
upload_quota = {quota}
"""


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


ACME, SMALL = bearer("acme-key"), bearer("small-key")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    log = tmp_path_factory.mktemp("s3") / "log"
    with pytest.MonkeyPatch.context() as patch, S3(log, patch) as running:
        yield running


@pytest.fixture(scope="module")
def set_keys(root, versions):
    """Writes the file of tenants with these keys for acme. `small` has room for one adapter."""
    quota = sum(map(len, files_of(versions[0]).values())) * 3 // 2

    def write(*keys):
        (root / "tenants.toml").write_text(TENANTS.format(keys=json.dumps(keys), quota=quota))

    write("acme-key")
    return write


@pytest.fixture(scope="module")
def replicas(tiny_model, root, s3, set_keys):
    flags = ["--upload-dir", root / "uploads", "--tenants", root / "tenants.toml"]
    flags += ["--adapters", f"s3://{BUCKET}/adapters", "--admin-key", "admin"]
    # A new interpreter takes the variables that lead to this S3 server.
    servers = [Server(tiny_model, *flags, api_key="operator", fresh=True) for _ in range(2)]
    with ready(*servers) as running:
        yield running
        assert not any("Traceback" in replica.log for replica in running)


@pytest.fixture(scope="module")
def balancer(replicas):
    with haproxy(replicas) as running:
        yield running


@pytest.fixture(scope="module")
def large(versions, tmp_path_factory):
    """An adapter whose files are 64 times the size of HAProxy's buffer."""
    folder = shutil.copytree(versions[0], tmp_path_factory.mktemp("large") / "adapter")
    (folder / "README.md").write_bytes(os.urandom(2**23).hex().encode())
    return folder


def digest(server, name):
    return complete(server, name, 1).raise_for_status().json()["batching"]["adapter_digest"]


def test_both_replicas_serve_an_upload_its_successor_and_its_deletion_at_once(
    balancer, replicas, versions, oracles
):
    for version, oracle in zip(versions, oracles, strict=True):
        card = upload(balancer, "acme/sql", version, headers=ACME).raise_for_status().json()
        for server in *replicas, balancer:
            assert (
                check(ask(server, "acme/sql"), oracle)["batching"]["adapter_digest"]
                == card["digest"]
            )
    delete(balancer, "acme/sql", ACME).raise_for_status()
    for server in *replicas, balancer:
        assert outcome(ask(server, "acme/sql")) == (404, "model_not_found")


@pytest.mark.parametrize("name", ["flat", "acme/listed", "acme/run/step-1"])
def test_both_replicas_list_an_upload_with_no_request_for_it(balancer, replicas, versions, name):
    def listed():
        return {name in listing(replica) for listing in (models, cards) for replica in replicas}

    upload(balancer, name, versions[0]).raise_for_status()
    eventually(lambda: listed() == {True})
    delete(balancer, name).raise_for_status()
    eventually(lambda: listed() == {False})


def test_one_replica_replaces_and_deletes_what_the_other_took(replicas, versions):
    one, other = replicas
    upload(one, "moved", versions[0]).raise_for_status()
    card = upload(other, "moved", versions[1]).raise_for_status().json()
    assert digest(one, "moved") == card["digest"]
    upload(other, "unseen", versions[0]).raise_for_status()
    for name in "moved", "unseen":
        assert outcome(delete(one, name)) == (200, None)
        assert outcome(delete(other, name)) == (404, "model_not_found")


def test_a_name_that_is_replaced_without_a_pause_is_never_served_stale(replicas, versions):
    """A folder that keeps changing looks like a copy in progress, but each upload is whole."""
    taker, other = replicas
    digests = [upload(taker, "policy", version).json()["digest"] for version in versions[:2]]
    assert digest(other, "policy") == digests[1]
    newer = [upload(taker, "policy", versions[0]).json()["digest"]]
    with ThreadPoolExecutor() as pool:
        request = pool.submit(digest, other, "policy")
        while not request.done():
            newer.append(upload(taker, "policy", versions[2]).json()["digest"])
    assert request.result() in newer


def test_a_large_upload_passes(balancer, replicas, large, root):
    done = loraplex("adapter", "push", balancer.url, "acme/large", large, "--api-key", "acme-key")
    assert done.returncode == 0, done.stderr
    assert files_of(root / "uploads/acme/large") == files_of(large)
    assert digest(replicas[0], "acme/large") == digest(replicas[1], "acme/large")


def test_a_refusal_reaches_a_client_that_has_sent_only_the_head(balancer, large):
    for name, key, expected in [
        ("acme/large", SMALL, (403, "upload_not_allowed")),
        ("small/large", SMALL, (413, "upload_quota_exceeded")),
        ("acme/large", bearer("wrong"), (401, "invalid_api_key")),
    ]:
        assert outcome(SlowUpload(balancer, name, files_of(large), key).answer()) == expected
        assert outcome(upload(balancer, name, large, headers=key)) == expected


def test_a_quota_holds_over_both_replicas(balancer, replicas, versions, root):
    files = files_of(versions[0])
    begun = [
        SlowUpload(replica, f"small/{index}", files, SMALL).send(keep=100)
        for index, replica in enumerate(replicas)
    ]
    eventually(lambda: len(leftovers(root / "uploads")) == 2)
    for one in begun:
        one.send()
    outcomes = [outcome(one.answer()) for one in begun]
    assert sorted(outcomes) == [(200, None), (413, "upload_quota_exceeded")]

    for server in *replicas, balancer:
        assert upload(server, "small/more", versions[0], headers=SMALL).status_code == 413
    delete(balancer, f"small/{outcomes.index((200, None))}", SMALL).raise_for_status()
    assert outcome(upload(balancer, "small/more", versions[0], headers=SMALL)) == (200, None)


def test_a_key_is_rotated_with_no_request_refused(balancer, replicas, set_keys):
    def statuses(key):
        return {
            complete(server, headers=bearer(key)).status_code for server in (*replicas, balancer)
        }

    def until(key, status, meanwhile):
        def holds():
            assert statuses(meanwhile) == {200}
            return statuses(key) == {status}

        eventually(holds)

    assert statuses("next-key") == {401}
    set_keys("acme-key", "next-key")
    until("next-key", 200, meanwhile="acme-key")
    set_keys("next-key")
    until("acme-key", 401, meanwhile="next-key")
    set_keys("acme-key")
    eventually(lambda: statuses("acme-key") == {200})


def test_both_replicas_follow_an_adapter_in_the_store(balancer, replicas, s3, versions, oracles):
    s3.put_folder(versions[0], "adapters/stored")
    for server in balancer, *replicas:
        first = check(ask(server, "stored"), oracles[0])["batching"]["adapter_digest"]
        assert outcome(upload(server, "stored", versions[1])) == (409, "name_taken")

    s3.put_folder(versions[1], "adapters/stored")
    for server in *replicas, balancer:
        eventually(lambda server=server: digest(server, "stored") != first)
        check(ask(server, "stored"), oracles[1])

    s3.delete(*(f"adapters/stored/{file}" for file in files_of(versions[1])))
    for server in *replicas, balancer:
        eventually(lambda server=server: ask(server, "stored").status_code == 404)
