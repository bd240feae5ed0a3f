"""Runs a function in a process of its own, where its Python code cannot hold up a step.

The result comes back through a pipe, from which tensors are read without the GIL.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from adapters.sources.faults import unavailable

T = TypeVar("T")


def run_in_a_process(work: Callable[[], T]) -> T:
    """Return what `work` returns, or raise what it raises. All three must be fit to pickle."""
    with subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
    ) as process:
        assert process.stdin and process.stdout
        try:
            with process.stdin:
                pickle.dump(work, process.stdin)
            result: T | Exception = pickle.load(process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise unavailable("the process that reads them has ended") from None
        finally:
            process.kill()
    if isinstance(result, Exception):
        raise result
    return result


def serve() -> None:
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as results, torch.inference_mode():
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Whatever is printed goes to the log.
        work = pickle.load(sys.stdin.buffer)
        try:
            result = work()
        except Exception as error:
            result = error
        _Pickler(results, protocol=5).dump(result)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch would send all the storage behind a view, and copy it while it holds the GIL."""
        if not isinstance(value, Tensor):
            return NotImplemented
        data = value.contiguous().view(-1).view(torch.uint8).numpy()
        return _tensor, (pickle.PickleBuffer(data.data), value.dtype, value.shape)


def _tensor(data: bytearray, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return torch.frombuffer(data, dtype=dtype).view(shape)
