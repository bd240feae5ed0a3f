"""The `LLM` class, and the other names that upstream exports from here."""

import asyncio
import os
import pickle
import time
from dataclasses import replace

from tensorrt_llm.arguments import (
    GuidedDecodingParams,
    LoRARequest,
    PytorchArguments,
    SamplingParams,
)
from tensorrt_llm.result import RequestError, RequestOutput
from tensorrt_llm.version import OLD
from tensorrt_llm.worker import Sequence, Worker
from transformers import AutoConfig

__all__ = ["LLM", "GuidedDecodingParams", "LoRARequest", "RequestError", "SamplingParams"]

instances = []
"""For tests to look into; upstream has no such list."""


class LLM:
    def __init__(self, model, **keywords):
        _blocks()
        self.args = self._parse({"model": model, **keywords})
        # The workers of 1.2 always allow the model's own code (_torch/pyexecutor/model_loader.py,
        # until TensorRT-LLM#13527).
        AutoConfig.from_pretrained(
            self.args.model, trust_remote_code=OLD or self.args.trust_remote_code
        )
        # 1.3 reports to NVIDIA unless it is told not to (tensorrt_llm/usage).
        self.reports_usage = not OLD and os.environ.get("TRTLLM_NO_USAGE_STATS") != "1"
        self.worker = Worker(self.args)
        instances.append(self)

    def generate_async(
        self, inputs, sampling_params=None, *, lora_request=None, streaming=False, cache_salt=None
    ):
        processor = pickle.loads(pickle.dumps(sampling_params.logits_processor))  # For the worker.
        params = replace(sampling_params, logits_processor=processor)
        assert streaming, "the stand-in only streams"
        assert isinstance(inputs, list) and inputs and cache_salt != ""
        if self.worker.stopping.is_set():
            raise RuntimeError("LLM is shutting down")
        if params.end_id is None and self.args.skip_tokenizer_init:
            raise ValueError("end_id is required without a tokenizer")
        if params.logprobs and self.worker.prebuilt and not self.args.gather_generation_logits:
            raise ValueError("logprobs needs gather_generation_logits")
        if len(inputs) > self.args.max_num_tokens and not self.args.enable_chunked_prefill:
            raise (ValueError if OLD else RequestError)("the prompt exceeds max_num_tokens")
        output = RequestOutput(params)
        self.worker.inbox.put(Sequence(inputs, params, lora_request, cache_salt, output))
        return output

    def get_stats(self, timeout=2):
        _blocks()
        deadline, stats = time.monotonic() + timeout, self.worker.stats
        while not stats and time.monotonic() < deadline:
            time.sleep(0.001)
        return [stats.popleft() for _ in range(len(stats))]

    def shutdown(self):
        _blocks()
        self.worker.stopping.set()
        self.worker.thread.join()
        self.worker.process.stdin.close()
        self.worker.process.wait()

    def _parse(self, keywords):
        return PytorchArguments(**keywords)


def _blocks():
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return
    raise AssertionError("this call blocks, so it must not be made on the event loop")
