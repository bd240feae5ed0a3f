"""PTX that turns two words of 4-bit codes into four planes of two 16-bit floats.

Converting codes one at a time would take longer than reading them from memory. Each plane has a
block of its own, with the output $0 and the input $1, because Triton sends the results of a block
with several outputs through shared memory. The assembler merges what the blocks have in common.
"""

from functools import cache

import torch

INTEGER_OFFSETS = {torch.bfloat16: 128.0, torch.float16: 1024.0}
"""Floats from here on are 1 apart, so a code that is put in the lowest bits is added to this."""


@cache
def unpack_integers(dtype: torch.dtype) -> tuple[str, ...]:
    """Each result is its code plus the dtype's offset."""
    (offsets,) = _as_words(torch.tensor([INTEGER_OFFSETS[dtype]] * 2, dtype=dtype))
    # The truth table 0xEA is (a & b) | c.
    masked = f"lop3.b32 $0, shifted, 0x000F000F, {offsets}, 0xEA;"
    return tuple(
        _block([".reg .b32 shifted;", f"shr.b32 shifted, $1, {4 * plane};", masked])
        for plane in range(4)
    )


@cache
def unpack_levels(levels: tuple[float, ...], dtype: torch.dtype) -> tuple[str, ...]:
    """Each result is the level that its code picks.

    `prmt` picks four of eight bytes, by four nibbles. So the levels' low and high bytes are looked
    up apart, in each half of the table, and a code's top bit then chooses between the halves.
    """
    halves = torch.tensor(levels, dtype=dtype).view(torch.uint8).view(16, 2)
    planes: list[str] = []
    # After the first `prmt`, the low half has both words' codes for two planes, and the high half
    # for the other two.
    lines = [
        ".reg .b32 codes, index, side, lower, upper, low, high;",
        "prmt.b32 codes, $1, 0, 0x3120;",
        "and.b32 index, codes, 0x77777777;",
        "shr.b32 side, codes, 1;",
        "lop3.b32 side, side, 0x44444444, 0x32103210, 0xEA;",
    ]
    for half in range(2):
        look_up = [f"shr.b32 index, index, {16 * half};", f"shr.b32 side, side, {16 * half};"]
        for name, of_levels in ("low", halves[:, 0]), ("high", halves[:, 1]):
            table = _as_words(of_levels)
            look_up.append(f"prmt.b32 lower, {table[0]}, {table[1]}, index;")
            look_up.append(f"prmt.b32 upper, {table[2]}, {table[3]}, index;")
            look_up.append(f"prmt.b32 {name}, lower, upper, side;")
        for picks in "0x6240", "0x7351":
            planes.append(_block([*lines, *look_up, f"prmt.b32 $0, low, high, {picks};"]))
    return tuple(planes)


def _as_words(values: torch.Tensor) -> list[str]:
    words = values.contiguous().view(torch.int32).tolist()
    return [f"0x{word & 0xFFFFFFFF:08X}" for word in words]


def _block(lines: list[str]) -> str:
    return "\n".join(["{", *lines, "}"])
