"""The steps' model, their server, and ways to ask it."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import torch

from tests.engines.contract.harness import PROMPT
from tests.support.models import make_model
from tests.support.oracle import load_base
from tests.support.server import Server

CONTEXT = 1 << 16
# Upstream's attention kernels take heads of 64, and 1.2 needs them to add up to the hidden size.
SHAPE = {"hidden_size": 256, "num_attention_heads": 4, "head_dim": 64, "intermediate_size": 512}
# A token's keys and values take 1 KiB, so the KV cache holds two whole contexts.
SMALL = ("--kv-cache-memory", 2 * CONTEXT * 1024, "--adapter-memory", "64MiB", "--max-num-seqs", 32)
TOLERANCE = {"float16": 0.05, "bfloat16": 0.3}
"""Log-probabilities may be this far from those of PEFT in float32."""


def make_checkpoint(folder, dtype):
    make_model(folder, **SHAPE, max_position_embeddings=CONTEXT, initializer_range=0.06)
    load_base(folder, getattr(torch, dtype)).save_pretrained(folder)
    return folder


@contextmanager
def serve(model, *flags, engine="trtllm", sizes=SMALL):
    """A first start can download or compile for long, so only the step's deadline bounds it."""
    flags = ("--engine", engine, "--device", "auto", "--dtype", "auto", *sizes, *flags)
    server = Server(model, *flags, fresh=True)
    try:
        yield server.wait_ready(timeout=math.inf)
    finally:
        with suppress(FileNotFoundError):  # A failed start has put the log in its error.
            print(server.log)
        server.stop()


def complete(server, name="base", max_tokens=16, **fields):
    extra = {"return_token_ids": True, "ignore_eos": True}
    return server.openai.completions.create(
        model=name, prompt=PROMPT, max_tokens=max_tokens, temperature=0, extra_body=extra, **fields
    )


def error_of(choice, oracle):
    """How far a greedy choice is from the oracle, in its tokens or in their log-probabilities."""
    rows = oracle.distributions([*PROMPT, *choice.token_ids])[len(PROMPT) - 1 : -1]
    chosen = rows[range(len(rows)), choice.token_ids]
    reported = torch.tensor(choice.logprobs.token_logprobs)
    return float(torch.cat([rows.max(-1).values - chosen, (reported - chosen).abs()]).max())


def at_once(ask, items):
    with ThreadPoolExecutor(len(items)) as clients:
        return list(clients.map(ask, items))


def requests_per_step(server, work):
    """Return the mean number of requests in the steps that `work()` takes, and those steps."""
    before = _settled(server)
    work()
    requests, steps = (now - then for now, then in zip(_settled(server), before, strict=True))
    assert steps, "the executor reported no step"
    return requests / steps, steps


def _settled(server):
    """The executor's stats come late, so this waits until two readings agree."""
    previous = None
    while (steps := server.metric("loraplex_step_requests_count")) != previous:
        previous = steps
        time.sleep(0.5)
    return server.metric("loraplex_step_requests_sum"), steps
