"""An adapter as one flat tensor, which is the same in host memory and on the device.

Every option reduces to `y = gain * base(x) + (x @ a.T) @ b + bias`: scales and DoRA's magnitudes
are folded in here. Matrices keep their true rank. The tensor starts with a table for the kernels,
one row of int32 per module: the rank, then where a, b, gain and bias start, in units of `ALIGN`
elements, or 0 for none. So an adapter is named by one offset and can be moved freely.
"""

import contextlib
import math
import mmap
import threading
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from adapters.adapter import CLASSIFIER, Adapter, LowRank
from adapters.errors import AdapterError
from adapters.identity import AdapterInfo
from adapters.spec import ModelSpec
from engines.native.lora import token_rows
from engines.native.weights.layers import Linear, Weights

ALIGN = 64
FIELDS = ("rank", "a", "b", "gain", "bias")
EXPERT_FIELDS = ("rank", "a", "b", "a_stride", "b_stride")
"""Experts have no gain or bias. A stride is the rank, or 0 for a factor that they all share."""

_DORA_NORMS = threading.Lock()
"""Adapters are read side by side, but there is room to dequantise only one matrix at a time."""

Offsets = dict[str, dict[str, tuple[int, torch.Size]]]
"""For each module and each field of its `Update`, this gives the first element and the shape."""


@dataclass(frozen=True, slots=True)
class Update:
    """What an adapter changes in one module."""

    a: Tensor | None = None  # [rank, inputs]; for experts, [experts or 1, rank, inputs]
    b: Tensor | None = None  # [rank, outputs], and likewise
    gain: Tensor | None = None  # [outputs]; for a norm, its whole weight
    bias: Tensor | None = None  # [outputs]; for a norm, its whole bias
    weight: Tensor | None = None  # [outputs, inputs] of a classifier, or of a head's added rows
    token_ids: Tensor | None = None  # int64 [count], ascending: the changed rows of a table
    rows: Tensor | None = None  # [count, hidden], which stand in for those


@dataclass(frozen=True, slots=True)
class Factors:
    """The low-rank matrices of a `Linear`'s modules, stacked."""

    ranks: tuple[int, ...]
    a: Tensor  # [sum of ranks, inputs]
    b: Tensor  # cut into rows as wide as the greatest common divisor of the modules' widths


@dataclass(frozen=True, eq=False)
class PackedAdapter:
    info: AdapterInfo
    data: Tensor
    offsets: Offsets
    max_rank: int
    has_extras: bool
    """True if any module has a gain or a bias."""
    vocab: int
    """Its embedding and its head have this many rows."""

    @property
    def nbytes(self) -> int:
        return self.data.nbytes


@dataclass(eq=False)
class PlacedAdapter:
    """A packed adapter where the model runs: at `offset` in `memory`."""

    packed: PackedAdapter
    memory: Tensor
    offset: int = 0
    _views: dict[str, Update] = field(default_factory=dict)
    _factors: dict[Linear, Factors | None] = field(default_factory=dict)

    def update(self, module: str) -> Update | None:
        if module not in self._views and (fields := self.packed.offsets.get(module)):
            data = self.memory[self.offset :]
            views = {f: data[at : at + size.numel()].view(size) for f, (at, size) in fields.items()}
            if "token_ids" in views:
                views["token_ids"] = views["token_ids"].view(torch.int64)
            self._views[module] = Update(**views)
        return self._views.get(module)

    def factors(self, linear: Linear) -> Factors | None:
        if linear not in self._factors:
            updates = [self.update(module) or Update() for module in linear.modules]
            ranks = tuple(0 if update.a is None else len(update.a) for update in updates)
            self._factors[linear] = None
            if any(ranks):
                a = _stacked([u.a for u in updates if u.a is not None], linear.inputs)
                b = _stacked([u.b for u in updates if u.b is not None], math.gcd(*linear.widths))
                self._factors[linear] = Factors(ranks, a, b)
        return self._factors[linear]

    def moved(self, offset: int) -> None:
        self.offset = offset
        self._views.clear()
        self._factors.clear()


def _stacked(views: list[Tensor], width: int) -> Tensor:
    """Stack the views. This copies nothing unless alignment left a gap between them."""
    size = sum(view.numel() for view in views)
    if views[-1].storage_offset() + views[-1].numel() - views[0].storage_offset() == size:
        return views[0].as_strided((size // width, width), (width, 1))
    return torch.cat([view.view(-1, width) for view in views])


@lru_cache(maxsize=1)
def table_rows(spec: ModelSpec) -> dict[str, int]:
    """Number the decoder's modules in the model's own order.

    The fused kernels rely on the modules of a `Linear` being adjacent, and the two head norms.
    """
    modules = [name for name in spec.modules if name not in (spec.embedding, spec.head)]
    return {module: row for row, module in enumerate(modules)}


def table_size(spec: ModelSpec, dtype: torch.dtype) -> int:
    """Return the table's size in elements of `dtype`."""
    return _aligned(len(table_rows(spec)) * len(FIELDS) * 4 // dtype.itemsize)


def pack(adapter: Adapter, base: Weights) -> PackedAdapter:
    dtype, rows = base.embedding.dtype, table_rows(base.spec)
    touched = {*adapter.low_rank, *adapter.token_rows}
    touched |= {name.rpartition(".")[0] for name in adapter.replaced}
    updates = {m: _fold(adapter, m, base) for m in base.spec.modules if m in touched}
    if adapter.classifier is not None:
        updates[CLASSIFIER] = {"weight": adapter.classifier}
        updates.pop(base.spec.head, None)
    if adapter.vocab_size is not None:
        _fit_resized(updates, base.spec)

    offsets: Offsets = {module: {} for module, fields in updates.items() if fields}
    end = table_size(base.spec, dtype)
    starts: dict[int, int] = {}
    # Going field by field makes the matrices of modules that share an input adjacent.
    for name in ("a", "b", "gain", "bias", "weight", "rows", "token_ids"):
        for module, fields in updates.items():
            if name in fields:
                if name == "token_ids":
                    fields[name] = fields[name].view(dtype)
                # The gate and up projections of fused experts have one A, which is stored once.
                is_shared = name == "a" and fields[name].dim() == 3
                start = starts.setdefault(id(fields[name]), end) if is_shared else end
                offsets[module][name] = start, fields[name].shape
                end = max(end, start + _aligned(fields[name].numel()))

    data = host_zeros(end, dtype)
    table = np.zeros((len(rows), len(FIELDS)), np.int32)
    for module, places in offsets.items():
        for name, (at, size) in places.items():
            if name != "token_ids":
                data[at : at + size.numel()].view(size).copy_(updates[module][name])
        if module in rows:
            table[rows[module]] = _table_row(places)
    if not all(bound.isfinite() for bound in data.aminmax()):
        raise AdapterError(
            f"With its scale applied the adapter's weights are not finite in {dtype}. "
            "Check lora_alpha, or serve with a wider --dtype."
        )
    # The integers are written after that check, since their bits could be those of a NaN.
    for module, places in offsets.items():
        if "token_ids" in places:
            at, size = places["token_ids"]
            data[at : at + size.numel()] = updates[module]["token_ids"]
    data.view(torch.int32)[: table.size] = torch.from_numpy(table.ravel())
    max_rank = int(table[:, FIELDS.index("rank")].max())
    has_extras = any({"gain", "bias"} & offsets[module].keys() for module in offsets.keys() & rows)
    vocab = adapter.vocab_size or base.spec.vocab
    return PackedAdapter(adapter.info, data, offsets, max_rank, has_extras, vocab)


def _table_row(places: dict[str, tuple[int, torch.Size]]) -> list[int]:
    rank = places["a"][1][-2] if "a" in places else 0
    starts = [places[name][0] // ALIGN if name in places else 0 for name in FIELDS[1:]]
    if rank and len(places["a"][1]) == 3:
        starts[-2:] = [rank if places[name][1][0] > 1 else 0 for name in "ab"]
    return [rank, *starts]


def host_zeros(size: int, dtype: torch.dtype) -> Tensor:
    """Allocate in pages of its own, which can be pinned alone and go back to the system."""
    pages = mmap.mmap(-1, size * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # The system may lack huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype)


def _aligned(size: int) -> int:
    return -(-size // ALIGN) * ALIGN


def _fit_resized(updates: dict[str, dict[str, Tensor]], spec: ModelSpec) -> None:
    """Fit the updates of resized tables to the base model's, which all rows of a batch share."""
    if embedding := updates.get(spec.embedding):
        updates[spec.embedding] = token_rows.fit_embedding(embedding, spec.vocab)
    if head := updates.get(spec.head):
        updates[spec.head], updates[token_rows.ADDED_HEAD] = token_rows.split_head(head, spec.vocab)


def _fold(adapter: Adapter, module: str, base: Weights) -> dict[str, Tensor]:
    """Compute the fields of one module's `Update`."""
    spec = base.spec
    weight, new_bias = (adapter.replaced.get(f"{module}.{name}") for name in ("weight", "bias"))
    if spec.modules[module].kind == "norm":
        trained_norm = {"gain": weight, "bias": new_bias}
        return {name: tensor for name, tensor in trained_norm.items() if tensor is not None}
    fields: dict[str, Tensor] = {}
    is_table, vocab = module in (spec.embedding, spec.head), adapter.vocab_size or spec.vocab
    changed = token_rows.changed_rows(adapter, module, base) if is_table else None
    if changed:
        fields["token_ids"], fields["rows"] = changed.token_ids, changed.rows

    low_rank, gain, bias = adapter.low_rank.get(module), None, None
    if low_rank:
        fields["a"], fields["b"] = low_rank.a, low_rank.b.mT.float() * low_rank.scale
        if low_rank.b.dim() == 3:  # For all experts, float32 would take much memory.
            fields["b"] = fields["b"].to(base.embedding.dtype)
        if low_rank.bias is not None:
            bias = low_rank.bias.float() * low_rank.scale
        if low_rank.magnitude is not None:
            with _DORA_NORMS:
                weight = base.weight(module)
                if is_table:
                    weight = token_rows.whole_table(weight, changed, vocab)
                norms = _row_norms(weight.T if module == spec.embedding else weight, low_rank)
                del weight
            gain = fields["gain"] = low_rank.magnitude.float() / norms
            fields["b"] *= gain
            bias = None if bias is None else bias * gain
    touches_bias = gain is not None or new_bias is not None
    if touches_bias and (old_bias := base.bias(module)) is not None:
        # The base's own bias is inside `base(x)`, where the gain scales it too: correct for that.
        old_bias = old_bias.float().cpu()
        if is_table:
            old_bias = token_rows.resized(old_bias, vocab)
        scaled = old_bias if gain is None else old_bias * gain.to(base.embedding.dtype)
        correction = (old_bias if new_bias is None else new_bias.float()) - scaled
        bias = correction if bias is None else bias + correction
    return fields if bias is None else fields | {"bias": bias}


def _row_norms(weight: Tensor, low_rank: LowRank) -> Tensor:
    """Return the row norms of `weight + scale * b a`, in pieces that take little GPU memory."""
    a, b = (matrix.to(weight.device).float() for matrix in (low_rank.a, low_rank.b))
    rows = max(1, 2**23 // weight.shape[1])
    parts = zip(weight.split(rows), b.split(rows), strict=True)
    norms = [torch.addmm(w.float(), part, a, alpha=low_rank.scale).norm(dim=1) for w, part in parts]
    return torch.cat(norms).cpu()
