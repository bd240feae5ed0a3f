"""Log-probabilities that are computed on the device and read later."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from engines.native.execution.transfer import download, upload
from engines.protocol import LOWEST_LOGPROB, Logprobs


def log_softmax(logits: Tensor) -> Tensor:
    # Padding aligns all rows alike, so a row is summed in one order wherever it is in the batch.
    vocab = logits.shape[1]
    padded = F.pad(logits, (0, -vocab % 16), value=-torch.inf) if vocab % 16 else logits
    return padded.log_softmax(dim=1)[:, :vocab]


@dataclass(frozen=True)
class PendingLogprobs:
    """Log-probabilities whose copy to the host may not have finished."""

    values: Tensor  # [rows, 1 + alternatives]: the chosen token's, then the best
    ids: Tensor  # [rows, alternatives]
    ranks: Tensor | None  # [rows]: the chosen token's, as whole floats

    @classmethod
    def take(
        cls,
        logprobs: Tensor,
        chosen: Tensor,
        alternatives: int,
        unknown: Tensor,
        *,
        ranked: bool = False,
    ) -> Self:
        """Start copying the chosen tokens' values and the best alternatives to the host.

        This overwrites `logprobs`, so that ids without a token are never among the alternatives.
        """
        own = logprobs.gather(1, chosen.clamp(min=0)[:, None])
        logprobs.index_fill_(1, unknown, -torch.inf)
        best, ids = logprobs.topk(min(alternatives, logprobs.shape[1] - len(unknown)))
        values = torch.cat([own, best], dim=1).nan_to_num_(LOWEST_LOGPROB, neginf=LOWEST_LOGPROB)
        # Comparing in place needs no second matrix, and float32 counts exactly up to 2**24.
        ranks = download(logprobs.gt_(own).sum(dim=1) + 1) if ranked else None
        return cls(download(values), download(ids), ranks)

    def read(self, alternatives: list[int]) -> list[Logprobs]:
        """Return each row's entry, with as many alternatives as that row asked for."""
        ranks = [None] * len(alternatives) if self.ranks is None else self.ranks.int().tolist()
        rows = zip(self.values.tolist(), self.ids.tolist(), alternatives, ranks, strict=True)
        return [
            Logprobs(own, _possible(ids[:count], best), rank)
            for (own, *best), ids, count, rank in rows
        ]


def _possible(ids: list[int], values: list[float]) -> list[tuple[int, float]]:
    """Pair the alternatives with their values, and leave out those that cannot be drawn.

    Those all tie, so which of them are listed is arbitrary. They may even be ids without a token.
    """
    top = list(zip(ids, values, strict=False))
    while top and top[-1][1] == LOWEST_LOGPROB:
        top.pop()
    return top


@dataclass(frozen=True)
class PendingListedLogprobs:
    """The values of each request's `logprob_token_ids`, whose copy may not have finished."""

    token_ids: dict[int, tuple[int, ...]]
    """These are the listed ids, by row."""
    values: Tensor  # one for each of those ids, row after row

    @classmethod
    def take(cls, logprobs: Tensor, token_ids: dict[int, tuple[int, ...]]) -> Self:
        rows = [row for row, tokens in token_ids.items() for _ in tokens]
        columns = [token for tokens in token_ids.values() for token in tokens]
        values = logprobs[upload(logprobs.device, rows, columns)]
        return cls(token_ids, download(values.nan_to_num_(LOWEST_LOGPROB, neginf=LOWEST_LOGPROB)))

    def add_to(self, entries: list[Logprobs]) -> None:
        """Make the listed tokens the alternatives of their rows' entries, best first."""
        values = iter(self.values.tolist())
        for row, tokens in self.token_ids.items():
            top = sorted(((token, next(values)) for token in tokens), key=lambda pair: -pair[1])
            entries[row] = Logprobs(entries[row].logprob, top)
