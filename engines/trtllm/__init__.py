"""The engine on TensorRT-LLM's async executor. Importing this loads neither it nor torch."""

from importlib.util import find_spec


def is_available() -> bool:
    """Whether TensorRT-LLM is installed and a GPU is visible."""
    if find_spec("tensorrt_llm") is None:
        return False
    import torch

    return torch.cuda.device_count() > 0
