import shutil
import tempfile
import weakref
from itertools import pairwise

import psutil
import pytest
import torch

from adapters.sources.files import ref_of
from engines.native.lora.reading import SizeLimit
from engines.native.lora.store import HostStore
from engines.native.scheduling import adapter_tier
from tests.engines.native.driver import Driver, request
from tests.support.server import eventually


@pytest.fixture
def store(weights_on):
    return HostStore(weights_on("cpu", torch.bfloat16), lambda: None, SizeLimit.of(2**30, 2**30))


def test_a_spill_outlives_the_folder_and_keeps_no_memory_or_file(store, tiny_adapters, tmp_path):
    ref = ref_of("red", shutil.copytree(tiny_adapters / "red", tmp_path / "red"))
    packed = store.read(ref).result()
    descriptors, data, original = (
        psutil.Process().num_fds(),
        packed.data.clone(),
        weakref.ref(packed),
    )
    spill = store.spill(packed)
    del packed
    shutil.rmtree(ref.path)
    eventually(lambda: original() is None)
    for _ in range(2):
        assert torch.equal(
            store.read(ref, spill).result().data.view(torch.int16), data.view(torch.int16)
        )
    del spill
    eventually(lambda: psutil.Process().num_fds() <= descriptors)


def test_without_room_for_a_spill_the_folder_is_read_again(store, tiny_adapters, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder")
    ref = ref_of("red", tiny_adapters / "red")
    packed = store.read(ref).result()
    spill = store.spill(packed)
    assert spill.load() is None
    assert store.read(ref, spill).result().info == packed.info


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("tier", ["adapter_memory", "adapter_host_memory"])
def test_adapters_that_take_turns_in_one_place_give_their_own_tokens(
    tiny_model, tiny_adapters, tmp_path, monkeypatch, store, tier, device
):
    monkeypatch.setattr(adapter_tier, "PATIENCE", 0)
    monkeypatch.setattr(adapter_tier, "SHORTEST_TURN", 0)
    folders = [shutil.copytree(tiny_adapters / n, tmp_path / n) for n in ("red", "green", "blue")]
    largest = max(store.read(ref_of("a", folder)).result().nbytes for folder in folders)
    engine = Driver(
        tiny_model, device=device, deterministic=True, dtype="bfloat16", **{tier: largest}
    )
    requests = [request([5, 6, 7], f, seeds=(1, 2), temperature=1, max_tokens=40) for f in folders]
    alone = [engine.run(one)[0].choices for one in requests]
    together = engine.run(*requests)
    assert [answer.choices for answer in together] == alone
    order = [next(iter(step.adapters)) for step in engine.steps]
    assert sum(a != b for a, b in pairwise(order)) > 10
