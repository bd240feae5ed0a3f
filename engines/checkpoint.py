"""This module resolves MODEL and --tokenizer, each a folder or a Hub id, to local folders.

A Hub model arrives in two stages, so that it can be refused before its weights are downloaded.
Every function here blocks.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from adapters.sources.hub_snapshot import HubError, NoSuchRevisionError, Snapshot, get_snapshot
from engines.overrides import apply_overrides
from engines.protocol import StartupError

RECIPE = "recipe.yaml"
"""llm-compressor records in this file how it made a checkpoint."""

# transformers reads config.json to learn the tokenizer's class.
_TOKENIZER = [
    "config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]
_VOCABULARIES = ["tokenizer.json", "vocab.*", "*.model", "*.tiktoken"]
_CONFIGS = ["generation_config.json", "*quant*.json", RECIPE]
_SAFETENSORS = ["*.safetensors", "*.safetensors.index.json"]
_PICKLES = ["pytorch_model*.bin", "pytorch_model.bin.index.json"]
# Repositories often hold the same weights again, in subfolders or in Mistral's own layout.
_COPIES = ["*/*", "consolidated*"]
# A pattern's `*` also matches a slash, so these keep the small files of subfolders out.
_NESTED = ["*/*.json", "*/*.txt", "*/*.model", "*/*.tiktoken", "*/*.py", "tokenizer*/*"]
_OTHER_FORMATS = {".gguf": "GGUF", ".onnx": "ONNX", ".msgpack": "Flax", ".h5": "TensorFlow"}


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder has its config and tokenizer, but may still lack the weights."""

    folder: Path
    pending: str | None = None
    """This is the Hub id from which the weights have yet to be downloaded."""

    def fetch_weights(self) -> None:
        """Download the weights into `folder`, from the commit that supplied the config."""
        if self.pending is None:
            return
        for patterns in (_SAFETENSORS, _PICKLES):
            # The Hub's cache names each snapshot after its commit.
            _download(self.pending, "model", self.folder.name, patterns, _COPIES, _has_model)
            if any(_is_weights(file.name) for file in self.folder.iterdir()):
                return
        raise _no_weights(self.pending, [])


def open_checkpoint(
    model: str, *, trust_remote_code: bool = False, revision: str | None = None
) -> Checkpoint:
    """Return the model's checkpoint. For a Hub id, download all that serving reads but weights."""
    folder, pending = Path(model).expanduser(), None
    if folder.is_file():
        raise StartupError(f"{model} is a file. Give the folder that holds config.json.")
    if folder.is_dir():
        if revision is not None:
            raise StartupError(
                f"--revision chooses a version of a Hub model, but {model} is a local folder. "
                "Leave --revision out."
            )
        files = [file.name for file in folder.iterdir()]
    elif _is_path(model):
        raise StartupError(f"The model folder {model} does not exist.")
    else:
        code = ["*.py"] if trust_remote_code else []
        patterns = [*_TOKENIZER, *_CONFIGS, *code]
        snapshot = _download(model, "model", revision, patterns, _NESTED, _has_model)
        folder, files = snapshot.folder, list(snapshot.listing)
        pending = None if _has_all_weights(folder) else model
    if _other_formats(files) and not any(map(_is_weights, files)):
        raise _no_weights(model, files)
    if not (folder / "config.json").is_file():
        raise StartupError(
            f"{model} has no config.json, so it is not a model. If it is an adapter, serve its "
            f"base model and add --adapter NAME={model}."
        )
    return Checkpoint(folder.absolute(), pending)


def resolve_checkpoint(
    model: str, *, trust_remote_code: bool = False, revision: str | None = None
) -> Path:
    """Return the model's complete folder. For a Hub id, download the files that serving reads."""
    checkpoint = open_checkpoint(model, trust_remote_code=trust_remote_code, revision=revision)
    checkpoint.fetch_weights()
    return checkpoint.folder


def resolve_tokenizer(source: str, *, trust_remote_code: bool = False) -> Path:
    """Return the folder that --tokenizer names. For a Hub id, download the tokenizer's files."""
    folder = Path(source).expanduser()
    if folder.is_file():
        raise StartupError(f"--tokenizer {source} is a file. Give the folder that holds it.")
    if folder.is_dir():
        return folder.absolute()
    if _is_path(source):
        raise StartupError(f"--tokenizer {source} does not exist. Give a folder or a Hub id.")
    code = ["*.py"] if trust_remote_code else []
    return _download(source, "tokenizer", None, [*_TOKENIZER, *code], _NESTED, _has_tokens).folder


def resolve_config(model: str) -> Path:
    """Return the path that has the model's config. For a Hub id, download only that file."""
    if (path := Path(model).expanduser()).exists():
        return path
    if _is_path(model):
        raise StartupError(f"The model folder {model} does not exist.")
    return _download(model, "model", None, ["config.json"], [], _has_config).folder


def decoder_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the text decoder's settings from config.json, with `vocab_size` if it can be known."""
    # Multimodal checkpoints and prebuilt TensorRT engines nest the decoder's config.
    decoder = {**config, **(config.get("text_config") or config.get("pretrained_config") or {})}
    if not decoder.get("vocab_size"):
        from transformers import AutoConfig

        # Gemma 3 leaves out each value that equals its default. transformers raises errors of
        # many types for a config that it does not know, and the engine reports those.
        with suppress(Exception):
            decoder["vocab_size"] = AutoConfig.for_model(**config).get_text_config().vocab_size
    return decoder


def read_quantization(folder: Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return what a checkpoint's configs say about its quantisation. It is empty if there is none.

    A file that cannot be read counts as empty, because the engine reports it when it loads.
    """
    config = apply_overrides(_read_object(folder / "config.json"), overrides or {})
    places = [
        (config, "quantization_config"),
        (config.get("text_config"), "quantization_config"),
        # A prebuilt TensorRT engine and ModelOpt each have a place of their own.
        (config.get("pretrained_config"), "quantization"),
        (_read_object(folder / "hf_quant_config.json"), "quantization"),
    ]
    for parent, key in places:
        if isinstance(parent, dict) and isinstance(found := parent.get(key), dict) and found:
            return found
    return {}


def _read_object(file: Path) -> dict[str, Any]:
    try:
        value = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def _is_path(source: str) -> bool:
    return source.startswith(("/", ".", "~")) or source.count("/") > 1


def _is_weights(name: str) -> bool:
    """Return whether a repository's file holds weights that an engine can load."""
    if "/" in name or name.startswith(("consolidated", "adapter_model")):
        return False
    is_pickle = name.startswith("pytorch_model") and name.endswith(".bin")
    return is_pickle or name.endswith((".safetensors", ".engine"))


def _has_config(folder: Path) -> bool:
    return (folder / "config.json").is_file()


def _has_tokens(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARIES)


def _has_model(folder: Path) -> bool:
    """Return whether a cached snapshot can be served while the Hub cannot be asked."""
    if any(folder.glob("*.index.json")):
        return _has_config(folder) and _has_all_weights(folder)
    return _has_config(folder) and any(_is_weights(file.name) for file in folder.iterdir())


def _has_all_weights(folder: Path) -> bool:
    """Return whether a snapshot's weights are known to be complete, so that none need fetching."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return True
        with suppress(OSError, ValueError, KeyError):
            shards = json.loads((folder / f"{name}.index.json").read_bytes())["weight_map"]
            return all((folder / shard).is_file() for shard in set(shards.values()))
    return False


def _other_formats(files: Iterable[str]) -> list[str]:
    suffixes = {Path(file).suffix for file in files}
    return [name for suffix, name in _OTHER_FORMATS.items() if suffix in suffixes]


def _no_weights(model: str, files: list[str]) -> StartupError:
    formats = " and ".join(_other_formats(files))
    problem = f"has only {formats} weights" if formats else "has no weights that can be served"
    return StartupError(
        f"{model} {problem}. Serve a copy of the model that has model.safetensors or "
        "pytorch_model.bin, or shards of them. The model card usually names the original."
    )


def _download(
    repo: str,
    noun: str,
    revision: str | None,
    patterns: list[str],
    ignored: list[str],
    is_usable: Callable[[Path], bool],
) -> Snapshot:
    try:
        return get_snapshot(repo, revision, patterns, ignored, noun=noun, is_usable=is_usable)
    except NoSuchRevisionError:
        problem = f"it has no branch, tag or commit {revision!r}. Check --revision."
    except HubError as error:
        problem = str(error)
    raise StartupError(f"Cannot get the {noun} {repo}: {problem}")
