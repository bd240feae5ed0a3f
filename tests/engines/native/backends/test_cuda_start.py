"""Starting on a GPU: the threads that compile the kernels, and a real server."""

import gc
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton

from engines.native.backends.cuda.compiling import compile_kernels
from engines.native.backends.cuda.sampler import CudaSampler
from tests.adapters.serving import ask, check
from tests.engines.native.backends.cuda_bench import Bench
from tests.support.oracle import Oracle
from tests.support.server import Server

pytestmark = pytest.mark.gpu


@pytest.fixture
def eager_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


@pytest.mark.usefixtures("eager_switching")
def test_kernels_that_threads_load_from_disk_each_get_their_own_launcher(tmp_path, monkeypatch):
    bench = Bench(tmp_path, "plain")
    kernels = [found for found in gc.get_objects() if type(found) is triton.JITFunction]
    assert kernels
    for _ in range(15):
        for kernel in kernels:  # as in a new process
            monkeypatch.setattr(kernel, "device_caches", defaultdict(kernel.create_binder))
        with torch.inference_mode():
            compile_kernels(bench.calls, bench.ops, bench.linear_ops, CudaSampler(), bench.weights)
    bench.check((None, 63, 1), (0, 64, 1), (1, 130, 3))  # last: compiling needs empty batches


def test_a_server_answers_concurrent_clients_as_peft_does(tiny_model, tiny_adapters):
    adapters = {"base": None} | {folder.name: folder for folder in tiny_adapters.iterdir()}
    flags = ["--adapters", tiny_adapters, "--device", "cuda", "--adapter-memory", "64MiB"]
    with Server(tiny_model, *flags, fresh=True) as server, ThreadPoolExecutor(4) as clients:
        responses = list(clients.map(lambda name: ask(server, name, max_tokens=40), adapters))
        assert "CUDA graphs" in server.log
    for adapter, response in zip(adapters.values(), responses, strict=True):
        check(response, Oracle(tiny_model, adapter))
