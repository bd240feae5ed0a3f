"""Groups of layers that page their KV separately, so that sliding windows can give pages back.

All groups take pages of one size from one pool. A sequence's page table has an entry for each group
at each of its pages, at `index * groups + group`.
"""

Windows = tuple[int | None, ...]
"""This has each group's sliding window, of 2 or more, or None if the group keeps all its KV."""

ONE_GROUP: Windows = (None,)
NO_PAGE = -1
"""This entry's page has left the group's window, or is not needed yet."""


def first_visible_page(position: int, window: int | None, page_size: int) -> int:
    return max(position - window + 1, 0) // page_size if window else 0


def most_pages(tokens: int, windows: Windows, page_size: int, chunk: int) -> int:
    """Return the most pages that a sequence holds, if a pass computes up to `chunk` tokens."""
    whole = -(-tokens // page_size)
    # A window and a chunk can begin at the end of one page, and end at the start of another.
    return sum(min(whole, (w + chunk - 3) // page_size + 2) if w else whole for w in windows)
