import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter


@pytest.fixture
def exact_fp8(monkeypatch):
    """Triton's interpreter loses the carry when it rounds to FP8, so PyTorch converts instead."""
    convert = interpreter._convert_float

    def convert_exactly(values, source, target, rounding):
        if target == tl.float8e4nv:
            wide = torch.from_numpy(np.array(values)).float()
            return wide.to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        if source == tl.float8e4nv:
            wide = torch.from_numpy(np.array(values)).view(torch.float8_e4m3fn).float().numpy()
            bits = target.primitive_bitwidth
            return wide.astype(f"float{bits}").view(f"uint{bits}")
        return convert(values, source, target, rounding)

    monkeypatch.setattr(interpreter, "_convert_float", convert_exactly)


@pytest.fixture(autouse=True)
def patch_once_in_a_launch(monkeypatch):
    """The interpreter spends a third of its time patching Triton again for each inner call."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
