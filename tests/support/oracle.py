"""The right answer: transformers + PEFT, in float32 unless told otherwise."""

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM


class Oracle:
    def __init__(self, model, adapter=None, *, dtype=torch.float32, device="cpu"):
        base = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
        self.model = (PeftModel.from_pretrained(base, adapter) if adapter else base).eval()
        self.device = device

    @torch.no_grad()
    def distributions(self, tokens):
        """[len(tokens), vocab]: row i holds the log-probabilities of what follows token i."""
        logits = self.model(torch.tensor([tokens], device=self.device)).logits[0]
        return logits.float().log_softmax(-1).cpu()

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
