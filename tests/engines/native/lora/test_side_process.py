"""An adapter with a pair of tensors for each expert is read outside the engine's process."""

import os
import sys
from functools import partial

import psutil
import pytest
import torch

from adapters.errors import AdapterError, AdapterUnavailableError
from adapters.formats import read_adapter
from adapters.sources.files import ref_of
from benchmarks.make_model import write_adapter, write_json
from benchmarks.shapes import MoeShape
from engines.native.lora.reading import SizeLimit, read_folder
from engines.native.lora.side_process import run_in_a_process
from engines.native.models.config import read_spec
from tests.engines.native.models.families import HAS_EXPERTS

SHAPE = MoeShape(32, 32, 4, 2, 1, 64, 16, 128, 2, 8)


@pytest.mark.skipif(not HAS_EXPERTS, reason="transformers has no interface for experts")
def test_the_engine_runs_no_python_for_each_tensor_and_gets_the_same_adapter(tmp_path):
    write_json(tmp_path / "config.json", SHAPE.config())
    write_adapter(folder := tmp_path / "own", 4, SHAPE)
    spec, ref, calls = read_spec(tmp_path), ref_of("own", folder), []
    sys.setprofile(lambda frame, event, _: calls.append(event))
    try:
        found = read_folder(ref, spec, torch.bfloat16, SizeLimit.of(2**30, 2**30))
    finally:
        sys.setprofile(None)
    assert calls.count("call") < 4 * 128 * 6
    expected = read_adapter(folder, spec)
    assert found.info == expected.info and found.low_rank.keys() == expected.low_rank.keys()
    for module, update in expected.low_rank.items():
        assert update.a.equal(found.low_rank[module].a) and update.b.equal(found.low_rank[module].b)

    with pytest.raises(AdapterError, match="--adapter-memory is 10,000"):
        read_folder(ref, spec, torch.bfloat16, SizeLimit.of(10_000, 2**30))


def test_a_process_that_dies_is_a_passing_fault_and_leaves_nothing_behind():
    before = psutil.Process().children(), psutil.Process().num_fds()
    with pytest.raises(AdapterUnavailableError, match="has ended"):
        run_in_a_process(partial(os._exit, 9))
    assert (psutil.Process().children(), psutil.Process().num_fds()) == before
