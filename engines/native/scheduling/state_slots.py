"""Where the rows of one sequence find their recurrent state in a pass, and where they leave it."""

from msgspec import Struct

NO_SLOT = -1


class StateSlots(Struct, frozen=True):
    source: int
    """The state before the first row. At position 0 it is `NO_SLOT`, which stands for zeros."""
    target: int
    """The state after the last row goes here. No other sequence of the pass reads this slot."""
    snapshot: int = NO_SLOT
    snapshot_rows: int = 0
    """The state after this many rows also goes to `snapshot`, if there is one."""
