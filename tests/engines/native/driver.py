"""The native engine's loop in this process, so that a test can afford an engine of its own."""

import itertools
import shutil
import threading
from dataclasses import dataclass, field, replace

import torch

from adapters.sources.files import ref_of
from engines.native.backends.cpu.build import compiler
from engines.native.build import build, prepare
from engines.native.process.messages import Submit
from engines.protocol import EngineConfig, PromptTokens, Request, Sampling, StepStats

HAS_C_KERNELS = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and bool(
    shutil.which(compiler()[0])
)


@dataclass
class Choice:
    tokens: list = field(default_factory=list)
    entries: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    finish_reason: str | None = None
    class_logits: list | None = None

    @property
    def logprobs(self):
        return [entry.logprob for entry in self.entries]


@dataclass
class Answer:
    choices: list
    summary: object = None
    error: Exception | None = None

    def __getattr__(self, name):
        """A single choice's fields."""
        assert not self.error, self.error
        (choice,) = self.choices
        return getattr(choice, name)


def request(prompt, adapter=None, *, seeds=(0,), cache_salt=None, **sampling):
    """Greedy, with log-probabilities, unless told otherwise."""
    ref = adapter and ref_of(adapter.name, adapter)
    sampling = Sampling(**{"max_tokens": 8, "temperature": 0, "logprobs": 0} | sampling)
    return Request(
        prompts=(list(prompt),), seeds=seeds, sampling=sampling, adapter=ref, cache_salt=cache_salt
    )


def random_tokens(count, seed=0, vocab=320):
    return torch.randint(3, vocab, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


class Driver:
    @torch.inference_mode()
    def __init__(self, model, *, keep_quantized=False, **flags):
        """With `keep_quantized`, a CPU holds the weights as a GPU does, and runs PyTorch's ops."""
        defaults = {"device": "cpu", "dtype": "float32", "adapter_memory": 2**28}
        if flags.get("device") == "cuda":  # so that many engines fit on a card, and start quickly
            defaults |= {"kv_cache_memory": 2**27, "max_num_batched_tokens": 512}
        config = EngineConfig(model=str(model), **defaults | flags)
        self._woken = threading.Event()
        self._ids = itertools.count()
        setup = prepare(config, print, print)
        if keep_quantized:
            setup = replace(setup, expands_weights=False, library=None)
        self.core, self.info = build(setup, print, self._woken.set)

    @torch.inference_mode()
    def run(self, *requests):
        """Submit them at once, and return when all have ended. `events` is of this run."""
        answers, self.events = {}, []
        for one in requests:
            key = next(self._ids)
            answers[key] = Answer([Choice() for _ in range(len(one.prompts) * len(one.seeds))])
            self.core.handle(Submit(key, one))
        busy = True
        while busy or not all(answer.summary or answer.error for answer in answers.values()):
            if not busy and not self.core.polling:
                assert self._woken.wait(120), "the engine is stuck"
            self._woken.clear()
            busy = self.core.step()
            self._read(self.core.take_frame(), answers)
        assert self.load.kv_usage == 0
        return list(answers.values())

    def one(self, *args, **kwargs):
        return self.run(request(*args, **kwargs))[0]

    def load_adapters(self, adapters):
        self.run(*(request([3], adapter, max_tokens=1) for adapter in adapters))

    @property
    def steps(self):
        return [event for event in self.events if isinstance(event, StepStats)]

    def prompt_tokens(self, source):
        return sum(getattr(e, source) for e in self.events if isinstance(e, PromptTokens))

    def _read(self, frame, answers):
        self.events += frame.events
        self.load = frame.load
        for key, delta in frame.deltas:
            choice = answers[key].choices[delta.choice]
            choice.tokens += delta.tokens
            choice.entries += delta.logprobs or []
            choice.prompt_logprobs = delta.prompt_logprobs or choice.prompt_logprobs
            choice.finish_reason = delta.finish_reason
            choice.class_logits = delta.class_logits
        for key, summary in frame.finished:
            answers[key].summary = summary
        for key, refusal in frame.refused:
            answers[key].error = refusal.error()
