"""The host and the attention kernels must cut a context at the same positions."""

import torch
import triton
import triton.language as tl

from engines.native.backends.cuda.attention_plan import partitions_of
from engines.native.backends.cuda.kernels.attention import _partition_end
from tests.engines.native.backends.cuda_bench import DEVICE


@triton.jit
def replace_with_ends(positions):
    at = positions + tl.program_id(0)
    tl.store(at, _partition_end(tl.load(at)))


def test_the_kernels_end_each_partition_where_the_host_does():
    partitions = partitions_of(2**15)
    assert [high - low for low, high in partitions[:9]] == [256] * 4 + [512] * 2 + [1024] * 2 + [
        2048
    ]
    edges = [[low, high - 1] for low, high in partitions]
    positions = torch.tensor(edges, dtype=torch.int32, device=DEVICE)
    replace_with_ends[positions.numel(),](positions)
    assert positions.tolist() == [[high, high] for _, high in partitions]
