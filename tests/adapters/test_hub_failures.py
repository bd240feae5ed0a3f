"""What is in the cache is served while the Hub fails. For the rest, the user learns the reason."""

import shutil

import pytest

from adapters.errors import AdapterError
from adapters.sources.hub import fetch_adapter
from engines.checkpoint import resolve_checkpoint, resolve_config, resolve_tokenizer
from engines.protocol import StartupError
from tests.adapters.folders import CONFIG, WEIGHTS
from tests.adapters.hub import COMMIT, FAILURES, NO_SUCH_REVISION, failing_hub, fake_hub

REPO = "owner/repo"
MODEL = ["config.json", "tokenizer.json", "model.safetensors"]
ADAPTER = [f"sql/{CONFIG}", f"sql/{WEIGHTS}"]
FETCHES = [
    lambda: resolve_checkpoint(REPO),
    lambda: resolve_checkpoint(REPO, revision=COMMIT),
    lambda: resolve_tokenizer(REPO),
    lambda: resolve_config(REPO),
    lambda: fetch_adapter(f"{REPO}/sql"),
    lambda: fetch_adapter(f"{REPO}/sql@{COMMIT}"),
]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for name in MODEL + ADAPTER:
        (file := tmp_path / "repo" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(name)
    return lambda **options: fake_hub(
        REPO, tmp_path / "repo", tmp_path / "cache", monkeypatch, **options
    )


@pytest.fixture
def failing(tmp_path, monkeypatch):
    return lambda failure: failing_hub(failure, tmp_path / "cache", monkeypatch)


def forget_listings(tmp_path):
    """Leave the cache as transformers and PEFT do, which fetch files one by one."""
    for listings in tmp_path.glob("cache/*/trees"):
        shutil.rmtree(listings)


@pytest.mark.parametrize("failure", FAILURES)
def test_the_cache_stands_in_and_the_log_says_why(hub, failing, failure, tmp_path, caplog):
    with hub():
        folders = [fetch() for fetch in FETCHES]
    forget_listings(tmp_path)
    with failing(failure):
        assert [fetch() for fetch in FETCHES] == folders
    assert caplog.text.count(f"Using the cached copy of {REPO}") == len(FETCHES)


@pytest.mark.parametrize("failure", FAILURES)
def test_without_a_cached_copy_the_hubs_reason_is_given(failing, failure):
    with failing(failure):
        for fetch in FETCHES:
            with pytest.raises((StartupError, AdapterError), match=FAILURES[failure]) as caught:
                fetch()
            assert "\n" not in str(caught.value)


def test_a_silent_hub_is_waited_for_once(hub, failing):
    with hub():
        resolve_checkpoint(REPO), fetch_adapter(f"{REPO}/sql")
    with failing("silent") as asked:
        for fetch in FETCHES:
            fetch()
    assert len(asked) <= 1


def test_half_a_download_does_not_stand_in(hub, failing, tmp_path):
    with hub():
        folder = resolve_checkpoint(REPO)
        fetch_adapter(f"{REPO}/sql")
    for name in ("model.safetensors", "tokenizer.json", f"sql/{WEIGHTS}"):
        (folder / name).unlink()
    forget_listings(tmp_path)
    with failing("503"):
        with pytest.raises(StartupError, match="Reason 503"):
            resolve_checkpoint(REPO)
        with pytest.raises(StartupError, match="Reason 503"):
            resolve_tokenizer(REPO)
        with pytest.raises(AdapterError, match="Reason 503"):
            fetch_adapter(f"{REPO}/sql")


def test_a_refused_file_gives_the_hubs_reason(hub):
    refusal = pytest.raises(StartupError, match="403: The token may not read this")
    with hub(forbidden=["model.safetensors"]), refusal:
        resolve_checkpoint(REPO)


def test_a_hub_that_answers_has_the_last_word(hub, tmp_path):
    with hub():
        old = fetch_adapter(f"{REPO}/sql")
    (old.parents[2] / "refs" / NO_SUCH_REVISION).write_text(COMMIT)
    (tmp_path / "repo/sql" / WEIGHTS).write_text("later")
    with hub(commit="ab" * 20):
        assert (fetch_adapter(f"{REPO}/sql") / WEIGHTS).read_text() == "later"
        with pytest.raises(AdapterError, match="no such revision"):
            fetch_adapter(f"{REPO}/sql@{NO_SUCH_REVISION}")


def test_offline_mode_asks_nothing_and_is_named(hub, failing, tmp_path, monkeypatch, caplog):
    with hub():
        folders = [fetch() for fetch in FETCHES]
    forget_listings(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with failing("503") as asked:
        assert [fetch() for fetch in FETCHES] == folders
        with pytest.raises(StartupError, match="HF_HUB_OFFLINE is set"):
            resolve_checkpoint("owner/other")
    assert not asked and "cached copy" not in caplog.text
