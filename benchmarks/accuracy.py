"""Measure what each weight format does to SmolLM2-135M-Instruct and the example adapters.

    python -m benchmarks.accuracy --model FOLDER [--device cpu] [--formats bf16 nf4]

The formats are written by rounding to the nearest value, with no calibration. In 4 bits and on so
small a model, that is much worse than a published AWQ or GPTQ checkpoint. The error against the
dequantised weights does not depend on this, and is the engine's own.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import torch

from adapters.errors import LoraplexError
from adapters.sources.files import ref_of
from benchmarks.comparison import SMALL_MODEL, say
from benchmarks.results import table
from benchmarks.servers import ROOT
from engines.native.client import NativeEngine
from engines.native.process.handle import WorkerProcess
from engines.protocol import EngineConfig, Logprobs, Request, Sampling

ADAPTERS = ROOT / "examples" / "adapters"
TOP = 5
MAX_TOKENS = 20
# None of these requests is in the adapters' training data. They and their labels are model-written.
LABELS = {
    "Write a poem about the rain.": "Writing",
    "Draft a note inviting my neighbours to dinner.": "Writing",
    "Summarize this report in three sentences.": "Summary",
    "Give me the main points of this lecture.": "Summary",
    "Translate 'the door is open' into Polish.": "Translation",
    "How do you say 'window' in Swedish?": "Translation",
    "Write a Python function that merges two sorted lists.": "Coding",
    "Why does my Rust program panic on an empty vector?": "Coding",
    "What is 37 times 14?": "Math",
    "Solve 5x - 3 = 22.": "Math",
    "Plan a four-day trip to Vienna.": "Travel",
    "Which hotels are near the airport in Oslo?": "Travel",
    "How long should I roast a duck?": "Cooking",
    "Give me a recipe for lentil stew.": "Cooking",
}
QUESTIONS = [
    "What is the capital of France?",
    "What is the longest river in Africa?",
    "Who composed the Moonlight Sonata?",
    "What do cows drink?",
    "How many sides does a hexagon have?",
    "Why is the sea salty?",
    "What is the best way to learn chess?",
    "Where do kangaroos live?",
    "What is a telescope used for?",
    "Tell me about volcanoes.",
]
PROMPTS = {"intent": list(LABELS), "pirate": QUESTIONS}


@dataclass(frozen=True)
class Format:
    title: str
    checkpoint: str | None = None
    """This is one of the formats of tests/support/quantized.py, or None for the original."""
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"


FORMATS = {
    "bf16": Format("bf16"),
    "fp8-kv": Format("bf16 with FP8 KV", kv_cache_dtype="fp8"),
    "fp8-tensor": Format("FP8 by tensor", "ct-fp8-tensor"),
    "fp8-channel": Format("FP8 by channel", "ct-fp8-channel"),
    "fp8-block": Format("FP8 by block", "fp8-block"),
    "awq": Format("AWQ", "awq"),
    "gptq": Format("GPTQ", "gptq"),
    "w4a16": Format("compressed-tensors W4A16", "ct-w4a16"),
    "nf4": Format("NF4", "nf4-double"),
}


@dataclass(frozen=True)
class Answer:
    prompt: list[int]
    tokens: list[int]
    logprobs: list[Logprobs]


@dataclass(frozen=True)
class Accuracy:
    """Errors are in nats, by adapter. A count says how many agreed, and out of how many."""

    format: str
    engine: str
    error_to_original: dict[str, float]
    error_to_dequantized: dict[str, float]
    right_labels: tuple[int, int]
    same_greedy_tokens: tuple[int, int]
    answers: dict[str, list[str]]


class Peft:
    """This is the reference: PEFT in float32 on the CPU, with both example adapters."""

    def __init__(self, model: Path) -> None:
        from peft import PeftModel
        from transformers import AutoModelForCausalLM

        base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self._model: Any = PeftModel.from_pretrained(
            base, ADAPTERS / "intent", "intent", torch_device="cpu"
        )
        self._model.load_adapter(ADAPTERS / "pirate", "pirate", torch_device="cpu")
        self._model.eval()

    @torch.no_grad()
    def greedy(self, adapter: str, prompts: list[list[int]], end: int) -> list[list[int]]:
        self._model.set_adapter(adapter)
        width = max(map(len, prompts))
        tokens = torch.tensor([[end] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        rows = self._model.generate(
            input_ids=tokens,
            attention_mask=mask,
            do_sample=False,
            max_new_tokens=MAX_TOKENS,
            eos_token_id=end,
            pad_token_id=end,
        )[:, width:].tolist()
        return [row[: row.index(end) + 1] if end in row else row for row in rows]

    @torch.no_grad()
    def mean_error(self, adapter: str, answers: Sequence[Answer]) -> float:
        """Compare the log-probabilities of the engine's likeliest tokens at each position."""
        self._model.set_adapter(adapter)
        rows = [torch.tensor(answer.prompt + answer.tokens) for answer in answers]
        # The padding is on the right, where no real token sees it.
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        errors = []
        for logits, answer in zip(self._model(input_ids=padded).logits, answers, strict=True):
            expected = logits[len(answer.prompt) - 1 :][: len(answer.tokens)].log_softmax(-1)
            for row, served in zip(expected, answer.logprobs, strict=True):
                errors += [abs(logprob - float(row[token])) for token, logprob in served.top]
        return round(fmean(errors), 5)


class Original:
    """This holds what all formats share: the prompts, and the reference on the original weights."""

    def __init__(self, model: Path) -> None:
        from transformers import AutoTokenizer

        self.tokenizer: Any = AutoTokenizer.from_pretrained(model)
        self.end: int = self.tokenizer.eos_token_id
        self.prompts = {name: self.tokenizer(texts).input_ids for name, texts in PROMPTS.items()}
        self.peft = Peft(model)
        self.pirate_answers = self.peft.greedy("pirate", self.prompts["pirate"], self.end)


async def ask(engine: NativeEngine, adapter: str, prompt: list[int], sampling: Sampling) -> Answer:
    """If the prompt is scored, the answer's log-probabilities are the prompt's."""
    ref = ref_of(adapter, ADAPTERS / adapter)
    generation = engine.generate(
        Request(prompts=(prompt,), seeds=(0,), sampling=sampling, adapter=ref)
    )
    answer = Answer(prompt, [], [])
    try:
        async for deltas in generation:
            for delta in deltas:
                answer.tokens.extend(delta.tokens)
                answer.logprobs.extend(delta.prompt_logprobs or delta.logprobs or [])
    finally:
        generation.close()
    return answer


async def greedy_answers(engine: NativeEngine, original: Original) -> dict[str, list[Answer]]:
    stop = frozenset({original.end})
    greedy = Sampling(max_tokens=MAX_TOKENS, temperature=0, logprobs=TOP, stop_token_ids=stop)
    return {
        adapter: await asyncio.gather(*(ask(engine, adapter, each, greedy) for each in prompts))
        for adapter, prompts in original.prompts.items()
    }


async def forced_agreement(engine: NativeEngine, original: Original) -> tuple[int, int]:
    """Feed the reference's answers to `pirate`, and count where it would choose the same token."""
    score = Sampling(max_tokens=0, logprobs=1, prompt_logprobs=True)
    same = []
    for prompt, tokens in zip(original.prompts["pirate"], original.pirate_answers, strict=True):
        scored = await ask(engine, "pirate", prompt + tokens, score)
        chosen = [position.top[0][0] for position in scored.logprobs[-len(tokens) :]]
        same += [ours == theirs for ours, theirs in zip(chosen, tokens, strict=True)]
    return sum(same), len(same)


class Study:
    """Each engine is a process of its own, so their kernels compile at the same time."""

    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self._options, self._scratch = options, scratch
        self._places = asyncio.Semaphore(options.jobs)
        # The references take turns in one thread, since loading a model is not thread-safe.
        self._references = ThreadPoolExecutor(1)
        self._original = asyncio.wrap_future(self._references.submit(Original, options.model))

    async def measure(self, name: str) -> Accuracy:
        form = FORMATS[name]
        async with self._places:
            worker = WorkerProcess()  # It imports its libraries while the checkpoint is written.
            folder, dequantized = await asyncio.to_thread(self._write, form)
            # This reference loads while the engine starts.
            reference = self._references.submit(Peft, dequantized) if dequantized else None
            engine = NativeEngine(self._config(folder, form), lambda event: None, worker=worker)
            try:
                await engine.start()
                say(f"{name} has started")
                original = await self._original
                answers = await greedy_answers(engine, original)
                agreement = await forced_agreement(engine, original)
            finally:
                await engine.close()

        def errors(peft: Peft) -> dict[str, float]:
            return {adapter: peft.mean_error(adapter, own) for adapter, own in answers.items()}

        def judge() -> tuple[dict[str, float], dict[str, float]]:
            to_original = errors(original.peft)
            return to_original, errors(reference.result()) if reference else to_original

        to_original, to_dequantized = await asyncio.wrap_future(self._references.submit(judge))
        texts = {
            adapter: [original.tokenizer.decode(a.tokens, skip_special_tokens=True) for a in own]
            for adapter, own in answers.items()
        }
        right = sum(a == b for a, b in zip(texts["intent"], LABELS.values(), strict=True))
        engine_name = f"{engine.info.device}, {engine.info.dtype}"
        labels = right, len(LABELS)
        return Accuracy(
            form.title, engine_name, to_original, to_dequantized, labels, agreement, texts
        )

    def _write(self, form: Format) -> tuple[Path, Path | None]:
        """Return the folder to serve, and that of its dequantised weights if it is quantised."""
        from tests.support.quantized import quantize_checkpoint

        if form.checkpoint is None:
            return self._options.model, None
        folder = self._scratch / form.checkpoint
        plain = self._scratch / f"{form.checkpoint}-dequantized"
        quantize_checkpoint(  # type: ignore[no-untyped-call]
            self._options.model, folder, form.checkpoint, dequantized_folder=plain
        )
        return folder, plain

    def _config(self, folder: Path, form: Format) -> EngineConfig:
        return EngineConfig(
            model=str(folder),
            device=self._options.device,
            dtype=self._options.dtype,
            kv_cache_dtype=form.kv_cache_dtype,
            max_model_len=128,
            max_num_seqs=32,
            max_num_batched_tokens=64,
            kv_cache_memory=2**27,
            adapter_memory=2**26,
            adapter_host_memory=2**26,
        )


def markdown(rows: Sequence[Accuracy]) -> str:
    head = ["Format", "Error to the original", "Error to the dequantised weights"]
    lines = [[*head, "`intent`: right labels", "`pirate`: same greedy tokens"]]
    for row in rows:
        errors = row.error_to_original, row.error_to_dequantized
        counts = row.right_labels, row.same_greedy_tokens
        cells = [" / ".join(f"{error:.3f}" for error in each.values()) for each in errors]
        lines.append([row.format, *cells, *(f"{same} of {tried}" for same, tried in counts)])
    engines = " and ".join(dict.fromkeys(row.engine for row in rows))
    return (
        f"{SMALL_MODEL} on {engines}. Errors are in nats, for `intent` / `pirate`:\n\n"
        f"{table(lines)}\n\n"
        f"- An error is the mean distance from PEFT in float32, over the {TOP} likeliest tokens at "
        "each position of the engine's greedy answers.\n"
        "- `pirate` is fed PEFT's answers on the original weights, and chooses each next token.\n"
        "- Every format was written by rounding to the nearest value, with no calibration and no "
        "rescaling. Calibrated 4-bit checkpoints, and larger models, lose much less.\n"
    )


async def run(options: argparse.Namespace, scratch: Path) -> int:
    """Save the results after each format. One that fails does not stop the others."""
    study = Study(options, scratch)
    done: dict[str, Accuracy] = {}
    options.out.mkdir(parents=True, exist_ok=True)

    async def measure(name: str) -> None:
        try:
            done[name] = await study.measure(name)
        except (LoraplexError, RuntimeError) as error:
            say(f"FAILED {name}: {error}")
            return
        rows = [done[each] for each in options.formats if each in done]
        text = json.dumps([asdict(row) for row in rows], indent=1)
        (options.out / "accuracy.json").write_text(f"{text}\n")
        (options.out / "accuracy.md").write_text(markdown(rows))

    await asyncio.gather(*map(measure, options.formats))
    if done:
        print((options.out / "accuracy.md").read_text())
    return 0 if len(done) == len(options.formats) else 1


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.accuracy",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--model", type=Path, required=True, help=f"a folder with {SMALL_MODEL}")
    add("--device", choices=["auto", "cuda", "cpu"], default="auto")
    add("--dtype", choices=["auto", "bfloat16", "float16", "float32"], default="auto")
    add("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    add("--jobs", type=int, default=len(FORMATS), help="engines at once; default: %(default)s")
    add("--out", type=Path, default=ROOT / "benchmarks" / "results", help="for accuracy.json, .md")
    options = parser.parse_args(argv)
    if not (options.model / "config.json").is_file():
        parser.error(f"{options.model} has no config.json; download {SMALL_MODEL} into it")
    # With a thread for every core, the references would wait on the cores that the engines use.
    torch.set_num_threads(min(torch.get_num_threads(), 4))
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        status = asyncio.run(run(options, Path(scratch)))
    say(f"finished in {time.monotonic() - start:.0f} s")
    return status


if __name__ == "__main__":
    sys.exit(main())
