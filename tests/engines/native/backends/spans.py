"""Batches for testing kernels, written as (adapter index or None, first position, rows)."""

from array import array

import torch

from engines.native.execution.batch import Span
from engines.native.scheduling.page_groups import NO_PAGE, first_visible_page

PAGES = 64


def on_shuffled_pages(batch, adapters, kv_cache):
    """Each group has an order of its own, and lacks the pages that have left its window."""
    generator, size = torch.Generator().manual_seed(0), kv_cache.page_size
    windows = kv_cache.layout.windows
    orders = [iter(torch.randperm(PAGES, generator=generator).tolist()) for _ in windows]
    spans = []
    for adapter, start, count in batch:
        table = [
            next(order) if index >= first_visible_page(start, window, size) else NO_PAGE
            for index in range(-(-(start + count) // size))
            for order, window in zip(orders, windows, strict=True)
        ]
        own = None if adapter is None else adapters[adapter]
        spans.append(Span(start, count, array("i", table), own))
    return spans
