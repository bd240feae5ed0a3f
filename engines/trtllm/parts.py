"""This module bundles the parts of a started engine that its requests use."""

from dataclasses import dataclass

from adapters.errors import AdapterError
from adapters.identity import AdapterRef
from engines.protocol import Listener
from engines.trtllm.arguments import LlmArguments
from engines.trtllm.executor import Executor
from engines.trtllm.places import Places
from engines.trtllm.sampling import Translator
from engines.trtllm.stats import Meter
from engines.trtllm.store import AdapterStore


@dataclass(frozen=True)
class EngineParts:
    arguments: LlmArguments
    executor: Executor
    translator: Translator
    meter: Meter
    places: Places
    store: AdapterStore | None
    listener: Listener

    def store_for(self, adapter: AdapterRef) -> AdapterStore:
        if self.store is None:
            raise AdapterError(f"{adapter.name} cannot be served. {self.arguments.no_adapters}")
        return self.store
