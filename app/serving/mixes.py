"""This module serves a request's weighted mix, which the registry knows only by its parts."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from adapters.errors import AdapterChangedError, AdapterError, AdapterUnavailableError
from adapters.identity import AdapterRef, MixPart, mix_of
from app.errors import ApiError
from app.generation.job import Mix
from app.serving.adapter_flags import blaming
from app.serving.registry import Registry


async def resolve_mix(
    model: str | None,
    mix: Mix,
    base_names: Sequence[str],
    resolve: Callable[[str], Awaitable[AdapterRef | None]],
) -> AdapterRef | None:
    """Return the mix of the versions that `resolve` gives."""
    if model is not None and model not in base_names:
        raise ApiError(
            f"With a mix in `lora`, `model` must be the base model, {base_names[0]!r}. List every "
            "adapter in `lora`.",
            param="model",
        )
    parts = [MixPart(ref, scale) for name, scale in mix if (ref := await resolve(name))]
    if len(parts) == 1 and parts[0].scale == 1:
        return parts[0].adapter
    return mix_of(parts)


def parts_of(adapter: AdapterRef) -> list[AdapterRef]:
    """Return the versions that a mix is made of. Any other adapter is its own single part."""
    return [part.adapter for part in adapter.parts] or [adapter]


@contextmanager
def using(registry: Registry, adapter: AdapterRef | None) -> Iterator[None]:
    """Count a request's use of an adapter, or of each part of a mix."""
    if adapter is None or not adapter.parts:
        with registry.using(adapter):
            yield
        return
    with ExitStack() as held:
        try:
            for part in parts_of(adapter):
                with blaming(f"Adapter {part.name!r} cannot be mixed"):
                    held.enter_context(registry.using(part))
            yield
        except (AdapterChangedError, AdapterUnavailableError):
            raise
        except AdapterError as error:
            # The registry would hold an `AdapterError` against parts that are sound on their own.
            raise ApiError(str(error), param="lora", code="invalid_adapter") from None
