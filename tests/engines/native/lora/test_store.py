"""Reading adapters into host memory: the size limit, passing faults and hung reads."""

import errno
import gc
import io
import math
import weakref
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

from adapters.errors import AdapterError, AdapterUnavailableError
from adapters.formats import tensors
from adapters.sources.files import ref_of
from engines.native.lora.reading import SizeLimit
from engines.native.lora.store import HostStore
from tests.adapters.folders import WEIGHTS, edit_tensors, to_npy, to_pickle, train
from tests.adapters.hung import hanging, no_descriptors
from tests.adapters.serving import put
from tests.support.server import eventually

FORMATS = {
    "safetensors": lambda folder: None,
    "pickle": to_pickle,
    "old pickle": partial(to_pickle, _use_new_zipfile_serialization=False),
    "npy": to_npy,
}


@pytest.fixture(scope="module")
def base(weights_on):
    return weights_on("cpu", torch.bfloat16)


@pytest.fixture(scope="module")
def large(tiny_model, tmp_path_factory):
    return train(tiny_model, tmp_path_factory.mktemp("large"), r=512)


def read(base, folder, device=2**30, host=2**30):
    store = HostStore(base, lambda: None, SizeLimit.of(device, host))
    return store.read(ref_of(folder.name, folder))


@pytest.mark.parametrize("format", FORMATS)
def test_an_adapter_over_the_limit_is_refused_from_its_header(base, large, tmp_path, format):
    FORMATS[format](put(large, tmp_path))
    size = read(base, tmp_path).result().nbytes
    assert read(base, tmp_path, device=size).result().nbytes == size  # Its file is in float32.
    before = psutil.Process().io_counters().read_chars
    error = read(base, tmp_path, host=size - 2).exception()
    assert psutil.Process().io_counters().read_chars - before < size / 10
    assert type(error) is AdapterError
    assert f"at least {size:,} bytes, but --adapter-host-memory is {size - 2:,}" in str(error)


@pytest.mark.parametrize(
    "options",
    [
        {"save": {"save_embedding_layers": True}},
        {"use_dora": True, "target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"lora_bias": True, "target_modules": ["q_proj"]},
    ],
)
def test_an_adapter_that_just_fits_is_not_refused(base, tiny_model, tmp_path, options):
    train(tiny_model, tmp_path, **options)
    size = read(base, tmp_path).result().nbytes
    assert read(base, tmp_path, device=size).result().nbytes == size


def test_a_vision_towers_tensors_do_not_count(base, versions, tmp_path):
    size = read(base, put(versions[0], tmp_path)).result().nbytes
    tower = {"base_model.model.model.vision_tower.fc1.lora_A.weight": torch.ones(size, 2)}

    def as_vision_adapter(found):
        return {
            k.replace(".layers.", ".language_model.layers."): v for k, v in found.items()
        } | tower

    edit_tensors(tmp_path, as_vision_adapter)
    assert read(base, tmp_path, device=size).result().info.tower_tensors == 1


def test_a_refusal_that_is_kept_keeps_no_tensors(base, versions, tmp_path, monkeypatch):
    edit_tensors(put(versions[0], tmp_path), lambda f: {k: v * math.nan for k, v in f.items()})
    seen, view = [], tensors._view
    monkeypatch.setattr(tensors, "_view", lambda *a: seen.append(weakref.ref(t := view(*a))) or t)
    gc.disable()
    try:
        error = read(base, tmp_path).exception()
        assert "NaN" in str(error) and seen and not any(tensor() is not None for tensor in seen)
    finally:
        gc.enable()


def test_having_no_descriptors_is_not_the_adapters_fault(base, versions):
    with no_descriptors():
        error = read(base, versions[0]).exception()
    assert type(error) is AdapterUnavailableError and "Too many open files" in str(error)


@pytest.mark.parametrize("format", ["safetensors", "pickle", "npy"])
def test_a_disk_error_in_mid_file_is_not_the_adapters_fault(
    base, large, tmp_path, monkeypatch, format
):
    class BadSector(io.FileIO):
        def readinto(self, buffer):
            if self.tell() <= 2**20 < self.tell() + memoryview(buffer).nbytes:
                raise OSError(errno.EIO, "bad sector")
            return super().readinto(buffer)

    FORMATS[format](put(large, tmp_path))
    monkeypatch.setattr(Path, "open", lambda path, *_, **__: io.BufferedReader(BadSector(path)))
    assert type(read(base, tmp_path).exception()) is AdapterUnavailableError


def test_having_no_memory_is_not_the_adapters_fault(base, versions, monkeypatch):
    monkeypatch.setattr(tensors, "_view", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert type(read(base, versions[0]).exception()) is AdapterUnavailableError


def test_reads_that_hang_hold_up_no_other(base, versions, tmp_path):
    store = HostStore(base, lambda: None, SizeLimit.of(2**30, 2**30))
    folders = [put(versions[0], tmp_path / str(index)) for index in range(12)]
    with hanging(*(folder / WEIGHTS for folder in folders)) as count_waiting:
        hung = [store.read(ref_of("hung", folder)) for folder in folders]
        eventually(lambda: count_waiting() == 12)
        assert store.read(ref_of("sound", versions[1])).result(30).max_rank == 8
        assert not any(future.done() for future in hung)
    assert all(future.result(30).max_rank == 8 for future in hung)
