"""What every engine must do, run against each of them.

By default these are the native engine and the TensorRT-LLM engine on the stand-in for each release.
`CONTRACT_ENGINES=installed pytest tests/engines/contract` runs them on the real package instead.
"""

import os
from functools import cache

import pytest

from adapters.sources.files import ref_of
from tests.engines.contract.harness import running
from tests.engines.trtllm.standin import VERSIONS
from tests.support.models import make_adapter, make_model
from tests.support.oracle import Oracle

ENGINES = os.environ.get("CONTRACT_ENGINES", ",".join(["native", *VERSIONS])).split(",")
KV_CACHE = 32 << 20
ADAPTERS = {
    "plain": {"r": 8},
    "odd-rank": {"r": 20, "lora_alpha": 10},
    "rank-1": {"r": 1, "lora_alpha": 8},
    "rslora": {"r": 16, "lora_alpha": 8, "use_rslora": True},
    "patterns": {"rank_pattern": {"q_proj": 2, "up_proj": 12}, "alpha_pattern": {"v_proj": 64}},
    "one-layer": {
        "target_modules": ["v_proj", "up_proj"],
        "layers_to_transform": [1],
        "strength": 0.2,
    },
    "dora": {"use_dora": True},
    "lora-bias": {"lora_bias": True},
    "head": {"target_modules": ["q_proj", "lm_head"]},
    "norms": {"modules_to_save": ["norm"]},
}


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Tiny, but of a type and a shape on which every release of TensorRT-LLM serves adapters.

    Its kernels need 16 bits and heads of 64, and on 1.2 the heads must add up to the hidden size.
    """
    sizes = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64}
    folder = tmp_path_factory.mktemp("contract-model")
    return make_model(folder, dtype="float16", initializer_range=0.05, **sizes)


@pytest.fixture(scope="session")
def adapter(model, tmp_path_factory):
    """From a name in `ADAPTERS` to its `AdapterRef`."""

    @cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        return ref_of(name, make_adapter(model, folder, seed=len(name), **ADAPTERS[name]))

    return make


@pytest.fixture(scope="session")
def oracle(model):
    """From an `AdapterRef`, or None for the base model, to its `Oracle`."""
    return cache(lambda ref=None: Oracle(model, ref and ref.path))


@pytest.fixture(scope="session", params=ENGINES)
def kind(request):
    return request.param


@pytest.fixture(scope="session")
async def engine(kind, model):
    async with running(kind, model, kv_cache_memory=KV_CACHE, max_num_batched_tokens=64) as harness:
        yield harness
