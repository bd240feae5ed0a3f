"""Only this module and `fallback` name a particular engine, in all of the front end."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from engines import trtllm
from engines.native.process.handle import WorkerProcess
from engines.protocol import Engine, EngineConfig, Listener
from engines.rescaling import rescaling_warning

log = logging.getLogger("loraplex")


def choose_engine(choice: str, device: str) -> tuple[str, str]:
    """Return the engine that `--engine` and `--device` come to, and the reason."""
    if choice != "auto":
        return choice, f"--engine {choice}"
    if device == "cpu":
        return "native", "--device cpu"
    if trtllm.is_available():
        return "trtllm", "TensorRT-LLM is installed and a GPU is visible"
    return "native", "TensorRT-LLM is not installed or no GPU is visible"


def make_engine(
    choice: str, config: EngineConfig, listener: Listener, *, worker: WorkerProcess | None = None
) -> Engine:
    """Create the engine that `--engine` names, or pick one for "auto", and log the reason.

    A rescaled checkpoint harms adapters on every engine, so the warning about it is logged here.
    """
    chosen, reason = choose_engine(choice, config.device)
    log.info("Starting the %s engine (%s)", chosen, reason)
    if warning := rescaling_warning(Path(config.model), config.hf_overrides):
        log.warning("%s", warning)
    if chosen == "trtllm":
        from app.runtime.fallback import FallbackEngine, needs_trtllm
        from engines.trtllm.engine import TrtllmEngine

        if choice == "auto" and not needs_trtllm(config):
            return FallbackEngine(config, listener)
        return TrtllmEngine(config, listener)
    from engines.native.client import NativeEngine

    return NativeEngine(config, listener, worker=worker)


@contextmanager
def engine_factory(choice: str) -> Iterator[Callable[[EngineConfig, Listener], Engine]]:
    """Yield `make_engine` for one server. If that will be native, its process starts now.

    Importing torch and transformers takes many seconds, and both processes then do it at once.
    """
    if choice == "trtllm" or (choice == "auto" and trtllm.is_installed()):
        yield partial(make_engine, choice)
        return
    worker = WorkerProcess()
    try:
        yield partial(make_engine, choice, worker=worker)
    finally:
        worker.kill()
        worker.wait()
        worker.channel.close()
