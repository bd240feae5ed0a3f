"""What became of one prerequisite or one step."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Outcome:
    name: str
    status: Literal["ok", "not needed", "MISSING", "FAILED", "NOT RUN"]
    summary: str = ""
    details: tuple[str, ...] = ()

    @property
    def is_good(self):
        return self.status in ("ok", "not needed")
