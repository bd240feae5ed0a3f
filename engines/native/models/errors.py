"""The error for a model that the native engine cannot serve."""

from engines.protocol import StartupError

_TRY_ELSEWHERE = "Serve a family that docs/models.md lists, or try --engine trtllm."


class UnsupportedModelError(StartupError):
    def __init__(self, model_type: object, reason: str, remedy: str = _TRY_ELSEWHERE) -> None:
        super().__init__(
            f"The native engine cannot serve this model (model_type={model_type!r}): "
            f"{reason}. {remedy}"
        )


def summarize(error: Exception) -> str:
    """Shorten an error from transformers or a family's code to part of a one-line message."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300].rstrip('.')}"
