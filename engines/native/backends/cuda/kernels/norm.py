"""RMSNorm and LayerNorm, with an optional residual add and each row's own trained weights."""

import triton
import triton.language as tl

from engines.native.backends.cuda.kernels.common import BIAS, GAIN, own_or_base, pdl_wait, rescaled
from engines.native.backends.cuda.kernels.fp8 import load_row_scale, scaled, store_fp8


@triton.jit(do_not_specialize=["module", "norm_module"])
def add_norm(
    out, fp8_out, fp8_scales, residual, addend, row_scales, column_scales, addend_bias,
    weight, bias, arena, extras, module, norm_module, eps,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PER_ROW: tl.constexpr, RESCALE: tl.constexpr,
    OFFSET: tl.constexpr, CENTERED: tl.constexpr, FP8_GROUP: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Grid: (vectors). A row has `PER_ROW` of them, as when each head is normalised alone.

    `extras` names a row's adapter only if that has gains or biases. With `RESCALE`, `addend` is
    the base GEMM of `module`, to which those have still to be applied. With `fp8_out`, the result
    is also written as the next GEMM will want it.
    """
    ADD: tl.constexpr = addend is not None
    BIASED: tl.constexpr = bias is not None
    columns = tl.arange(0, BLOCK)
    mask, at = columns < WIDTH, tl.program_id(0) * WIDTH + columns
    scale = tl.load(weight + columns, mask)
    if BIASED:
        shift = tl.load(bias + columns, mask)
    pdl_wait(USE_PDL)
    adapter = tl.load(extras + tl.program_id(0) // PER_ROW)
    x = tl.load(residual + at, mask, other=0.0).to(tl.float32)
    if ADD:
        y = tl.load(addend + at, mask, other=0.0)
        row_scale = load_row_scale(row_scales, tl.program_id(0), True)
        y = scaled(y, row_scale, column_scales, addend_bias, columns, mask)
    if adapter > 0:
        scale = tl.load(own_or_base(arena, adapter, norm_module, GAIN, weight) + columns, mask)
        if BIASED:
            shift = tl.load(own_or_base(arena, adapter, norm_module, BIAS, bias) + columns, mask)
        if RESCALE:
            y = rescaled(y, arena, adapter, module, columns, mask)
    if ADD:
        x += y
        tl.store(residual + at, x, mask)
    if CENTERED:
        x = tl.where(mask, x - tl.sum(x) / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    x *= scale.to(tl.float32) + OFFSET
    if BIASED:
        x += shift
    tl.store(out + at, x, mask)
    if fp8_out is not None:
        x = tl.where(mask, x, 0.0).to(out.dtype.element_ty)
        store_fp8(fp8_out, fp8_scales, x, tl.program_id(0), tl.num_programs(0), 0, WIDTH, FP8_GROUP)
