"""An adapter that TRL's `RewardTrainer` has trained gives the trainer's own rewards."""

import pytest
import torch
from peft import LoraConfig

from tests.support.server import Server

pytestmark = [pytest.mark.external, pytest.mark.filterwarnings("ignore")]


def talk(answer):
    return [{"role": "user", "content": "the fox"}, {"role": "assistant", "content": answer}]


def test_a_run_is_served_as_it_lies(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    from datasets import Dataset
    from trl import RewardConfig, RewardTrainer

    trainer = RewardTrainer(
        str(tiny_model),
        args=RewardConfig(
            str(tmp_path / "run"), max_steps=4, learning_rate=0.01, use_cpu=True, bf16=False
        ),
        train_dataset=Dataset.from_list([{"chosen": talk("quick"), "rejected": talk("lazy")}] * 8),
        peft_config=LoraConfig(task_type="SEQ_CLS", target_modules="all-linear"),
    )
    trainer.train()
    tokenizer, model = trainer.processing_class, trainer.model.eval()

    with Server(tiny_model, "--adapters", tmp_path) as server:

        def reward(tokens, **fields):
            body = {"model": "run/checkpoint-4", "use_activation": False, **fields}
            (item,) = server.http.post("/classify", json=body).raise_for_status().json()["data"]
            expected = model(input_ids=torch.tensor([tokens])).logits[0].tolist()
            assert item["probs"] == pytest.approx(expected, abs=1e-3)
            return item["probs"]

        chosen, rejected = (
            reward(tokenizer.apply_chat_template(one, return_dict=True)["input_ids"], messages=one)
            for one in (talk("quick"), talk("lazy"))
        )
        assert chosen > rejected
        text = f"the dog{tokenizer.eos_token}"
        reward(tokenizer.encode(text), input=text)
