"""These checks of an adapter's files need the server's tokenizer and engine, but no weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from adapters.errors import AdapterError
from adapters.identity import AdapterRef
from adapters.sources.precheck import check_files
from adapters.tokens import AddedTokens
from app.generation.own_tokenizer import read_added_tokens
from app.generation.tokenizer import Tokenizer
from app.serving.names import name_problem
from engines.protocol import Engine


@dataclass(frozen=True)
class FileChecks:
    base_names: Sequence[str]
    tokenizer: Tokenizer
    engine: Engine

    def run(self, ref: AdapterRef, *, thorough: bool) -> AddedTokens | None:
        """Raise an `AdapterError` for unusable files. This call blocks.

        A `thorough` check also reads the tokenizer's files, and returns the tokens that they add.
        """
        if problem := name_problem(ref.name, self.base_names):
            raise AdapterError(problem)
        check_files(Path(ref.path))
        added = read_added_tokens(Path(ref.path), self.tokenizer) if thorough else None
        if added and "added_tokens" not in self.engine.info.opted_in:
            raise AdapterError(
                f"Its tokenizer has added tokens, which the engine ({self.engine.info.name}) does "
                "not serve. Use --engine native, or merge the adapter into the model."
            )
        return added
