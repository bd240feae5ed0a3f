"""This module says what may name an adapter, and how `model` and `lora` choose one."""

from collections.abc import Container, Sequence

from app.errors import ApiError

MAX_NAME = 255


class UnusableAdapterError(ApiError):
    """The name exists, but its files cannot be served. The request's log line has the name."""

    def __init__(self, name: str, param: str, reason: str | None) -> None:
        message = f"Adapter {name!r} is unusable. {reason}"
        super().__init__(message, param=param, code="invalid_adapter")
        self.name = name


def name_problem(name: str, base_names: Sequence[str]) -> str | None:
    """Return why this cannot be an adapter's name, or None if it can."""
    if name in base_names:
        return "The base model has this name. Rename the adapter, or set --served-model-name."
    if "," in name:
        return "The name has a comma, which routers take for a list of adapters. Rename it."
    if not (0 < len(name) <= MAX_NAME and name.isprintable()):
        return f"A name is 1 to {MAX_NAME} printable characters. Rename the adapter."
    return None


def choose_adapter(
    model: str | None, lora: str | None, base_names: Sequence[str], known: Container[str]
) -> tuple[str | None, str]:
    """Return the adapter's name, or None for the base model, and the field that gave it."""
    if model is None or model in base_names:
        return lora, "lora"
    name = model if model in known else without_base(model, base_names)
    if lora is None or lora == name:
        return name, "model"
    if name not in known:
        raise not_found(name, "model")
    raise ApiError(
        f"The request names two adapters, {_shown(name)} in model and {_shown(lora)} in lora. "
        "Name one.",
        param="lora",
    )


def without_base(model: str, base_names: Sequence[str]) -> str:
    """Return the adapter's part of `BASE:ADAPTER`, and any other text as it is."""
    # A base name can itself hold a colon, as `llama` and `llama:8b` do, so the longest one counts.
    prefixes = [f"{name}:" for name in base_names if model.startswith(f"{name}:")]
    return model.removeprefix(max(prefixes, key=len, default=""))


def not_found(name: str, param: str, *, unloaded: bool = False) -> ApiError:
    message = (
        f"Adapter {_shown(name)} was unloaded. Load it again with /v1/load_lora_adapter."
        if unloaded
        else f"The model {_shown(name)} does not exist. GET /v1/models lists the served names."
    )
    return ApiError(message, status=404, param=param, code="model_not_found")


def _shown(name: str) -> str:
    return repr(name[:MAX_NAME])
