"""Every kind of valid adapter folder is either applied exactly or refused by name."""

import pytest

from adapters.errors import AdapterError
from adapters.sources.files import ref_of
from tests.adapters.variants import PLAIN, VARIANTS
from tests.engines.contract.harness import PROMPT, running
from tests.support.added_tokens import TokenAdapter
from tests.support.classifiers import make_classifier
from tests.support.models import make_adapter, make_model
from tests.support.oracle import Oracle


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With biases, so that the adapters that train them are more than plain LoRA."""
    return make_model(tmp_path_factory.mktemp("biased"), attention_bias=True)


@pytest.fixture(scope="module")
async def engine(model):
    async with running("1.2.1", model, options={"lora_config.max_lora_rank": 256}) as harness:
        yield harness


@pytest.mark.parametrize("name", sorted(PLAIN))
async def test_plain_lora_in_any_form_matches_peft(engine, model, tmp_path, name):
    twin = VARIANTS[name](model, tmp_path / name)
    [choice] = (await engine.ask(adapter=ref_of(name, tmp_path / name), logprobs=0)).choices
    engine.check_greedy(Oracle(model, twin), PROMPT, choice)
    assert choice.logprobs != (await engine.ask(logprobs=0)).choices[0].logprobs


async def test_resized_tables_are_refused_by_name(engine, model, tmp_path):
    with pytest.raises(AdapterError, match="would not apply the resized tables of added tokens"):
        await engine.ask(adapter=ref_of("own", TokenAdapter(model, tmp_path).folder))


@pytest.mark.parametrize("name", sorted(VARIANTS.keys() - PLAIN))
async def test_anything_more_is_refused(engine, model, tmp_path, name):
    VARIANTS[name](model, tmp_path / name)
    with pytest.raises(AdapterError, match=r"1\.2\.1 would not apply .* --engine native"):
        await engine.ask(adapter=ref_of(name, tmp_path / name))


async def test_heads_and_activated_lora_are_refused_by_name(engine, model, tmp_path):
    for words, folder in {
        "classifier head": make_classifier(model, tmp_path / "head", labels=2),
        "activated LoRA": make_adapter(model, tmp_path / "alora", alora_invocation_tokens=[5]),
    }.items():
        with pytest.raises(AdapterError, match=f"would not apply .*{words}"):
            await engine.ask(adapter=ref_of(folder.name, folder))
