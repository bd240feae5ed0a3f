"""The right answer: transformers + PEFT, in float32 unless told otherwise."""

import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText


def auto_class(config):
    has_vision = getattr(config, "vision_config", None) is not None
    return AutoModelForImageTextToText if has_vision else AutoModelForCausalLM


def load_base(model, dtype=torch.float32):
    """Attention is eager, because transformers' default drops soft caps."""
    auto = auto_class(AutoConfig.from_pretrained(model))
    return auto.from_pretrained(model, dtype=dtype, attn_implementation="eager")


class Oracle:
    def __init__(self, model, adapter=None, *, dtype=torch.float32, device="cpu"):
        base = load_base(model, dtype).to(device)
        self.model = (PeftModel.from_pretrained(base, adapter) if adapter else base).eval()
        self.device = device

    @classmethod
    def of_mix(cls, model, scales):
        """PEFT's `cat` combination of the folders in `scales`."""
        first, *others = scales
        oracle = cls(model, first)
        for folder in others:
            oracle.model.load_adapter(folder, folder.name)
        names = ["default", *(folder.name for folder in others)]
        oracle.model.add_weighted_adapter(names, [*scales.values()], "mix", combination_type="cat")
        oracle.model.set_adapter("mix")
        return oracle

    @torch.no_grad()
    def distributions(self, tokens):
        """[len(tokens), vocab]: row i holds the log-probabilities of what follows token i."""
        logits = self.model(input_ids=torch.tensor([tokens], device=self.device)).logits[0]
        return logits.float().log_softmax(-1).cpu()

    def generating(self, prompt, completion):
        """[len(completion), vocab], with a forward pass for each token, as LongRoPE needs."""
        ends = range(len(completion))
        return torch.stack([self.distributions([*prompt, *completion[:end]])[-1] for end in ends])

    def logprobs(self, prompt, completion):
        """Of each token of `completion`."""
        rows = self.distributions([*prompt, *completion])[len(prompt) - 1 : -1]
        return rows[range(len(completion)), completion].tolist()

    def greedy(self, prompt, count):
        """`count` tokens, not stopping at an end token."""
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.distributions(tokens)[-1].argmax()))
        return tokens[len(prompt) :]

    def check_greedy(self, prompt, completion, logprobs, tolerance=1e-3):
        """Assert that `completion` is the greedy one and has these log-probabilities."""
        assert completion
        best = self.distributions([*prompt, *completion])[len(prompt) - 1 : -1].max(-1)
        assert list(completion) == best.indices.tolist()
        torch.testing.assert_close(torch.tensor(logprobs), best.values, atol=tolerance, rtol=0)
