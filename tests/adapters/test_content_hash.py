"""Caches are keyed on the content hash, so adapters that differ in any way must not share one."""

import torch

from adapters.adapter import LowRank, TokenRows
from adapters.formats.digest import make_adapter

Q, K = (f"model.layers.0.self_attn.{name}_proj" for name in "qk")


def info(low_rank=None, replaced=None, token_rows=None):
    return make_adapter("peft", low_rank or {}, replaced or {}, token_rows or {}).info


def test_the_same_bytes_in_another_role_give_another_hash():
    a, b, vector = torch.zeros(2, 4).half(), torch.zeros(4, 2).half(), torch.zeros(4).half()
    infos = [
        info({Q: LowRank(a, b, 1)}),
        info({Q: LowRank(a, b, 2)}),
        info({K: LowRank(a, b, 1)}),
        info({Q: LowRank(b, a, 1)}),
        info({Q: LowRank(a.bfloat16(), b, 1)}),
        info({Q: LowRank(a, b + 1, 1)}),
        info({Q: LowRank(a, b, 1, magnitude=vector)}),
        info({Q: LowRank(a, b, 1, bias=vector)}),
        info({Q: LowRank(a, b, 1)}, {f"{Q}.bias": vector}),
        info({Q: LowRank(a, b, 1), K: LowRank(a, b, 2)}),
        info({Q: LowRank(a, b, 2), K: LowRank(a, b, 1)}),
        info(token_rows={"lm_head": TokenRows(torch.tensor([1, 2]), a)}),
        info(token_rows={"lm_head": TokenRows(torch.tensor([1, 3]), a)}),
    ]
    assert len({one.content_hash for one in infos}) == len(infos)


def test_modules_that_share_a_name_in_the_digest_are_told_apart():
    one, other = (info(replaced={f"model.{part}.norm.weight": torch.ones(4)}) for part in "ab")
    assert one.digest == other.digest and one.content_hash != other.content_hash


def test_the_order_of_the_file_does_not_matter():
    q, k = (LowRank(torch.rand(2, 4), torch.rand(4, 2), scale) for scale in (1, 2))
    assert info({Q: q, K: k}) == info({K: k, Q: q})
