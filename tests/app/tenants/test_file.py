"""The file of tenants, and the keyring that follows it."""

import asyncio
import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.datastructures import Headers

from adapters.errors import LoraplexError
from app.api.auth import authenticate
from app.observability.metrics import Metrics
from app.serving import keyring as keyring_module
from app.serving.keyring import Keyring
from app.serving.tenant import OPERATOR, Tenant
from app.serving.tenants_file import (
    MAX_BYTES,
    TenantsFileError,
    key_digest,
    parse_tenants,
    read_tenants_text,
)
from app.settings import Settings
from tests.app.tenants.support import ACME_KEY, ACME_SECOND_KEY, GLOBEX_KEY, TENANTS, hashed
from tests.support.server import eventually

KEY = "sk-secret-5b21"
GOOD = f'[tenants.a]\nkeys = ["{KEY}"]\n'
BAD = {
    "": "empty",
    f"[tenants.a]\nkeys = [{KEY}]": "not valid TOML (at line 2, column 9)",
    f'[tenants.a]\nkeys = ["{KEY}"': "not valid TOML (at end of document)",
    f"[tenants.{KEY}]\n[tenants.{KEY}]": "given twice",
    f"a = {'[' * 5000}": "not valid TOML",
    GOOD.replace("tenants", "tenant"): "[tenants.NAME]",
    GOOD.replace("[tenants.a]", "[[tenants]]"): "[tenants.NAME]",
    f'{KEY} = "a"\n{GOOD}': "other than tenants' tables",
    f'[tenants]\n{KEY} = "a"': "Tenant number 1 has no `keys`",
    f"{GOOD}[tenants.{KEY}]\nweight = 2": "Tenant number 2 has no `keys`",
    GOOD.replace(".a]", ".a.com]"): "A NAME with a dot needs quotes",
    GOOD.replace(".a]", '."../a"]'): "needs another name",
    GOOD.replace(".a]", '.""]'): "needs another name",
    f'[tenants.a]\nkeys = "{KEY}"': "`keys` must be a list",
    f'{GOOD}{KEY} = "b"': "The settings are keys, adapters",
    f"{GOOD}max-requests = 2": "Did you mean `max_requests`?",
    f'{GOOD}adapters = "a/*"': "`adapters` must be a list",
    f'{GOOD}upload = "false"': "`upload` must be true or false",
    f'{GOOD}upload_quota = "{KEY}"': "`upload_quota` must be a size",
    f"{GOOD}upload_quota = inf": "`upload_quota` must be a size",
    f"{GOOD}weight = 0": "In [tenants.a], `weight` must be a number from",
    f"{GOOD}weight = nan": "`weight` must be",
    f"{GOOD}max_requests = 1.5": "`max_requests` must be",
    GOOD.replace(KEY, " "): "Key 1 of [tenants.a] must be one or more",
    GOOD.replace(KEY, f"{KEY}é"): "printable ASCII",
    GOOD.replace(KEY, f"sha256:{KEY}"): "64 hex digits",
    GOOD.replace(KEY, hashed("")): "hash of an empty key",
    GOOD.replace(KEY, hashed("operator")): "also --api-key's or --admin-key's",
    f'{GOOD}[tenants.b]\nkeys = ["b", "{hashed(KEY)}"]': "Key 2 of [tenants.b] is also a key of",
}


def test_a_table_gives_its_tenant():
    tenants = parse_tenants(TENANTS)
    acme = tenants.by_digest[key_digest(ACME_KEY)]
    assert tenants.names == ["acme", "globex"]
    assert tenants.by_digest[key_digest(ACME_SECOND_KEY)] is acme
    assert (acme.upload, acme.upload_quota, acme.weight) == (True, 20 * 2**30, 2)
    assert tenants.by_digest[key_digest(GLOBEX_KEY)].max_requests == 2
    assert list(parse_tenants(GOOD).by_digest.values()) == [Tenant(name="a")]
    assert parse_tenants("[tenants]").names == []


def test_a_tenant_sees_what_its_patterns_match_and_what_it_may_upload():
    text = GOOD + 'upload = true\nadapters = ["sql", "*-public", "run[1]?/*"]'
    (tenant,) = parse_tenants(text).by_digest.values()
    assert all(map(tenant.sees, ["a/x", "a/run/2", "sql", "b/c-public", "run[1]?/x"]))
    assert not any(map(tenant.sees, ["a", "ab/x", "A/x", "sql2", "sql\n", "b/sql", "run1x/x"]))


@pytest.mark.parametrize("text", BAD, ids=range(len(BAD)))
def test_a_bad_file_is_refused_with_the_cause_and_without_its_key(text):
    with pytest.raises(TenantsFileError) as refusal:
        parse_tenants(text, ["operator"])
    assert BAD[text] in str(refusal.value)
    assert KEY not in str(refusal.value)


@settings(max_examples=300)
@given(st.integers(0, len(TENANTS)), st.integers(0, 9), st.text('"[]{}=,.#\\\n 0é', max_size=2))
def test_no_slip_of_the_hand_crashes_or_shows_a_key(start, deleted, typed):
    try:
        parse_tenants(TENANTS[:start] + typed + TENANTS[start + deleted :])
    except TenantsFileError as refusal:
        assert ACME_KEY not in str(refusal) and GLOBEX_KEY not in str(refusal)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(tmp_path, encoding):
    file = tmp_path / "tenants.toml"
    file.write_text(TENANTS, encoding, newline="\r\n")
    assert parse_tenants(read_tenants_text(file)) == parse_tenants(TENANTS)


async def test_start_up_names_what_is_wrong(tmp_path):
    (tmp_path / "latin").write_bytes(f"# café\n{GOOD}".encode("latin-1"))
    (tmp_path / "huge").write_bytes(b" " * (MAX_BYTES + 1))
    causes = {"missing": "No such file", "": "a folder", "latin": "UTF-8", "huge": "8 MiB"}
    for name, cause in causes.items():
        with pytest.raises(LoraplexError, match=f"--tenants {tmp_path / name}: .*{cause}"):
            await Keyring(Settings(model="m", tenants=tmp_path / name), Metrics("m")).start()
    both = Settings(model="m", tenants=tmp_path, allow_runtime_lora_updating=True)
    with pytest.raises(LoraplexError, match="cannot go with --allow-runtime-lora-updating"):
        await Keyring(both, Metrics("m")).start()


async def test_tenants_alone_make_keys_required_and_start_their_series(tmp_path, caplog):
    (tmp_path / "t").write_text(GOOD)
    flags = Settings(model="m", tenants=tmp_path / "t", admin_key="admin", public_metrics=True)
    keyring = Keyring(flags, metrics := Metrics("m"))
    await keyring.start()
    await keyring.close()

    def owner(value):
        return authenticate(Headers({"authorization": value}), flags, keyring)

    assert (owner(f"Bearer {KEY}").name, owner("Bearer admin")) == ("a", OPERATOR)
    assert owner("").status == owner("Bearer ").status == 401
    labels = {"tenant": "a", "kind": "prompt"}
    assert metrics.registry.get_sample_value("loraplex_tenant_tokens_total", labels) == 0
    assert "With --public-metrics" in caplog.text


async def test_a_version_counts_once_it_has_been_read_twice(tmp_path, monkeypatch, caplog):
    file = tmp_path / "t"
    caplog.set_level(logging.INFO, "loraplex")
    half, whole = GOOD + "max_requests = 1", GOOD + "max_requests = 16"
    # The file holds each of these for one read. None stands for no file.
    script = [GOOD, "", half, whole, whole, None, None, None, "[", "[", "[", GOOD, GOOD, GOOD]
    keyring, limits = Keyring(Settings(model="m", tenants=file), Metrics("m")), []

    def edit_then_read(file):
        if script:
            limits.append((tenant := keyring.owner(KEY)) and tenant.max_requests)
            file.unlink(missing_ok=True)
            if (text := script.pop(0)) is not None:
                file.write_text(text)
        return read_tenants_text(file)

    assert 3 * keyring_module.POLL_SECONDS < 2
    monkeypatch.setattr(keyring_module, "POLL_SECONDS", 0)
    monkeypatch.setattr(keyring_module, "read_tenants_text", edit_then_read)
    await keyring.start()
    await asyncio.to_thread(eventually, lambda: not script)
    await keyring.close()
    assert limits == [None] * 5 + [16] * 8 + [None]
    assert [record.levelname for record in caplog.records] == ["INFO", "ERROR", "ERROR", "INFO"]
    assert "No such file" in caplog.messages[1] and "not valid TOML" in caplog.messages[2]
