"""The limits that the flags and the free memory set."""

from types import SimpleNamespace

import pytest

from app.server import engine_config
from app.settings import Settings
from engines.native.build import prepare
from engines.protocol import StartupError
from tests.engines.native.driver import Driver


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"max_model_len": 2000}, "--max-model-len 2000"),
        ({"max_model_len": 1000, "kv_cache_memory": 100_000}, "--kv-cache-memory"),
        ({"kv_cache_memory": 2**50}, "Too little memory"),
    ],
)
def test_limits_that_cannot_hold_are_refused(tiny_model, flags, named):
    with pytest.raises(StartupError, match=named):
        Driver(tiny_model, **flags)


def test_the_context_shrinks_to_a_small_kv_cache(tiny_model):
    info = Driver(tiny_model, kv_cache_memory=100_000).info
    assert info.max_model_len == info.kv_cache_tokens == 192


def test_a_server_without_adapters_keeps_little_memory_for_them(tiny_model):
    tokenizer = SimpleNamespace(eos_token_ids=(), unknown_token_ids=())

    def budget(**flags):
        settings = Settings(model=str(tiny_model), device="cpu", **flags)
        setup = prepare(engine_config(settings, tiny_model, tokenizer), print, print)
        return setup.split_memory().adapter_bytes

    assert 8 * budget() < min(budget(adapters=[tiny_model]), budget(admin_key="key"))
