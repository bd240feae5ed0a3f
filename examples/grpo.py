"""Teach SmolLM2 to answer briefly, with TRL's asynchronous GRPO trainer and loraplex's rollouts.

    loraplex serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 \\
        --allow-runtime-lora-updating --logprobs-mode processed_logprobs
    python examples/grpo.py http://127.0.0.1:8000

The trainer runs on the CPU. After every swap this script checks that the server's log-probabilities
are the trainer's, and it stops if they are not.
"""

import argparse
import json
from pathlib import Path

import requests
import torch
import trl_on_cpu
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback
from trl import AsyncGRPOConfig, AsyncGRPOTrainer
from trl.trainer.async_grpo_trainer import TREE_ATTENTION

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HERE = Path(__file__).parent
MAX_TOKENS = 24
TEMPERATURE = 0.8
TOLERANCE = 1e-3
HELD_OUT = [{"role": "user", "content": "Why is the sky blue?"}]


def read_prompts() -> Dataset:
    lines = (HERE / "data" / "pirate.jsonl").read_text(encoding="utf-8").splitlines()
    questions = [json.loads(line)["request"] for line in lines]
    return Dataset.from_list([{"prompt": [{"role": "user", "content": q}]} for q in questions])


def brevity(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [1 - len(tokens) / MAX_TOKENS for tokens in completion_ids]


class CompareLogprobs(TrainerCallback):
    """Samples from each policy that the trainer publishes, and scores the samples in PEFT."""

    def __init__(self, trainer: AsyncGRPOTrainer) -> None:
        self.trainer = trainer
        self.prompt = trainer.processing_class.apply_chat_template(
            HELD_OUT, add_generation_prompt=True, return_dict=False
        )
        self.previous: list[dict] = []

    def on_train_begin(self, *_: object, **__: object) -> None:
        print("policy          mean tokens  gap to the server  gap to the previous policy")
        self.compare()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.compare()

    def compare(self) -> None:
        name = f"trl-policy-v{self.trainer.model_version}"
        choices = self.sample(name)
        length = sum(len(choice["token_ids"]) for choice in choices) / len(choices)
        gap = self.largest_gap(choices)
        # This is what the gap would be if the server had missed the swap.
        stale = f"{self.largest_gap(self.previous):.1e}" if self.previous else "-"
        print(f"{name:<15} {length:>11.1f} {gap:>18.1e} {stale:>27}", flush=True)
        if not gap <= TOLERANCE:
            raise SystemExit("The server and the trainer disagree. Is the server in float32?")
        self.previous = choices

    def sample(self, name: str) -> list[dict]:
        body = {"model": name, "prompt": self.prompt, "n": 8, "seed": 0, "max_tokens": MAX_TOKENS}
        body |= {"temperature": TEMPERATURE, "logprobs": 0, "return_token_ids": True}
        url = f"{self.trainer.vllm_client.server_url}/v1/completions"
        answer = requests.post(url, json=body, timeout=600)
        answer.raise_for_status()
        return answer.json()["choices"]

    @torch.no_grad()
    def largest_gap(self, choices: list[dict]) -> float:
        """Return the most by which a token's log-probability differs from the trainer's now."""
        model, gaps = self.trainer.model, []
        model.set_attn_implementation("sdpa")
        for choice in choices:
            tokens = choice["token_ids"]
            inputs = torch.tensor([self.prompt + tokens[:-1]])
            logits = model(input_ids=inputs, use_cache=False).logits[0, -len(tokens) :]
            own = (logits / TEMPERATURE).log_softmax(-1)[range(len(tokens)), tokens]
            gaps.append(own - torch.tensor(choice["logprobs"]["token_logprobs"]))
        model.set_attn_implementation(TREE_ATTENTION)
        return torch.cat(gaps).abs().max().item()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url", help="the server, without /v1")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--output", default="out/grpo", help="a folder that the server can read")
    arguments = parser.parse_args()
    config = AsyncGRPOConfig(
        output_dir=arguments.output,
        vllm_server_base_url=arguments.url,
        max_steps=arguments.steps,
        learning_rate=1e-3,
        temperature=TEMPERATURE,
        max_completion_length=MAX_TOKENS,
        token_budget=512,
        max_staleness=1,
        max_concurrent_rollouts=16,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        disable_tqdm=True,
        report_to="none",
    )
    trl_on_cpu.install()
    trainer = AsyncGRPOTrainer(
        MODEL,
        reward_funcs=brevity,
        args=config,
        train_dataset=read_prompts(),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
    )
    trainer.remove_callback(PrinterCallback)
    # Callbacks run in the order that they were added, so this one follows the trainer's swap.
    trainer.add_callback(CompareLogprobs(trainer))
    trainer.train()
    print(f"The trained adapter is served as trl-policy-v{trainer.model_version}.")


if __name__ == "__main__":
    main()
