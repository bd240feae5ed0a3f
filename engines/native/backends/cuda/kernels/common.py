"""Functions that several kernels call."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from engines.native.lora import packing

ALIGN = tl.constexpr(packing.ALIGN)
FIELDS = tl.constexpr(len(packing.FIELDS))
RANK, A, B, GAIN, BIAS = (tl.constexpr(index) for index in range(len(packing.FIELDS)))


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr):
    """With programmatic dependent launch, wait for the previous kernel and let the next launch.

    Before this, a kernel may read the batch's tables, the weights and the adapters.
    """
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def pdl_finish(program, USE_PDL: tl.constexpr):
    """End a kernel whose programs wait only if they have work.

    One of them must wait in any case, or the next kernel could overtake the previous one.
    """
    if program == 0:
        pdl_wait(USE_PDL)


@triton.jit
def record(table, index):
    """Load one row of a table with four columns."""
    at = table + 4 * index
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)


@triton.jit
def address(arena, adapter, start):
    """Return a pointer into the arena. Multiplying here tells the compiler its alignment."""
    return arena + (adapter + start).to(tl.int64) * ALIGN


@triton.jit
def lookup(arena, adapter, module, FIELD: tl.constexpr):
    """Load a field of a module's row in a packed adapter's table."""
    table = address(arena, adapter, 0).to(tl.pointer_type(tl.int32))
    return tl.load(table + module * FIELDS + FIELD)


@triton.jit
def factor(arena, adapter, module, FIELD: tl.constexpr):
    """Return a module's rank and a pointer to its `a` or `b`."""
    start = lookup(arena, adapter, module, FIELD)
    return lookup(arena, adapter, module, RANK), address(arena, adapter, start)


@triton.jit
def is_rescaled(arena, adapter, module):
    return lookup(arena, adapter, module, GAIN) + lookup(arena, adapter, module, BIAS) > 0


@triton.jit
def own_or_base(arena, adapter, module, FIELD: tl.constexpr, base):
    """Return a pointer to the adapter's own weight or bias for a norm, or `base` if it has none."""
    start = lookup(arena, adapter, module, FIELD)
    return tl.multiple_of(tl.where(start > 0, address(arena, adapter, start), base), 16)


@triton.jit
def rescaled(y, arena, adapter, module, columns, mask):
    """Return `gain * y + bias`. Few adapters have either, and the rest only pay for a branch.

    `columns` has the shape of `y`, so that the loads have its layout too.
    """
    gain, bias = lookup(arena, adapter, module, GAIN), lookup(arena, adapter, module, BIAS)
    if gain + bias > 0:
        gains = tl.load(address(arena, adapter, gain) + columns, mask & (gain > 0), other=1.0)
        biases = tl.load(address(arena, adapter, bias) + columns, mask & (bias > 0), other=0.0)
        y = tl.fma(y, gains.to(y.dtype), biases.to(y.dtype))
    return y


@triton.jit
def is_last_to_finish(counter, total):
    """Return True in the last of `total` programs, which sees all their stores. Reset `counter`."""
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == total - 1
    if last:
        tl.store(counter, 0)
    return last
