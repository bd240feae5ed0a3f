import asyncio
import shutil
from pathlib import Path

import pytest

from adapters.errors import AdapterChangedError, AdapterError
from adapters.identity import MixPart, mix_of
from adapters.sources.files import ref_of
from engines.protocol import AdapterRead, CacheEvent
from tests.engines.contract.harness import PROMPT, collect, until
from tests.support.models import make_adapter
from tests.support.oracle import Oracle

LONG = [5 + 11 * i % 300 for i in range(100)]


async def test_adapters_and_the_base_each_match_peft_in_one_batch(engine, adapter, oracle):
    names = ["plain", "odd-rank", "rank-1", "rslora", "patterns", "one-layer"]
    refs = [None, *map(adapter, names)]
    answers = await asyncio.gather(*(engine.ask(adapter=ref, logprobs=0) for ref in refs))
    for ref, answer in zip(refs, answers, strict=True):
        engine.check_greedy(oracle(ref), PROMPT, answer.choices[0])
    assert len({tuple(answer.tokens) for answer in answers}) == len(refs)


@pytest.mark.parametrize("name", ["dora", "lora-bias", "head", "norms"])
async def test_an_unusual_adapter_matches_peft_or_is_refused(engine, adapter, oracle, name):
    try:
        answer = await engine.ask(adapter=adapter(name), logprobs=0)
    except AdapterError as error:
        assert engine.engine.info.name in str(error) and "--engine native" in str(error)
    else:
        engine.check_greedy(oracle(adapter(name)), PROMPT, answer.choices[0])


async def test_mixes_match_peft_beside_their_parts(engine, model, adapter, oracle):
    engine.needs("mix")
    plain, odd, sparse = map(adapter, ("plain", "odd-rank", "one-layer"))
    recipes = [{plain: 0.7, odd: -0.4}, {plain: 0.2, odd: 1.5, sparse: 1.0}]
    mixes = [mix_of([MixPart(*part) for part in recipe.items()]) for recipe in recipes]
    alone, *mixed = await asyncio.gather(
        *(engine.ask(adapter=ref, logprobs=0) for ref in (plain, *mixes))
    )
    engine.check_greedy(oracle(plain), PROMPT, alone.choices[0])
    for recipe, answer in zip(recipes, mixed, strict=True):
        scales = {Path(ref.path): scale for ref, scale in recipe.items()}
        engine.check_greedy(Oracle.of_mix(model, scales), PROMPT, answer.choices[0])
    assert len({answer.summary.adapter_digest for answer in (alone, *mixed)}) == 3


async def test_a_part_that_does_not_add_up_is_refused_by_name(engine, adapter):
    engine.needs("mix")
    mix = mix_of([MixPart(adapter("plain"), 1.0), MixPart(adapter("dora"), 1.0)])
    with pytest.raises(AdapterError, match=r"'dora' cannot be mixed\. It has DoRA"):
        await engine.ask(adapter=mix)


async def test_one_adapter_never_reuses_the_kv_of_another(engine, adapter, oracle):
    await engine.ask(LONG, adapter=adapter("plain"))
    answer = await engine.ask(LONG, adapter=adapter("rslora"), logprobs=0)
    assert answer.summary.cached_tokens == 0
    engine.check_greedy(oracle(adapter("rslora")), LONG, answer.choices[0])


async def test_files_replaced_at_one_path_give_the_new_answer(engine, model, oracle, tmp_path):
    digests = set()
    for seed in (101, 102):
        ref = ref_of("swapped", make_adapter(model, tmp_path, seed=seed))
        answer = await engine.ask(LONG, adapter=ref, logprobs=0)
        engine.check_greedy(oracle(ref), LONG, answer.choices[0])
        digests.add(answer.summary.adapter_digest)
    assert len(digests) == 2


async def test_a_version_that_is_gone_is_reported_as_changed(engine, model, tmp_path):
    stale = ref_of("stale", make_adapter(model, tmp_path, seed=103))
    make_adapter(model, tmp_path, seed=104, r=4)
    with pytest.raises(AdapterChangedError):
        await engine.ask(adapter=stale)


async def test_a_broken_adapter_fails_only_its_own_request(engine, adapter, tmp_path):
    folder = shutil.copytree(adapter("plain").path, tmp_path / "cut")
    weights = folder / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    await engine.idle()
    bystander = engine.submit(max_tokens=30)
    with pytest.raises(AdapterError, match=r"adapter_model\.safetensors"):
        await engine.ask(adapter=ref_of("cut", folder))
    assert len((await collect(bystander)).tokens) == 30
    assert [bool(read.error) for read in await engine.events(AdapterRead)] == [True]


async def test_many_requests_for_a_cold_adapter_read_it_once(engine, model, tmp_path):
    ref = ref_of("cold", make_adapter(model, tmp_path, seed=105))
    await engine.idle()
    answers = await asyncio.gather(*(engine.ask(adapter=ref, max_tokens=1) for _ in range(20)))
    [read] = await engine.events(AdapterRead)
    assert answers[0].summary.adapter_source == "disk"
    assert {answer.summary.adapter_digest for answer in answers} == {read.info.digest}

    await engine.idle()
    assert (await engine.ask(adapter=ref)).summary.adapter_source == "device"
    assert await engine.events(CacheEvent) == [CacheEvent("hit", "device")]
    assert (await engine.ask()).summary.adapter_source is None


async def test_a_pinned_adapter_is_resident_until_it_is_unloaded(engine, model, tmp_path):
    ref = ref_of("pinned", make_adapter(model, tmp_path, seed=106, r=4))
    assert (await engine.engine.load_adapter(ref, pinned=True)).ranks == (4,)
    await until(lambda: ref.version in engine.engine.residents)
    resident = engine.engine.residents[ref.version]
    assert (resident.name, resident.tier, resident.pinned) == ("pinned", "device", True)
    engine.engine.unload_adapter(ref)
    await until(lambda: ref.version not in engine.engine.residents)


async def test_unloading_lets_a_running_request_finish(engine, model, oracle, tmp_path):
    ref = ref_of("leaving", make_adapter(model, tmp_path, seed=107))
    await engine.engine.load_adapter(ref)
    generation = engine.submit(adapter=ref, max_tokens=40)
    await until(lambda: engine.engine.load.running or generation.summary.adapter_digest)
    engine.engine.unload_adapter(ref)
    engine.check_greedy(oracle(ref), PROMPT, (await collect(generation)).choices[0])
    await until(lambda: ref.version not in engine.engine.residents)
