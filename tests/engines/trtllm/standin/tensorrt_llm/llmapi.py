"""The `LLM` class, and the other names that upstream exports from here."""

import asyncio
import os
import pickle
import threading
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
        try:
            self.worker = Worker(self.args)
        except Exception as error:
            # The worker's reason is only the cause of a fixed message (executor/proxy.py).
            raise RuntimeError("Executor worker returned error") from error
        self.background_error = None
        self.send_is_blocked = False
        self._outputs = []
        instances.append(self)

    def generate_async(
        self, inputs, sampling_params=None, *, lora_request=None, streaming=False, cache_salt=None
    ):
        processor = pickle.loads(pickle.dumps(sampling_params.logits_processor))  # For the worker.
        params = replace(sampling_params, logits_processor=processor)
        assert streaming, "the stand-in only streams"
        assert isinstance(inputs, list) and inputs and cache_salt != ""
        # These four checks are those of llmapi/llm.py.
        if self.worker.stopping.is_set():
            raise RuntimeError("LLM is shutting down")
        if params.end_id is None and self.args.skip_tokenizer_init:
            raise ValueError("end_id is required without a tokenizer")
        if params.logprobs and self.worker.prebuilt and not self.args.gather_generation_logits:
            raise ValueError("logprobs needs gather_generation_logits")
        if len(inputs) > self.args.max_num_tokens and not self.args.enable_chunked_prefill:
            raise (ValueError if OLD else RequestError)("the prompt exceeds max_num_tokens")
        # Release 1.2 hashes a salt (inputs/utils.py). Release 1.3 keeps its text, and so limits
        # its length (executor/request.py, TensorRT-LLM#13051). Both encode it strictly.
        if len((cache_salt or "").encode()) > 256 and not OLD:
            raise ValueError("cache_salt exceeds the maximum supported length (256)")
        output = RequestOutput(params, self)
        self._outputs = [*(other for other in self._outputs if not other.finished), output]
        self._await_peer()
        self.worker.inbox.put(Sequence(inputs, params, lora_request, cache_salt, output))
        self._raise_background_error()
        return output

    def get_stats(self, timeout=2):
        _blocks()  # It is a call to the worker (TensorRT-LLM#9980).
        deadline, stats = time.monotonic() + timeout, self.worker.stats
        while not stats and time.monotonic() < deadline:
            time.sleep(0.001)
        return [stats.popleft() for _ in range(len(stats))]

    def shutdown(self):
        _blocks()
        self._shut_down()

    def _await_peer(self):
        """A send on the ZeroMQ PAIR socket to a dead worker never returns (executor/ipc.py)."""
        if self.worker.process.poll() is not None:
            self.send_is_blocked = True
            threading.Event().wait()

    def _raise_background_error(self):
        """Whoever meets the error first runs the shutdown (executor/executor.py)."""
        error, self.background_error = self.background_error, None
        if error:
            self._shut_down()
            raise error

    def _shut_down(self):
        """Abort what is live, then wait for the worker without a limit (executor/proxy.py)."""
        if not self.worker.stopping.is_set():
            for output in self._outputs:
                if not output.finished:
                    output.abort()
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
