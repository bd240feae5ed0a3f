"""Starts an engine and talks to it as the front end does."""

import asyncio
import time
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field

import pytest

from engines.protocol import (
    OPT_IN_FEATURES,
    EngineConfig,
    InvalidRequestError,
    Request,
    Sampling,
    Summary,
)
from tests.engines.trtllm import standin

EOS = 2
PROMPT = list(range(40, 52))
TOLERANCES = {"native": 1e-3, "installed": 0.05}
"""The native engine computes in float32, as the oracle does, and the real package in float16."""
STANDIN_TOLERANCE = 5e-3
"""The stand-in computes in float32, from adapters that have been rounded to float16."""


@dataclass
class Choice:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    finish_reason: str | None = None


@dataclass
class Answer:
    choices: list[Choice]
    summary: Summary

    @property
    def tokens(self):
        return self.choices[0].tokens


class Harness:
    def __init__(self, engine, events, tolerance, package):
        self.engine = engine
        self.tolerance = tolerance
        self._events = events
        self._package = package

    @property
    def llm(self):
        """The stand-in's `LLM` object."""
        return self._package.llmapi.instances[0]

    def needs(self, feature):
        if feature in self.engine.info.unsupported:
            pytest.skip(self.engine.info.unsupported[feature])
        if feature in OPT_IN_FEATURES - self.engine.info.opted_in:
            pytest.skip(f"the engine has not opted in to {feature}")

    def submit(self, *prompts, adapter=None, seeds=(1,), cache_salt=None, priority=0, **sampling):
        """Greedy, for eight tokens and with no stop token, unless told otherwise."""
        request = Request(
            prompts=prompts or (PROMPT,),
            seeds=tuple(seeds),
            sampling=Sampling(**{"max_tokens": 8, "temperature": 0.0} | sampling),
            adapter=adapter,
            cache_salt=cache_salt,
            priority=priority,
        )
        return self.engine.generate(request)

    async def ask(self, *prompts, **options):
        return await collect(self.submit(*prompts, **options))

    async def ask_or_refused(self, *prompts, **options):
        """None if the engine refuses under its own name, which is the only other right answer."""
        try:
            return await self.ask(*prompts, **options)
        except InvalidRequestError as error:
            assert self.engine.info.name != "native"
            assert self.engine.info.name in str(error)
            return None

    async def idle(self):
        """Wait until nothing runs and no more events come, then forget those that came."""
        await until(lambda: not (self.engine.load.running or self.engine.load.waiting))
        await self.events(object)
        self._events.clear()

    async def events(self, kind):
        """Those since `idle`, once the late ones have come."""
        count = None
        while count != len(self._events):
            count = len(self._events)
            await asyncio.sleep(0.25)
        return [event for event in self._events if isinstance(event, kind)]

    def check_greedy(self, oracle, prompt, choice):
        """Each token is the oracle's best, as near as the engine's number format can tell."""
        assert choice.tokens
        rows = oracle.distributions([*prompt, *choice.tokens])[len(prompt) - 1 : -1]
        chosen = rows[range(len(rows)), choice.tokens]
        assert (rows.max(-1).values - chosen).max() <= self.tolerance
        if choice.logprobs:
            reported = [entry.logprob for entry in choice.logprobs]
            assert reported == pytest.approx(chosen.tolist(), abs=self.tolerance)


def tolerance_of(kind):
    return TOLERANCES.get(kind, STANDIN_TOLERANCE)


@asynccontextmanager
async def running(kind, model, **config):
    """`kind` is "native", a version for the stand-in to play, or "installed" for the real one."""
    if kind == "native":
        from engines.native.client import NativeEngine as Engine

        config = {"device": "cpu"} | config
    else:
        from engines.trtllm.engine import TrtllmEngine as Engine

    events = []
    defaults = {"eos_token_ids": (EOS,), "dtype": "float32" if kind == "native" else "float16"}
    engine = Engine(EngineConfig(model=str(model), **defaults | config), events.append)
    try:
        with (
            nullcontext() if kind in ("native", "installed") else standin.installed(kind) as package
        ):
            await engine.start()
        yield Harness(engine, events, tolerance_of(kind), package)
    finally:
        await engine.close()


async def collect(generation):
    choices = {}
    try:
        async for deltas in generation:
            for delta in deltas:
                choice = choices.setdefault(delta.choice, Choice())
                assert choice.finish_reason is None, "a delta came after the last one"
                choice.tokens += delta.tokens
                choice.logprobs += delta.logprobs or []
                choice.prompt_logprobs = choice.prompt_logprobs or delta.prompt_logprobs
                choice.finish_reason = delta.finish_reason
    finally:
        generation.close()
    assert all(choice.finish_reason for choice in choices.values())
    return Answer([choices[index] for index in range(len(choices))], generation.summary)


async def until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.01)
