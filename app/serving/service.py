"""This module gathers the parts of a running server."""

from dataclasses import dataclass
from functools import partial

from adapters.identity import AdapterRef
from app.generation.own_tokenizer import own_tokenizer
from app.generation.threads import offload
from app.generation.tokenizer import Tokenizer
from app.observability.metrics import Metrics
from app.sandbox.client import Sandbox
from app.serving.admission import Admission
from app.serving.keyring import Keyring
from app.serving.lifecycle import Lifecycle
from app.serving.registry import Registry
from app.serving.request_defaults import RequestDefaults
from app.serving.uploads import Uploads
from app.settings import Settings
from engines.protocol import Engine


@dataclass(frozen=True)
class Service:
    """`Server.start` returns this, and routes reach the server's parts through it."""

    settings: Settings
    engine: Engine
    tokenizer: Tokenizer
    registry: Registry
    admission: Admission
    metrics: Metrics
    lifecycle: Lifecycle
    version: str
    sandbox: Sandbox
    request_defaults: RequestDefaults
    keyring: Keyring
    uploads: Uploads | None
    """This is None without `--upload-dir`."""

    async def tokenizer_for(self, adapter: AdapterRef | None) -> Tokenizer:
        """Return the adapter's own tokenizer if it adds tokens, and else the model's."""
        if adapter is None or adapter.added_tokens is None:
            return self.tokenizer
        return await offload(partial(own_tokenizer, self.tokenizer, adapter.added_tokens))

    @property
    def catalog(self) -> Registry:
        """Return `registry`. This read-only alias is the name under which it was released."""
        return self.registry

    @property
    def traffic(self) -> Admission:
        """Return `admission`. This read-only alias is the name under which it was released."""
        return self.admission
