"""Train the example adapters with PEFT, in a few CPU minutes.

    python examples/train.py [intent] [pirate]

Each reads data/NAME.jsonl and writes adapters/NAME. Every example is taught twice, as a bare prompt
and inside the chat template, so that the adapter works on both routes.
"""

import argparse
import json
import random
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HERE = Path(__file__).parent
BATCH = 8


@dataclass(frozen=True)
class Recipe:
    rank: int
    targets: str | list[str]
    epochs: int
    learning_rate: float


@dataclass(frozen=True)
class Example:
    prompt: list[int]
    answer: list[int]


# The ranks and targets differ on purpose, and keep each adapter under 2 MB in bfloat16.
RECIPES = {
    "intent": Recipe(rank=2, targets="all-linear", epochs=4, learning_rate=2e-3),
    "pirate": Recipe(rank=8, targets=["q_proj", "v_proj", "o_proj"], epochs=5, learning_rate=1e-3),
}


def read_examples(name: str, tokenizer: PreTrainedTokenizerBase) -> list[list[Example]]:
    """The bare examples and the chat ones, apart, so that a batch needs little padding."""
    bare, chat = [], []
    for line in (HERE / "data" / f"{name}.jsonl").read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        answer = tokenizer.encode(f"{row['answer']}{tokenizer.eos_token}")
        turn = tokenizer.apply_chat_template(
            [{"role": "user", "content": row["request"]}],
            add_generation_prompt=True,
            tokenize=False,
        )
        bare.append(Example(tokenizer.encode(row["request"]), answer))
        chat.append(Example(tokenizer.encode(str(turn)), answer))
    return [bare, chat]


def shuffled_batches(groups: list[list[Example]]) -> list[list[Example]]:
    batches = []
    for group in groups:
        order = random.sample(group, len(group))
        batches += [order[start : start + BATCH] for start in range(0, len(order), BATCH)]
    return random.sample(batches, len(batches))


def answer_loss(model: torch.nn.Module, batch: list[Example]) -> torch.Tensor:
    """Cross-entropy of the answers alone. Padding is on the right, where no real token sees it."""
    rows = [torch.tensor(example.prompt + example.answer) for example in batch]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    taught = torch.zeros_like(tokens, dtype=torch.bool)
    for row, example in enumerate(batch):
        taught[row, len(example.prompt) : len(rows[row])] = True
    hidden = model.get_submodule("model")(tokens).last_hidden_state
    logits = model.get_submodule("lm_head")(hidden[:, :-1][taught[:, 1:]])
    return torch.nn.functional.cross_entropy(logits.float(), tokens[taught])


def train(name: str, recipe: Recipe) -> None:
    random.seed(0)
    torch.manual_seed(0)
    groups = read_examples(name, AutoTokenizer.from_pretrained(MODEL))
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    config = LoraConfig(
        r=recipe.rank,
        lora_alpha=2 * recipe.rank,
        target_modules=recipe.targets,
        task_type="CAUSAL_LM",
    )
    adapted = get_peft_model(base, config)
    weights = [weight for weight in adapted.parameters() if weight.requires_grad]
    epochs = [shuffled_batches(groups) for _ in range(recipe.epochs)]
    optimizer = torch.optim.AdamW(weights, lr=recipe.learning_rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, sum(map(len, epochs)))
    for number, batches in enumerate(epochs, 1):
        total = 0.0
        for batch in batches:
            loss = answer_loss(base, batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            total += loss.item()
        print(f"{name}: epoch {number}, loss {total / len(batches):.3f}", flush=True)
    out = HERE / "adapters" / name
    adapted.to(torch.bfloat16).save_pretrained(str(out))
    (out / "README.md").unlink()  # PEFT's blank model card


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    names = parser.parse_args().names or list(RECIPES)
    if unknown := set(names) - set(RECIPES):
        parser.error(f"no recipe for {', '.join(sorted(unknown))}; choose from {list(RECIPES)}")
    for name in names:
        train(name, RECIPES[name])


if __name__ == "__main__":
    main()
