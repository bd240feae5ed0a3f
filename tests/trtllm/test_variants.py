"""Every kind of valid adapter folder is either applied exactly or refused by name."""

import pytest

from adapters.errors import AdapterError
from adapters.folder import ref_of
from tests.adapters.variants import PLAIN, VARIANTS
from tests.contract.harness import PROMPT, running
from tests.support.oracle import Oracle


@pytest.fixture(scope="module")
async def engine(tiny_model):
    async with running("1.2.1", tiny_model, options={"lora_config.max_lora_rank": 256}) as harness:
        yield harness


@pytest.mark.parametrize("name", sorted(PLAIN))
async def test_plain_lora_in_any_form_matches_peft(engine, tiny_model, tmp_path, name):
    twin = VARIANTS[name](tiny_model, tmp_path / name)
    [choice] = (await engine.ask(adapter=ref_of(name, tmp_path / name), logprobs=0)).choices
    engine.check_greedy(Oracle(tiny_model, twin), PROMPT, choice)
    assert choice.logprobs != (await engine.ask(logprobs=0)).choices[0].logprobs


@pytest.mark.parametrize("name", sorted(VARIANTS.keys() - PLAIN))
async def test_anything_more_is_refused(engine, tiny_model, tmp_path, name):
    VARIANTS[name](tiny_model, tmp_path / name)
    with pytest.raises(AdapterError, match=r"1\.2\.1 would not apply .* --engine native"):
        await engine.ask(adapter=ref_of(name, tmp_path / name))
