"""The engine's process: `python -m engines.native.process.worker SOCKET_FD`."""

import ctypes
import gc
import math
import os
import queue
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
from functools import partial
from typing import NoReturn

import msgspec

from adapters.errors import LoraplexError
from engines.heap import trim_heap
from engines.native.process.messages import HEADER_BYTES, CheckConfig, Frame, Message, Start, encode
from engines.protocol import Progress

Inbox = queue.SimpleQueue[Message | None]
"""None only wakes the step loop, to say that a background task has finished."""

_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.0005
_TRIM_AFTER_SECONDS = 2.0
"""An engine that has been idle for this long gives freed memory back to the system."""


def listen(channel: socket.socket, inbox: Inbox) -> NoReturn:
    """Queue the front end's messages. End the process when it is gone, even during a step."""
    decoder = msgspec.msgpack.Decoder(Message)
    try:
        with channel.makefile("rb") as stream:
            while header := stream.read(HEADER_BYTES):
                inbox.put(decoder.decode(stream.read(int.from_bytes(header))))
    except ConnectionError:
        pass
    except Exception:
        traceback.print_exc()
    os._exit(0)


def serve(channel: socket.socket, inbox: Inbox) -> NoReturn:
    import torch
    import transformers

    from engines.native.build import build, prepare

    # The loader reports on the weights itself, and a refusal is one line.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    def progress(message: str, warning: bool = False) -> None:
        channel.sendall(encode(Frame(events=[Progress(message, warning)])))

    first = inbox.get()
    assert isinstance(first, CheckConfig)
    heartbeat = min(1.0, first.config.stall_timeout / 4)
    with torch.inference_mode():
        setup = prepare(first.config, progress, warn=partial(progress, warning=True))
        channel.sendall(encode(Frame(config_checked=True)))
        inbox.get()  # This waits for `Start`.
        core, info = build(setup, progress, wake=lambda: inbox.put(None))
        gc.collect()
        gc.freeze()
        # A step lets go of the GIL in each of its calls to torch. A thread that reads an adapter
        # can then keep it waiting for this long.
        sys.setswitchinterval(0.00003)
        channel.sendall(encode(Frame(ready=info)))
        busy, trim_at = False, math.inf
        while True:
            wait = heartbeat
            if busy:
                wait = 0
            elif core.polling:
                wait = _POLL_SECONDS
            try:
                while True:
                    if command := inbox.get(timeout=wait):
                        assert not isinstance(command, CheckConfig | Start)
                        core.handle(command)
                    wait = 0
            except queue.Empty:
                pass
            busy = core.step()
            channel.sendall(encode(core.take_frame()))
            if busy:
                trim_at = time.monotonic() + _TRIM_AFTER_SECONDS
            elif time.monotonic() > trim_at:
                gc.collect()
                trim_heap()
                trim_at = math.inf


def main() -> NoReturn:
    # The front end decides when this process ends: a SIGTERM to both must not cut a drain short.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # oneDNN keeps half a megabyte of generated code for each shape of product that it has met.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "96")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages.
    os.environ.setdefault("TORCH_BLAS_PREFER_CUBLASLT", "1")  # Choosing it later prints a warning.
    # torch says this when the threads that compile the kernels first multiply, and carries on.
    warnings.filterwarnings("ignore", "Attempting to run cuBLAS, but there was no current CUDA")
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.setblocking(True)
    inbox = Inbox()
    threading.Thread(target=listen, args=(channel, inbox), daemon=True).start()
    try:
        serve(channel, inbox)
    except ConnectionError:
        pass
    except LoraplexError as error:
        channel.sendall(encode(Frame(fatal=str(error))))
    except Exception as error:
        traceback.print_exc()
        channel.sendall(encode(Frame(fatal=f"The engine failed: {error!r}")))
    finally:
        os._exit(1)


if __name__ == "__main__":
    main()
