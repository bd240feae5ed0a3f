"""This module declares each setting of `loraplex serve`. The flags are built from it."""

import json
import logging
import os
import re
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from adapters.errors import LoraplexError
from adapters.sources.stores.url import checked_url, is_url

ENV_PREFIX = "LORAPLEX_"
VLLM_KEY_VARIABLE = "VLLM_API_KEY"
"""This is read however the server is started. Ignoring it would leave a moved server open."""
_EXAMPLE_OBJECTS = {
    "hf_overrides": '{"max_position_embeddings": 8192}',
    "default_chat_template_kwargs": '{"enable_thinking": false}',
    "override_generation_config": '{"temperature": 0.6}',
}

log = logging.getLogger("loraplex")


def _parse_size(value: object) -> int:
    if isinstance(value, str):
        # Kubernetes writes 8Gi for 8GiB.
        value = re.sub(r"i$", "iB", value.strip())
    try:
        return int(TypeAdapter(ByteSize).validate_python(value))
    except ValidationError:
        raise ValueError(f"{value!r} is not a size such as 8GiB or 512MB") from None


Size = Annotated[int, BeforeValidator(_parse_size)]


def parse_count(text: str) -> int:
    """Parse a count as vLLM does: `32k` is 32,000, and `32K` is 32,768."""
    text = text.strip()
    if match := re.fullmatch(r"(\d+)([KMGT])", text):
        return int(int(match[1]) * 1024 ** ("KMGT".index(match[2]) + 1))
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgt])", text):
        return int(Decimal(match[1]) * 1000 ** ("kmgt".index(match[2]) + 1))
    try:
        return TypeAdapter(int).validate_python(text)
    except ValidationError:
        raise ValueError(f"{text!r} is not a count such as 4096, 32k or 32K") from None


def one_or_several(value: str | list[str] | None) -> list[str]:
    """Return the items of a setting that was released with one value and now takes several.

    Text is one item, even with commas or spaces in it, unless it is a JSON array of strings.
    """
    if value is None:
        return []
    if isinstance(value, list):
        return value
    try:
        return TypeAdapter(list[str]).validate_json(value)
    except ValidationError:
        return [value]


def _flag(default: Any, group: str, metavar: str | None, text: str, **checks: Any) -> Any:
    extra: dict[str, Any] = {"group": group, "metavar": metavar}
    return Field(default, description=text, json_schema_extra=extra, **checks)


class Settings(BaseSettings):
    """An argument overrides its `LORAPLEX_*` variable. None leaves the choice to the engine."""

    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX,
        env_ignore_empty=True,
        enable_decoding=False,
        allow_inf_nan=False,
        frozen=True,
        # A value that is refused may be a key, or a URL that holds one.
        hide_input_in_errors=True,
    )

    model: str = Field(min_length=1, description="A Hugging Face model id, or a folder.")
    served_model_name: str | list[str] | None = _flag(
        None, "Model", "NAME...", "The base model's names in requests. Default: MODEL as typed."
    )
    revision: str | None = _flag(
        None, "Model", "REVISION", "A branch, tag or commit of a Hub model.", min_length=1
    )
    tokenizer: str | None = _flag(
        None, "Model", "SOURCE", "Take the tokenizer from this folder or Hub id.", min_length=1
    )
    chat_template: str | None = _flag(
        None, "Model", "FILE", "A Jinja file, or its text, for the base model.", min_length=1
    )
    hf_overrides: dict[str, Any] = _flag(
        {}, "Model", "JSON", "An object whose values replace those in config.json."
    )
    engine: Literal["auto", "trtllm", "native"] = _flag(
        "auto", "Model", None, "auto takes TensorRT-LLM if that is installed and can serve."
    )
    model_impl: Literal["auto", "fused", "transformers"] = _flag(
        "auto", "Model", None, "The native engine's decoder. auto is fused where there is one."
    )
    device: Literal["auto", "cuda", "cpu"] = _flag(
        "auto", "Model", None, "auto takes a GPU if one is visible."
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = _flag(
        "auto", "Model", None, "auto takes the checkpoint's on a GPU, and mostly float32 on a CPU."
    )
    quantization: Literal["fp8", "nf4"] | None = _flag(
        None, "Model", None, "Quantise a 16-bit checkpoint while loading it."
    )
    kv_cache_dtype: Literal["auto", "fp8"] = _flag(
        "auto", "Model", None, "auto is --dtype. With fp8 the KV cache holds twice the tokens."
    )
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = _flag(
        "raw_logprobs",
        "Model",
        None,
        "Log-probabilities before, or after, temperature and filters.",
    )
    trust_remote_code: bool = _flag(
        False, "Model", None, "Run code that ships with the tokenizer or a TensorRT-LLM model."
    )
    deterministic: bool | None = _flag(
        None, "Model", None, "Bit-equal results whatever shares the batch. On wherever possible."
    )

    reasoning_parser: str | None = _flag(
        None, "Chat", "auto|NAME", "Return a model's thinking apart from its answer."
    )
    tool_call_parser: str = _flag(
        "auto", "Chat", "auto|NAME", "The format of tool calls. auto finds it from the template."
    )
    default_chat_template_kwargs: dict[str, Any] = _flag(
        {}, "Chat", "JSON", "Template variables, which a request's own replace."
    )

    generation_config: str = _flag(
        "vllm",
        "Request defaults",
        "auto|vllm|DIR",
        "auto takes unset sampling fields from generation_config.json; vllm keeps OpenAI's.",
        min_length=1,
    )
    override_generation_config: dict[str, Any] = _flag(
        {}, "Request defaults", "JSON", "An object whose values replace those defaults."
    )
    return_tokens_as_token_ids: bool = _flag(
        False, "Request defaults", None, "Log-probabilities name their tokens as token_id:ID."
    )

    adapters: list[Path | str] = _flag(
        [], "Adapters", "DIR|URL", "Serve and watch what is in DIR, or under s3://, gs:// or az://."
    )
    adapter: list[str] = _flag(
        [], "Adapters", "NAME=PATH", "Serve one folder or Hub id, checked at start."
    )
    pin: list[str] = _flag([], "Adapters", "NAME", "Load this adapter at start; never evict it.")
    upload_dir: Path | None = _flag(
        None, "Adapters", "DIR", "Take uploads of adapters, and keep them in this folder."
    )
    max_upload_size: Size = _flag(
        "8GiB", "Adapters", "SIZE", "Most bytes in the files of one upload.", gt=0
    )
    adapter_memory: Size | None = _flag(
        None, "Adapters", "SIZE", "Budget for adapters on the device, such as 8GiB.", gt=0
    )
    adapter_host_memory: Size | None = _flag(
        None, "Adapters", "SIZE", "Budget for adapters in host memory.", ge=0
    )
    adapter_disk_cache: Size = _flag(
        "20GiB", "Adapters", "SIZE", "Budget for local copies of object stores' adapters.", gt=0
    )
    max_loras: int | None = _flag(
        None, "Adapters", "N", "Most adapters on the device. Default: all that fit.", gt=0
    )
    adapter_read_timeout: float = _flag(
        60.0, "Adapters", "SECONDS", "A read that takes longer is a 503 for its requests.", gt=0
    )
    allow_runtime_lora_updating: bool = _flag(
        False, "Adapters", None, "Loading and unloading over HTTP need no admin key."
    )

    max_model_len: int | None = _flag(
        None, "Batching", "N|auto", "Most tokens in a prompt and its completion, such as 32K.", gt=1
    )
    max_num_seqs: int | None = _flag(
        None, "Batching", "N", "Most sequences in one forward pass.", gt=0
    )
    max_num_batched_tokens: int | None = _flag(
        None, "Batching", "N", "Most tokens in one forward pass.", gt=0
    )
    gpu_memory_utilization: float = _flag(
        0.9, "Batching", "SHARE", "The share of the GPU's memory to use.", gt=0, le=1
    )
    kv_cache_memory: Size | None = _flag(
        None, "Batching", "SIZE", "Size of the KV cache. Default: from the free memory.", gt=0
    )
    max_queue: int = _flag(
        2048, "Batching", "N", "Most requests that wait for the engine; more get 429.", gt=0
    )
    max_queue_per_adapter: int | None = _flag(
        None, "Batching", "N", "The same for one adapter. Default: half of --max-queue.", gt=0
    )

    tensor_parallel_size: int = _flag(1, "TensorRT-LLM", "N", "GPUs that share each layer.", gt=0)
    pipeline_parallel_size: int = _flag(1, "TensorRT-LLM", "N", "Pipeline stages.", gt=0)
    engine_option: list[str] = _flag(
        [], "TensorRT-LLM", "KEY=VALUE", "An argument of its LLM class; VALUE is JSON or text."
    )

    host: str = _flag("127.0.0.1", "Server", "ADDRESS", "0.0.0.0 listens on every interface.")
    port: int = _flag(8000, "Server", "PORT", "0 takes any free port.", ge=0, le=65535)
    ssl_certfile: Path | None = _flag(
        None, "Server", "FILE", "Serve HTTPS with this certificate, in PEM."
    )
    ssl_keyfile: Path | None = _flag(
        None, "Server", "FILE", "The certificate's key, if it is in a file of its own."
    )
    api_key: str | list[str] | None = _flag(
        None, "Server", "KEY...", "Bearer keys for everything but health checks.", repr=False
    )
    admin_key: str | None = _flag(
        None, "Server", "KEY", "Bearer key that enables loading and unloading.", repr=False
    )
    tenants: Path | None = _flag(
        None, "Server", "FILE", "A TOML file of tenants: their keys, adapters, shares and limits."
    )
    public_metrics: bool = _flag(False, "Server", None, "/metrics and /metrics/router need no key.")
    public_router_metrics: bool = _flag(
        False, "Server", None, "Only /metrics/router, for inference routers, needs no key."
    )
    allowed_origins: list[str] = _flag(
        [], "Server", "ORIGIN", "Let this site's pages call the server; * for any."
    )
    drain_delay: float = _flag(
        2.0, "Server", "SECONDS", "How long new requests are accepted after SIGTERM.", ge=0
    )
    drain_timeout: float = _flag(
        60.0, "Server", "SECONDS", "How long running requests then have to finish.", ge=0
    )
    stall_timeout: float = _flag(
        120.0, "Server", "SECONDS", "An engine with work and no progress is then dead.", gt=0
    )
    keep_alive: int = _flag(
        650, "Server", "SECONDS", "How long an idle connection stays open.", gt=0
    )
    log_format: Literal["text", "json"] = _flag(
        "text", "Server", None, "json writes one object a line."
    )
    log_level: Literal["debug", "info", "warning", "error"] = _flag(
        "info", "Server", None, "debug also logs health checks and scrapes."
    )
    log_requests: bool = _flag(True, "Server", None, "Log one line for each request.")

    @classmethod
    def from_flags(cls, **flags: Any) -> Self:
        """Build settings from the given flags. An error names the flag or variable at fault."""
        try:
            return cls(**flags)
        except ValidationError as error:
            faults = []
            for fault in error.errors():
                field = str(fault["loc"][0])
                if field == "model":
                    faults.append("name a model: loraplex serve MODEL")
                    continue
                source = flag_name(field) if field in flags else _variable_in_use(field)
                faults.append(f"{source}: {fault['msg'].removeprefix('Value error, ')}")
            raise LoraplexError("; ".join(faults)) from None

    @property
    def base_names(self) -> list[str]:
        """Return the names to which the base model answers. Replies and metrics use the first."""
        names = self.served_model_name or self.model
        return [names] if isinstance(names, str) else names

    @property
    def api_keys(self) -> list[str]:
        """Return every valid API key. `api_key` is text if there is one, and a list if more."""
        return [self.api_key] if isinstance(self.api_key, str) else self.api_key or []

    @property
    def adapter_folders(self) -> list[Path]:
        return [source for source in self.adapters if isinstance(source, Path)]

    @property
    def adapter_stores(self) -> list[str]:
        """Return the URLs of the object stores in `adapters`. Everything else there is a `Path`."""
        return [source for source in self.adapters if isinstance(source, str)]

    @property
    def loads_from_anywhere(self) -> bool:
        """Return whether the load route takes any folder or Hub id, as vLLM's does."""
        return self.allow_runtime_lora_updating and not self.adapters

    @property
    def engine_options(self) -> dict[str, Any]:
        """Return the `--engine-option` pairs. A value is parsed as JSON if it can be."""
        options: dict[str, Any] = {}
        for option in self.engine_option:
            key, _, options[key] = option.partition("=")
            with suppress(ValueError):
                options[key] = json.loads(options[key])
        return options

    @model_validator(mode="before")
    @classmethod
    def _fall_back_on_vllms_key(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("api_key") is None and (key := os.environ.get(VLLM_KEY_VARIABLE)):
            return given | {"api_key": [key]}
        return given

    @field_validator(
        "adapters", "adapter", "pin", "engine_option", "allowed_origins", mode="before"
    )
    @classmethod
    def _split_variable(cls, value: object) -> object:
        """Split a variable's list, which is `a,b`, or a JSON array if an item has a comma."""
        if not isinstance(value, str):
            return value
        if value.lstrip().startswith("["):
            return json.loads(value)
        return [item.strip() for item in value.split(",") if item.strip()]

    @field_validator(*_EXAMPLE_OBJECTS, mode="before")
    @classmethod
    def _parse_object(cls, value: object, info: ValidationInfo) -> object:
        """Parse JSON text. Ray's config files give the object itself."""
        remedy = f"give a JSON object, such as {_EXAMPLE_OBJECTS[str(info.field_name)]}"
        if isinstance(value, str):
            try:
                value = json.loads(value)
            except ValueError as error:
                raise ValueError(f"this is not JSON ({error}); {remedy}") from None
        if not isinstance(value, dict):
            raise ValueError(remedy)
        return value

    @field_validator("adapters")
    @classmethod
    def _tell_urls_from_folders(cls, sources: list[Path | str]) -> list[Path | str]:
        return [checked_url(str(one)) if is_url(str(one)) else Path(one) for one in sources]

    @field_validator("adapter", "engine_option")
    @classmethod
    def _check_pairs(cls, pairs: list[str]) -> list[str]:
        for pair in pairs:
            if not all(pair.partition("=")):
                raise ValueError(f"{pair!r} needs a name, then '=', then a value")
        return pairs

    @field_validator("max_model_len", "max_num_batched_tokens", mode="before")
    @classmethod
    def _parse_token_count(cls, value: object, info: ValidationInfo) -> object:
        # The engines' own choice is already the longest context that fits.
        if info.field_name == "max_model_len" and value in ("auto", "-1", -1):
            return None
        return parse_count(value) if isinstance(value, str) else value

    @field_validator("served_model_name")
    @classmethod
    def _check_names(cls, value: str | list[str] | None) -> str | list[str] | None:
        if value is None:
            return None
        names = list(dict.fromkeys(one_or_several(value)))
        if not names or not all(names):
            raise ValueError("a name cannot be empty")
        return names[0] if len(names) == 1 else names

    @field_validator("allowed_origins")
    @classmethod
    def _check_origins(cls, values: list[str]) -> list[str]:
        # vLLM's flag takes all the origins as one JSON array.
        return [_checked_origin(origin) for value in values for origin in one_or_several(value)]

    @field_validator("api_key")
    @classmethod
    def _check_api_keys(cls, value: str | list[str] | None) -> str | list[str] | None:
        if value is None:
            return None
        keys = [_checked_key(key) for key in one_or_several(value)]
        if not keys:
            raise ValueError("the list is empty; give at least one key")
        return keys[0] if len(keys) == 1 else keys

    @field_validator("admin_key")
    @classmethod
    def _check_admin_key(cls, key: str | None) -> str | None:
        return None if key is None else _checked_key(key)

    @field_validator("port", mode="before")
    @classmethod
    def _ignore_service_link(cls, value: object) -> object:
        if isinstance(value, str) and value.startswith("tcp://"):
            log.warning(
                "Ignoring LORAPLEX_PORT=%s, which Kubernetes sets for a Service named loraplex",
                value,
            )
            return cls.model_fields["port"].default
        return value


def _checked_key(key: str) -> str:
    # A key read from a file usually ends with a newline, which no header can carry.
    key = key.strip()
    if not re.fullmatch(r"[ -~]+", key):
        raise ValueError("a key is one or more printable ASCII characters")
    return key


def _checked_origin(text: str) -> str:
    """Return an origin as a browser writes it, since the two are compared letter by letter."""
    origin = text.strip().lower().removesuffix("/")
    # A page that was opened from a file has the origin `null`.
    if origin not in ("*", "null") and not re.fullmatch(
        r"[a-z][a-z0-9+.-]*://[^\s/*,?#@]+", origin
    ):
        raise ValueError(
            f"{text!r} is not an origin; give a scheme and a host, such as "
            "https://example.com or http://localhost:3000, or * for any"
        )
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _variable_in_use(field: str) -> str:
    if field == "api_key" and not os.environ.get(variable_name(field)):
        return VLLM_KEY_VARIABLE
    return variable_name(field)


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def variable_name(field: str) -> str:
    return ENV_PREFIX + field.upper()
