"""This module computes reference answers with transformers and PEFT, for `adapter verify`.

A PEFT folder is passed to PEFT unchanged, so that a fault in loraplex's own reader cannot affect
the reference. The exception is one that was saved for another layout of the model's modules.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoTokenizer

from adapters.errors import LoraplexError
from adapters.formats import read_adapter
from adapters.formats.peft.expert_order import (
    is_peft_layout,
    looks_grouped_by_expert,
    unmarked_factors,
)
from adapters.formats.peft.names import TEXT_ONLY, spelling_of
from adapters.formats.peft.resizing import read_saved_rows
from adapters.formats.tensors import read_tensors
from adapters.sources.files import TOKENIZER, find_files, read_text
from adapters.sources.peft_config import read_peft_config
from app.cli.adapter.base_model import load_spec
from app.cli.adapter.convert import convert
from app.cli.adapter.reference_model import load_reference_model
from engines.checkpoint import open_checkpoint

TOP = 5


@dataclass(frozen=True)
class Score:
    """This is the reference model's score for one position of a given completion."""

    logprob: float
    top: list[float]
    """These are the `TOP` highest log-probabilities at that position, best first."""


class Reference:
    """The reference starts as the base model, and `attach` adds the adapter.

    That cannot be undone, because an adapter can overwrite base weights.
    """

    def __init__(self, model: str, adapter: Path, device: str) -> None:
        self.notes: list[str] = []
        self._name, self._adapter, self._device = model, adapter, device
        own = adapter if (adapter / TOKENIZER).is_file() else open_checkpoint(model).folder
        with _explained(f"transformers cannot load the base model {model}"):
            self._tokenizer: Any = AutoTokenizer.from_pretrained(own, trust_remote_code=False)
        self._model, method = load_reference_model(model, device)
        self._resized_to = self._find_resizing()
        if method:
            self.notes.append(
                f"The reference, {model}, is itself quantised ({method}). If the adapter was "
                "trained on the original model, pass that as --model."
            )
        if (template := adapter / "chat_template.jinja").is_file():
            with _explained(f"Cannot read {template.name}"):
                self._tokenizer.chat_template = read_text(template)

    def attach(self) -> None:
        from peft import PeftModel

        if self._resized_to:
            # PEFT overwrites every new row, so it does not matter how they start.
            self._model.resize_token_embeddings(self._resized_to, mean_resizing=False)
        with TemporaryDirectory() as scratch, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            folder = self._adapter
            if reason := self._why_convert():
                convert(self._adapter, folder := Path(scratch, "adapter"), self._name)
                self.notes.append(f"{reason}, so it was given a converted copy.")
            with _explained("PEFT cannot load this folder (`loraplex adapter convert` may fix it)"):
                self._model = PeftModel.from_pretrained(self._model, folder).eval()
        if any("missing adapter keys" in str(warning.message) for warning in caught):
            self.notes.append(
                "PEFT did not find some of the tensors that it expected, and left those modules "
                "unadapted. If their names are at fault, `loraplex adapter convert` fixes them."
            )
        if self._looks_grouped_by_expert():
            self.notes.append(
                "The experts' B matrices look as if an older Unsloth trained them in its own "
                "order. The server and PEFT then both misread them, and agree with each other. If "
                "the answers are poor, repair it with `loraplex adapter convert --regroup-experts`."
            )

    def _looks_grouped_by_expert(self) -> bool:
        with suppress(LoraplexError):
            if unmarked_factors(files := find_files(self._adapter)):
                counts = {sizes.count for sizes in load_spec(self._name).experts.values()}
                return any(looks_grouped_by_expert(files, count) for count in counts)
        return False

    def _find_resizing(self) -> int | None:
        """Return the number of rows that PEFT needs in the tables, if the model has another."""
        # PEFT says what is wrong with a folder that cannot be read.
        with suppress(LoraplexError):
            saved, rows = read_saved_rows(find_files(self._adapter)), self._rows
            if saved.count not in (None, rows) or max(saved.trained_ids, default=0) >= rows:
                return read_adapter(self._adapter, load_spec(self._name)).vocab_size
        return None

    def _why_convert(self) -> str | None:
        files = find_files(self._adapter)
        if files.format != "peft":
            return "PEFT cannot read .npy files"
        names = read_tensors(files.weights).keys()
        with suppress(LoraplexError):  # PEFT may read a config that the server would refuse.
            if not is_peft_layout(names, read_peft_config(files.config)):
                return "PEFT has another layout for these modules than this file"
        saved = spelling_of(names)
        loaded = spelling_of(name for name, _ in self._model.named_parameters())
        if saved.is_vision != loaded.is_vision or saved not in (loaded, TEXT_ONLY):
            return "PEFT expects other names for this model's modules than the adapter has"
        return None

    def encode(self, prompt: str, *, chat: bool) -> list[int]:
        if chat:
            with _explained("The chat template cannot be applied"):
                prompt = self._tokenizer.apply_chat_template(
                    [{"role": "user", "content": prompt}],
                    add_generation_prompt=True,
                    tokenize=False,
                )
        return list(self._tokenizer.encode(prompt, add_special_tokens=not chat))

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True))

    def tokens_of_text(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def token_of(self, spelling: str) -> int | None:
        """Return the id of the token with this spelling.

        Return None if several tokens share the spelling, as the fragments of a character do.
        """
        return self._spellings.get(spelling)

    @property
    def vocab(self) -> int:
        """Return the number of ids that the base model or the adapter has."""
        return max(self._rows, self._resized_to or 0)

    @property
    def _rows(self) -> int:
        return int(self._model.config.get_text_config().vocab_size)

    @torch.no_grad()
    def score(self, prompt: list[int], completion: list[int]) -> list[Score]:
        if not completion:
            return []
        prompt, completion = self._with_rows(prompt), self._with_rows(completion)
        tokens = torch.tensor([prompt + completion[:-1]], device=self._device)
        rows = self._model(tokens, logits_to_keep=len(completion)).logits[0, -len(completion) :]
        rows = rows.float().log_softmax(-1)
        chosen = rows[range(len(completion)), completion].tolist()
        return list(map(Score, chosen, rows.topk(TOP).values.tolist()))

    @torch.no_grad()
    def greedy(self, prompt: list[int], count: int) -> list[int]:
        tokens: list[int] = []
        cache = None
        ends = [self._tokenizer.eos_token_id, self._model.generation_config.eos_token_id]
        ends = [id for end in ends for id in (end if isinstance(end, list) else [end])]
        for _ in range(count):
            step = torch.tensor([tokens[-1:] or self._with_rows(prompt)], device=self._device)
            output = self._model(step, past_key_values=cache, use_cache=True, logits_to_keep=1)
            cache = output.past_key_values
            tokens.append(int(output.logits[0, -1].argmax()))
            if tokens[-1] in ends:
                break
        return tokens

    def mistaken_scales(self) -> dict[float, str]:
        """Return factors by which servers often get the scale wrong, each with its usual cause."""
        factors = dict.fromkeys((0.25, 0.5, 0.8, 1.25, 2.0, 4.0), "")
        if layers := self._lora_layers():
            scale, root = layers[0].scaling["default"], math.sqrt(layers[0].r["default"])
            factors |= {root: "use_rslora switched on", 1 / root: "use_rslora ignored"}
            if scale:
                factors |= {scale: "alpha/r applied twice", 1 / scale: "alpha/r left out"}
        return {factor: cause for factor, cause in factors.items() if not 0.9 < factor < 1.1}

    @contextmanager
    def scaled(self, factor: float) -> Iterator[None]:
        before = [(layer, layer.scaling["default"]) for layer in self._lora_layers()]
        for layer, scale in before:
            layer.scaling["default"] = scale * factor
        try:
            yield
        finally:
            for layer, scale in before:
                layer.scaling["default"] = scale

    def round_to_bfloat16(self) -> None:
        """Round the parameters to bfloat16, which cannot be undone.

        The rotary frequencies are buffers, so they stay in float32 as they do in servers.
        """
        for parameter in self._model.parameters():
            if parameter.dtype == torch.float32:
                parameter.data = parameter.data.bfloat16()

    def _with_rows(self, tokens: list[int]) -> list[int]:
        """Until `attach`, the model lacks the adapter's added tokens. Its last row stands in."""
        last = self._rows - 1
        return [min(token, last) for token in tokens]

    def _lora_layers(self) -> list[Any]:
        modules = self._model.modules()
        return [m for m in modules if hasattr(m, "lora_A") and "default" in m.scaling]

    @cached_property
    def _spellings(self) -> dict[str, int | None]:
        vocabulary: dict[str, int] = self._tokenizer.get_vocab()
        texts = self._tokenizer.batch_decode([[id] for id in vocabulary.values()])
        spellings: dict[str, int | None] = {}
        for (name, id), text in zip(vocabulary.items(), texts, strict=True):
            # Decoded alone, a SentencePiece token loses its leading space.
            text = name.replace("▁", " ") if name.startswith("▁") else text
            spellings[text] = None if text in spellings or "\ufffd" in text else id
        return spellings


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # These libraries have no error type of their own.
        raise LoraplexError(f"{failure}: {str(error)[:500]}") from None
