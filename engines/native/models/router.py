"""A router is not a linear module: it calls `F.linear` with its weight, and then picks experts.

So the family's own code runs, and only that one call is sent to a function of ours.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Project = Callable[..., Tensor]
"""It takes the arguments of `F.linear`."""


def may_be_router(module: nn.Module) -> bool:
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    return weight is not None and weight.dim() == 2 and not isinstance(module, nn.Embedding)


def redirect_projection(module: nn.Module, project: Project) -> None:
    """Make `F.linear` call `project` while the module's forward pass runs."""
    forward = module.forward

    def redirected(*args: Any, **kwargs: Any) -> Any:
        with _Redirection(project):
            return forward(*args, **kwargs)

    module.forward = redirected


class _Redirection(TorchFunctionMode):
    def __init__(self, project: Project) -> None:
        super().__init__()
        self._project = project

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (self._project if func is F.linear else func)(*args, **kwargs or {})
