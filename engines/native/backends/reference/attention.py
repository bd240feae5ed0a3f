"""Paged attention in PyTorch: it gathers each sequence's keys and values through its page table."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from engines.native.execution.batch import Span
from engines.native.execution.kv_cache import KVCache, indexable
from engines.native.scheduling.page_groups import NO_PAGE
from engines.native.weights.fp8 import FP8
from engines.native.weights.layers import Attention


def slots_of(span: Span, positions: np.ndarray, kv_cache: KVCache, group: int) -> np.ndarray:
    """Return the places in the KV cache of these positions of a sequence.

    The last position stands in for any whose page has left the window.
    """
    layout, page_size = kv_cache.layout, kv_cache.page_size
    pages = np.array(span.page_table[group :: layout.groups], np.int64)[positions // page_size]
    slots = pages * layout.parts[group] * page_size + positions % page_size
    found: np.ndarray = np.where(pages == NO_PAGE, slots[-1], slots)
    return found


@dataclass(frozen=True, slots=True)
class _Tile:
    """Queries `first` up to `last` of a span. Those outside the span are padding."""

    span: Span
    row: int
    first: int
    last: int


class _Call:
    """One attention call, over tiles of about the same shape."""

    def __init__(self, tiles: list[_Tile], kv_cache: KVCache) -> None:
        device, groups = kv_cache.layers[0].device, range(kv_cache.layout.groups)
        keys = np.arange(max(tile.last for tile in tiles))
        queries, slots = [], []
        for tile in tiles:
            # Padding repeats the span's own rows and keys, because other memory may not be finite.
            span = tile.span
            own = np.arange(tile.first, tile.last) - span.start
            queries.append(tile.row + own.clip(0, span.count - 1))
            seen = np.minimum(keys, span.start + span.count - 1)
            slots.append([slots_of(span, seen, kv_cache, group) for group in groups])
        positions = np.stack([np.arange(tile.first, tile.last) for tile in tiles])
        self._queries = torch.from_numpy(np.concatenate(queries)).to(device)
        self._slots = torch.from_numpy(np.concatenate(slots, axis=1)).to(device)
        self._behind = positions.astype(np.int32)[:, None, :, None] - keys.astype(np.int32)
        # Layers of the same kind share these, so each is computed once in a step.
        self._masks: dict[tuple[int | None, int], Tensor] = {}
        self._cache_rows: dict[tuple[int, int], Tensor] = {}

    def attend(self, queries: Tensor, kv_cache: KVCache, attention: Attention) -> Tensor:
        spec, tiles, cache = attention.spec, len(self._behind), kv_cache.layers[attention.kv_layer]
        rows = self._rows_in(cache, kv_cache.layout.group_of(attention.kv_layer))
        gathered = indexable(cache).view(-1, spec.head_dim).index_select(0, rows)
        if cache.dtype == FP8:
            gathered = gathered.view(FP8).to(queries.dtype)
            for half, scale in zip(
                gathered.chunk(2), kv_cache.scales(attention.kv_layer), strict=True
            ):
                half.mul_(scale)
        k, v = gathered.view(2, spec.kv_heads, tiles, -1, spec.head_dim).transpose(1, 2)
        # A KV head's query heads go in as extra queries, so that keys are never repeated.
        q = queries.index_select(0, self._queries)
        q = q.view(tiles, -1, spec.kv_heads, spec.group, spec.head_dim).transpose(1, 2)
        q, mask = q.flatten(2, 3), self._mask(spec.window, spec.group, queries)
        if spec.softcap is None and attention.sinks is None:
            out = F.scaled_dot_product_attention(q, k, v, mask, scale=spec.scale)
        else:
            out = _attend_step_by_step(q, k, v, mask, attention)
        by_position: Tensor = out.unflatten(2, (-1, spec.group)).transpose(1, 2)
        return by_position.reshape(-1, queries.shape[1])

    def _rows_in(self, cache: Tensor, kv_group: int) -> Tensor:
        """Index the keys and then the values of every KV head, in the flattened cache."""
        _, heads, slots, _ = cache.shape
        if (heads, kv_group) not in self._cache_rows:
            starts = torch.arange(2 * heads, device=cache.device) * slots
            self._cache_rows[heads, kv_group] = (starts[:, None] + self._slots[kv_group]).flatten()
        return self._cache_rows[heads, kv_group]

    def _mask(self, window: int | None, group: int, like: Tensor) -> Tensor:
        """Return what to add to the scores, as [tiles, 1, queries * group, keys]."""
        if (window, group) not in self._masks:
            hidden = self._behind < 0
            if window:
                hidden |= self._behind >= window
            mask = like.new_zeros(hidden.shape)
            mask.masked_fill_(torch.from_numpy(hidden).to(like.device), -torch.inf)
            self._masks[window, group] = mask.repeat_interleave(group, dim=2)
        return self._masks[window, group]


def _attend_step_by_step(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, attention: Attention
) -> Tensor:
    """PyTorch's fused attention has neither soft caps nor sinks."""
    spec = attention.spec
    scores = q.float() @ k.float().mT * spec.scale
    if spec.softcap:
        scores.div_(spec.softcap).tanh_().mul_(spec.softcap)
    scores += mask
    log_sum = scores.logsumexp(dim=3, keepdim=True)
    if attention.sinks is not None:
        sinks = attention.sinks.view(spec.kv_heads, spec.group).repeat(1, q.shape[2] // spec.group)
        log_sum = torch.logaddexp(log_sum, sinks[..., None].float())
    return (scores.sub_(log_sum).exp_() @ v.float()).to(q.dtype)


class PagedAttention:
    """The attention of one batch, for any of its layers.

    With `block`, every tile has that many queries, lies at a fixed position and runs alone. No
    row's bits then depend on the rest of the batch.
    """

    def __init__(self, spans: list[Span], kv_cache: KVCache, block: int | None) -> None:
        self._calls = []
        order, done = np.empty(sum(span.count for span in spans), np.int64), 0
        for tiles in _tiles_of_each_call(spans, block):
            self._calls.append(_Call(tiles, kv_cache))
            for tile in tiles:
                start, end = tile.span.start, tile.span.start + tile.span.count
                own = np.arange(max(tile.first, start), min(tile.last, end))
                order[tile.row + own - start] = done + own - tile.first
                done += tile.last - tile.first
        # This gives each row's place among the results of the calls.
        self._order = torch.from_numpy(order).to(kv_cache.layers[0].device)

    def __call__(self, queries: Tensor, kv_cache: KVCache, attention: Attention) -> Tensor:
        results = [call.attend(queries, kv_cache, attention) for call in self._calls]
        return torch.cat(results).index_select(0, self._order)


def _tiles_of_each_call(spans: list[Span], block: int | None) -> list[list[_Tile]]:
    calls: defaultdict[object, list[_Tile]] = defaultdict(list)
    row = 0
    for span in spans:
        end = span.start + span.count
        if block:
            for first in range(span.start // block * block, end, block):
                calls[row, first].append(_Tile(span, row, first, first + block))
        elif span.count == 1:  # Decode rows of a similar length share a call.
            calls[max(end, 256).bit_length()].append(_Tile(span, row, span.start, end))
        else:
            calls[row, span.start].append(_Tile(span, row, span.start, end))
        row += span.count
    return list(calls.values())
