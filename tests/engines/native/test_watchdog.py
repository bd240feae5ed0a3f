"""A stuck step loop cannot be made to order, so the test plays the engine's process."""

import asyncio
import socket
from types import SimpleNamespace

import pytest

from engines.native.client import NativeEngine
from engines.native.process.messages import Frame, encode
from engines.protocol import EngineConfig, EngineInfo, Request, Sampling, StepStats

STALL_TIMEOUT = 0.4
LIMITS = dict.fromkeys(("vocab_size", "max_model_len", "max_num_seqs", "max_num_batched_tokens"), 8)
STEP = StepStats(requests=1, sequences=1, tokens=1, seconds=0.1)


@pytest.mark.parametrize(
    ("has_request", "frame", "stalls"),
    [
        (True, Frame(), True),
        (False, Frame(), False),
        (True, Frame(events=[STEP]), False),
        (True, Frame(preparing=True), False),
    ],
    ids=["heartbeats with work", "heartbeats without", "passes", "a read"],
)
async def test_an_engine_with_work_must_make_progress(has_request, frame, stalls):
    ours, theirs = socket.socketpair()
    worker = SimpleNamespace(channel=ours, kill=lambda: None, wait=theirs.close)
    config = EngineConfig(model="model", stall_timeout=STALL_TIMEOUT)
    engine = NativeEngine(config, lambda event: None, worker=worker)
    info = EngineInfo(name="native", device="cpu", dtype="float32", **LIMITS)
    theirs.sendall(encode(Frame(config_checked=True)) + encode(Frame(ready=info)))
    await engine.start()
    if has_request:
        engine.generate(Request(prompts=([1],), seeds=(0,), sampling=Sampling(max_tokens=1)))
    failure = asyncio.create_task(engine.failed())
    for _ in range(30):
        await asyncio.wait([failure], timeout=STALL_TIMEOUT / 10)
        if failure.done():
            break
        theirs.sendall(encode(frame))
    assert failure.done() == stalls
    assert not stalls or "--stall-timeout" in str(failure.result())
    failure.cancel()
    await engine.close()
