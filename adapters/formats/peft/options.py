"""This module answers what a PEFT config says about each of the base model's modules."""

import math

from adapters.formats.peft.contents import Contents
from adapters.formats.peft.names import OLDER_VISION, TEXT_ONLY, VISION, Spelling
from adapters.sources.matching import NameList, PatternTable, match
from adapters.sources.peft_config import PeftConfig
from adapters.spec import GATE, GATE_UP, PROJECTION_NAMES, layer_of

_TIED_NAMES = ("embed_tokens", "lm_head")
"""PEFT applies `ensure_weight_tying` only if the config has one of these names, in any model."""


class Options:
    """The config is matched against names in `spelling`, or the model's own if that is None."""

    def __init__(self, config: PeftConfig, spelling: Spelling | None = None) -> None:
        self.config = config
        self._spelling = spelling
        self._targets = NameList(config.target_modules or [])
        self._parameters = NameList(config.target_parameters)
        self._excluded = NameList(config.exclude_modules)
        self._saved = NameList(config.modules_to_save)
        self._ranks = PatternTable(config.rank_pattern)
        self._alphas = PatternTable(config.alpha_pattern)

    def rank_of(self, module: str) -> int | None:
        return self._ranks.get(self._pattern_subject(module)) or self.config.r

    def own_alpha_of(self, module: str) -> float | None:
        return self._alphas.get(self._pattern_subject(module))

    def scale_of(self, module: str, rank: int) -> float:
        own = self.own_alpha_of(module)
        alpha = self.config.lora_alpha if own is None else own
        return alpha / (math.sqrt(rank) if self.config.use_rslora else rank)

    def saves(self, module: str) -> bool:
        """Return whether PEFT trains a full copy of this module, or of one that contains it."""
        parts = self.spelled(module).split(".") if self.config.modules_to_save else []
        return any(".".join(parts[: end + 1]) in self._saved for end in range(len(parts)))

    def targets(self, module: str, *, projection: bool) -> bool:
        """Return whether PEFT would give this module a low-rank update.

        A projection is any linear module but the head, which is what `all-linear` stands for.
        """
        name, targets = self.spelled(module), self.config.target_modules
        if name in self._excluded or self.saves(module):
            return False
        if f"{name}.weight" in self._parameters:
            return True
        if isinstance(targets, str) and targets.lower() == "all-linear":
            return projection and self._in_chosen_layer(name)
        if name not in self._targets:
            return False
        return (
            isinstance(targets, str) or name in self._targets.names or self._in_chosen_layer(name)
        )

    def targets_experts(self, name: str) -> bool:
        """`name` is a fused parameter, or a projection of one expert or of all.

        PEFT takes the name of an expert's projection in `target_modules` for the fused parameter.
        """
        if not self.config.names_targets or self.spelled(name) in self._parameters:
            return True
        module, _, own = name.rpartition(".")
        projection = GATE if own == GATE_UP else PROJECTION_NAMES[own]
        spellings = [one for one, meaning in PROJECTION_NAMES.items() if meaning == projection]
        return any(self.targets(f"{module}.{one}", projection=True) for one in spellings)

    def token_ids_of(self, module: str, *, embedding: bool) -> list[int] | None:
        indices = self.config.trainable_token_indices
        if isinstance(indices, list):
            return indices if indices and embedding else None
        name = self.spelled(module)
        return next((ids for end, ids in indices.items() if ids and name in NameList([end])), None)

    @property
    def ties_copies(self) -> bool:
        """If this is true and the model is tied, the embedding and the head share one copy."""
        return self.config.ensure_weight_tying and _has_tied_name(self.config.modules_to_save)

    @property
    def ties_low_rank(self) -> bool:
        """If this is true and the model is tied, the embedding and the head share one update."""
        if not self.config.ensure_weight_tying or self.ties_copies:
            return False
        if isinstance(targets := self.config.target_modules or [], str):
            return any(match(targets, name) for name in _TIED_NAMES)
        return _has_tied_name(targets)

    def spelled(self, module: str) -> str:
        return self._spelling.of(module) if self._spelling else module

    def _in_chosen_layer(self, name: str) -> bool:
        layers, patterns = self.config.layers_to_transform, self.config.layers_pattern
        if layers == []:
            return True
        layer = None if patterns else layer_of(name)
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            if found := match(rf"(?:.*?\.)??(?:{pattern})\.(?P<layer>\d{{1,9}})\..*", name):
                layer = int(found["layer"])
                break
        return layer in (layers if isinstance(layers, list) else [layers])

    def _pattern_subject(self, module: str) -> str:
        name = self.spelled(module)
        return f"{name}.weight" if f"{name}.weight" in self._parameters else name


def choose_options(config: PeftConfig, contents: Contents, model: Spelling) -> Options:
    """Read the config in the spelling that accounts for the most of the file's tensors.

    One spelling is used throughout, because a pattern that excludes modules in one spelling may
    exclude all of them in another.
    """
    if contents.spelling == model == TEXT_ONLY:
        return Options(config)

    def agreement(options: Options) -> tuple[int, int]:
        explained = alphas = 0
        for key, tensor in contents.unused.items():
            if key.role in ("a", "embedding_a"):
                explained += options.targets(key.module, projection=True)
                explained += tensor.shape[:1] == (options.rank_of(key.module),)
                alphas += options.own_alpha_of(key.module) is not None
            elif key.role in ("parameter", "copy"):
                explained += options.saves(key.module)
            elif key.role == "token_rows":
                explained += bool(options.token_ids_of(key.module, embedding=True))
        # PEFT loads keys in the model's own spelling as they are, and ignores an alpha pattern
        # that matches none of them.
        return explained, 0 if contents.spelling == model else alphas

    # None stands for the model's own names.
    spellings = [None if contents.spelling in (model, TEXT_ONLY) else contents.spelling, None]
    if contents.spelling.is_vision or model.is_vision:
        spellings = [contents.spelling, model, VISION, OLDER_VISION, TEXT_ONLY]
    return max((Options(config, spelling) for spelling in dict.fromkeys(spellings)), key=agreement)


def _has_tied_name(names: list[str]) -> bool:
    return any(name.rpartition(".")[2] in _TIED_NAMES for name in names)
