"""This module finds the base model's module for each name in a PEFT file."""

from collections.abc import Collection, Iterable
from typing import NamedTuple, Protocol

from adapters.errors import AdapterError
from adapters.formats.peft import tinker
from adapters.formats.peft.keys import Key, bare, parse_key, unwrapped
from adapters.shape import HEAD, HEAD_NAMES
from adapters.sources.peft_config import MERGE
from adapters.spec import ModelSpec, layer_of

OTHER_MODEL = "Serve the base model that the adapter was trained on."


class Spelling(NamedTuple):
    """This is one of the ways in which transformers names the modules of a text model."""

    prefix: str
    head: str

    def of(self, module: str) -> str:
        name = bare(module)
        return self.head if name in HEAD_NAMES else self.prefix + name

    @property
    def is_vision(self) -> bool:
        return "language_model" in self.prefix


TEXT_ONLY = Spelling("model.", HEAD)
VISION = Spelling("model.language_model.", HEAD)
OLDER_VISION = Spelling("language_model.model.", f"language_model.{HEAD}")
OLDER_NEOX = Spelling("", HEAD_NAMES[1])


def spelling_of(names: Iterable[str]) -> Spelling:
    """Return the spelling that these tensors or modules use."""
    for name in map(unwrapped, names):
        if "language_model." in name.removesuffix(bare(name)):
            older = name.startswith((OLDER_VISION.prefix, OLDER_VISION.head))
            return OLDER_VISION if older else VISION
        if name.partition(".")[0] == OLDER_NEOX.head:
            return OLDER_NEOX
    return TEXT_ONLY


class Names(Protocol):
    spelling: Spelling
    """This is the spelling of the modules that `identify` returns."""

    def is_tower(self, name: str) -> bool:
        """Return whether the tensor belongs to a module that text never passes through."""

    def identify(self, name: str, label: str) -> Key:
        """Return what the tensor sets, or raise an error that starts with `label`."""


class FileNames:
    """Without the base model, the modules are named from the file's keys alone."""

    spelling = TEXT_ONLY

    def __init__(self, names: Collection[str]) -> None:
        inside = [
            name for name in names if "language_model" in name and spelling_of([name]).is_vision
        ]
        self._text_roots = {_root(name) for name in inside}
        # GPT-2 and some others keep their layers under another name than `model`.
        self._under_model = any(
            name.startswith(("model.", "language_model.", "layers."))
            for name in map(unwrapped, names)
        )

    def is_tower(self, name: str) -> bool:
        """In a vision checkpoint, only `language_model` and the head see text."""
        root = _root(name)
        return (
            bool(self._text_roots)
            and root not in (HEAD, tinker.HEAD)
            and root not in self._text_roots
        )

    def identify(self, name: str, label: str) -> Key:
        key = _parsed(name, label)
        if bare(key.module) == tinker.HEAD:
            return key._replace(module=HEAD)
        module = TEXT_ONLY.of(key.module) if self._under_model else bare(key.module)
        return key._replace(module=module)


class ModelNames:
    """A name stands for the model's module that has the same name apart from its prefix."""

    def __init__(self, spec: ModelSpec, names: Collection[str]) -> None:
        self._spec = spec
        self.spelling = spelling_of(spec.modules)
        self._modules = {self._bare(module): module for module in spec.modules}
        self._experts = {self._bare(module): module for module in spec.experts}
        if spec.head in HEAD_NAMES:
            self._modules |= dict.fromkeys((*HEAD_NAMES, tinker.HEAD), spec.head)
        self._fixed = {self._bare(parameter) for parameter in spec.fixed}
        self._towers = tuple(f"{self._bare(tower)}." for tower in spec.towers)
        self._text_roots = {_root(name) for name in (*spec.modules, *spec.fixed)}
        self._file = FileNames(names)

    def is_tower(self, name: str) -> bool:
        if self._towers:
            return f"{self._bare(unwrapped(name))}.".startswith(self._towers)
        # A text-only checkpoint lists no towers, but an adapter of its vision sibling shows them.
        return self._file.is_tower(name) and _root(name) not in self._text_roots

    def identify(self, name: str, label: str) -> Key:
        spec, key = self._spec, parse_key(name)
        if key and key.role in ("experts_a", "experts_b"):
            if experts := self._experts.get(self._bare(key.module)):
                return key._replace(module=experts)
        elif key and key.role in ("a", "b") and (whole := tinker.whole_of(self._bare(key.module))):
            if whole in self._modules:
                part = self._modules[whole].removesuffix("qkv") + key.module[-1]
                return key._replace(module=part)
        elif key:
            module = key.module
            if module not in spec.modules:
                module = self._modules.get(self._bare(module), "")
            if f"{module}.{key.parameter}" in spec.parameters:
                return key._replace(module=module)
        parameter = self._bare(f"{key.module}.{key.parameter}" if key else unwrapped(name))
        if parameter in self._fixed:
            raise AdapterError(
                f"{label} changes {parameter}. This {spec.model_type} model has that parameter, "
                f"but adapters of it are not served. {MERGE}"
            )
        layer = layer_of(_parsed(name, label).module)
        if layer is not None and layer >= spec.layers:
            raise AdapterError(
                f"{label} is for layer {layer}, but the model has {spec.layers} layers, "
                f"counted from 0. {OTHER_MODEL}"
            )
        known = ", ".join(dict.fromkeys(module.rpartition(".")[2] for module in spec.modules))
        raise AdapterError(
            f"{label} matches nothing in this {spec.model_type} model, which has {known}. "
            + OTHER_MODEL
        )

    def _bare(self, name: str) -> str:
        if self._spec.experts:  # transformers 4 has this name for Mixtral's `mlp`.
            name = name.replace(".block_sparse_moe.", ".mlp.")
        return bare(name).removeprefix(f"{self._spec.base_prefix}.")


def _parsed(name: str, label: str) -> Key:
    key = parse_key(name)
    if not key or "lora" in key.module.lower():
        raise AdapterError(
            f"{label} is not a name that PEFT gives to LoRA weights, such as "
            "'….q_proj.lora_A.weight'. Export the adapter in PEFT's format."
        )
    return key


def _root(name: str) -> str:
    return bare(unwrapped(name)).partition(".")[0]
