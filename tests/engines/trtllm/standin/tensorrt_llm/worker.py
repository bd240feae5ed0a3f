"""In-flight batching in a thread. A child process plays the MPI worker: stop it, and this stops."""

import queue
import subprocess
import threading
import time
from collections import deque
from pathlib import Path

import psutil
import torch
from llguidance import LLTokenizer
from tensorrt_llm.lora import Lora, check_slots
from tensorrt_llm.result import RequestError, Response
from tensorrt_llm.sampler import Sampler
from tensorrt_llm.version import OLD
from transformers import AutoModelForCausalLM, DynamicCache


class Sequence:
    def __init__(self, prompt, params, lora_request, salt, output):
        self.tokens, self.prompt_length = list(prompt), len(prompt)
        self.params, self.lora_request, self.output = params, lora_request, output
        self.lora_id = lora_request and lora_request.lora_int_id
        self.salt = salt
        # In the C++ sampler no seed means 0 (TensorRT-LLM#1000).
        self.random = torch.Generator().manual_seed(params.seed or 0)
        self.kv = DynamicCache()
        self.max_tokens = params.max_tokens
        self.cached = self.computed = 0
        self.lora = self.matcher = None

    @property
    def generated(self):
        return len(self.tokens) - self.prompt_length


class Worker:
    def __init__(self, args):
        self.args = args
        self.base = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).eval()
        self.prebuilt = not hasattr(args, "sampler_type")
        tokenizer = None
        if args.guided_decoding_backend:
            assert not args.skip_tokenizer_init, "guided decoding needs a tokenizer"
            text = Path(args.tokenizer or args.model, "tokenizer.json").read_text()
            config = self.base.config
            tokenizer = LLTokenizer(text, n_vocab=config.vocab_size, eos_token=config.eos_token_id)
        self.sampler = Sampler(self.prebuilt or args.sampler_type == "TRTLLMSampler", tokenizer)
        self.block = args.kv_cache_config.tokens_per_block
        self.blocks = (args.kv_cache_config.max_tokens or 1 << 16) // self.block
        # The workers lower the length limit to what the KV cache holds (_util.py).
        self.max_seq_len = min(args.max_seq_len or 1024, self.blocks * self.block)
        self.inbox, self.waiting, self.active = queue.SimpleQueue(), deque(), []
        self.stats = deque(maxlen=1000)  # Older records are dropped (py_executor.py).
        self.last_step = time.monotonic()
        self.loras = {}  # By id, and never freed (lora_manager.py).
        self.prefixes = set()
        self.break_next_step = False
        self.stopping = threading.Event()
        command = ["sh", "-c", "read line", "mpi4py.futures.server"]
        self.process = psutil.Popen(command, stdin=subprocess.PIPE)
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def _run(self):
        while not self.stopping.is_set() and self.process.poll() is None:
            time.sleep(0.001 if self.active else 0.01)
            try:
                if self.process.status() != psutil.STATUS_STOPPED:
                    self._receive()
                    self._step()
            except psutil.NoSuchProcess:
                return
            except _LoopEnds:
                return  # Nobody is told, and every request hangs (py_executor.py).
            except Exception as error:
                # A failed forward pass looks like so many bad requests (py_executor.py).
                for sequence in self.active:
                    sequence.output._send(RequestError(str(error)))
                return

    def _receive(self):
        while not self.inbox.empty():
            sequence = self.inbox.get()
            try:
                self._validate(sequence)
                self._load(sequence)
            except RequestError as error:
                sequence.output._send(error)
            else:
                self.waiting.append(sequence)
        # A queued request that is aborted just vanishes (executor_request_queue.py).
        self.waiting = deque(s for s in self.waiting if not s.output.aborted())
        for sequence in [s for s in self.active if s.output.aborted()]:
            self._release(sequence)
            sequence.output._send(Response(finish_reason="cancelled"))
        while self.waiting and len(self.active) < self.args.max_batch_size:
            self.active.append(self.waiting.popleft())
        # A full host cache or too high a rank ends the loop (batch_manager/peftCacheManager.cpp).
        if config := self.args.lora_config:
            ranks = {s.lora_id: s.lora.rank for s in self.active if s.lora}.values()
            largest = min(config.max_lora_rank, self.args.peft_cache_config.max_adapter_size)
            too_many = sum(ranks) > config.max_cpu_loras * config.max_lora_rank
            if too_many or max(ranks, default=0) > largest:
                raise _LoopEnds

    def _validate(self, sequence):
        params = sequence.params
        if max(sequence.tokens) >= self.base.config.vocab_size:
            raise RequestError("Token ID out of range")  # As in py_executor.py.
        # These pass in Python, and fail in executor/samplingConfig.cpp or executor/requestImpl.h.
        if params.top_p == 0 or params.max_tokens < 1 or sequence.prompt_length >= self.max_seq_len:
            raise RequestError("Assertion failed")
        # A seed is unsigned on both releases (sampler/sampler_common.py).
        if not 0 <= (params.seed or 0) < 2**64:
            raise _LoopEnds
        # Too large a `max_tokens` is clipped without an error (executor/base_worker.py).
        sequence.max_tokens = min(params.max_tokens, self.max_seq_len - sequence.prompt_length)

    def _load(self, sequence):
        request, config = sequence.lora_request, self.args.lora_config
        # All that follows is in executor/base_worker.py: an adapter is ignored without a config,
        # a known id is not read again, and only 1.3 survives a bad folder.
        if request is None or config is None:
            return
        try:
            if sequence.lora_id not in self.loras:
                lora = Lora(request.lora_path, self.base, self.args)
                self.loras[sequence.lora_id] = lora
            sequence.lora = self.loras[sequence.lora_id]
            assert OLD or sequence.lora.path == request.lora_path, "the id had another path"
        except Exception as error:
            raise _LoopEnds if OLD else RequestError(f"Failed to load LoRA: {error}") from error

    def _step(self):
        started = time.monotonic()
        decoding = [s for s in self.active if s.generated]
        budget = self.args.max_num_tokens - len(decoding)
        # GUARANTEED_NO_EVICT begins a request only if there are blocks up to its last possible
        # token, and none behind one that must wait (batch_manager/capacityScheduler.cpp).
        free = self.blocks - sum(self._reserved(s) for s in self.active if s.computed)
        contexts, context_tokens = [], 0
        for sequence in (s for s in self.active if not s.generated):
            if context_tokens >= budget:
                break
            if not sequence.computed:
                if (free := free - self._reserved(sequence)) < 0:
                    break
                hits = sum(prefix in self.prefixes for prefix in self._prefixes(sequence))
                sequence.cached = sequence.computed = hits * self.block
            chunk = min(sequence.prompt_length - sequence.computed, budget - context_tokens)
            sequence.computed += chunk
            context_tokens += chunk
            contexts.append(sequence)
        if not contexts and not decoding:
            return
        assert not self.break_next_step, "CUDA error: an illegal memory access was encountered"
        self.sampler.check_batch(contexts + decoding)
        check_slots(self.args, contexts, decoding)
        ready = [s for s in contexts + decoding if s.computed >= s.prompt_length]
        responses = [self._sample(s, row) for row, s in enumerate(ready)]
        self._record(len(contexts), context_tokens, len(decoding), time.monotonic() - started)
        for sequence, response in zip(ready, responses, strict=True):
            if sequence.generated == 1:
                self._store_blocks(sequence)
            if response.finish_reason:
                self._release(sequence)
            sequence.output._send(response)

    def _release(self, sequence):
        self.active.remove(sequence)
        if sequence.generated:
            self._store_blocks(sequence)

    def _store_blocks(self, sequence):
        """A prompt can be reused once prefilled, and an output once its request has ended.

        See `storeContextBlocks` and `releaseBlocks` in batch_manager/kvCacheManager.cpp.
        """
        if self.args.kv_cache_config.enable_block_reuse:
            self.prefixes.update(self._prefixes(sequence))

    @torch.no_grad()
    def _sample(self, sequence, row):
        model, config = self.base, self.base.config
        if sequence.lora:
            sequence.lora.check_runs(config.num_hidden_layers)
            pytorch_12 = OLD and not self.prebuilt
            # A CUDA graph decodes without the adapter (TensorRT-LLM#5480).
            if not (pytorch_12 and self.args.cuda_graph_config is not None and sequence.generated):
                model = sequence.lora.model
        new = torch.tensor([sequence.tokens[sequence.kv.get_seq_length() :]])
        logits = model(input_ids=new, past_key_values=sequence.kv, use_cache=True).logits[0, -1]
        return self.sampler.sample(sequence, logits, row)

    def _prefixes(self, sequence):
        # Every backend keys blocks by adapter and salt (TensorRT-LLM#7106, TensorRT-LLM#13793).
        ends = range(self.block, len(sequence.tokens), self.block)
        return [(sequence.lora_id, sequence.salt, *sequence.tokens[:end]) for end in ends]

    def _reserved(self, sequence):
        return -(-(sequence.prompt_length + sequence.max_tokens) // self.block)

    def _record(self, contexts, context_tokens, decoding, seconds):
        if not (self.prebuilt or self.args.enable_iter_perf_stats):  # As in py_executor.py.
            return
        used = sum(-(-len(s.tokens) // self.block) for s in self.active if s.computed)
        batch = {
            "numScheduledRequests": contexts + decoding,
            "numContextRequests": contexts,
            "numGenRequests": decoding,
            "numPausedRequests": 0,
            "numCtxTokens": context_tokens,
        }
        kv = {"maxNumBlocks": self.blocks, "usedNumBlocks": used, "tokensPerBlock": self.block}
        self.stats.append(
            {
                **self._times(seconds),
                "numActiveRequests": len(self.active),
                "numQueuedRequests": len(self.waiting),
                "inflightBatchingStats": batch,
                "kvCacheStats": kv,
                "staticBatchingStats": None,
            }
        )

    def _times(self, seconds):
        if self.prebuilt:
            return {"iterLatencyMS": 1000 * seconds}
        # A loop's clocks start before it waits for a request, and under the overlap scheduler a
        # batch ends in the next loop (py_executor.py). TensorRT-LLM#14127 added one loop's time.
        now = time.monotonic()
        loop, self.last_step = now - self.last_step, now
        latency = loop if self.args.disable_overlap_scheduler else loop + seconds
        return {"iterLatencyMS": 1000 * latency} | ({} if OLD else {"hostStepTimeMS": 1000 * loop})


class _LoopEnds(Exception):
    """A fault outside the forward pass."""
