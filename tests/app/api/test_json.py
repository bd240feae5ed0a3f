"""JSON that is read or written in pieces equals JSON that is read or written at once."""

import json
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.api import json_input, limits
from app.api.json_output import PIECE_BYTES, encode, fragments, pieces
from app.errors import ApiError

TEXTS = st.text('\\"[]{}:, a\né', max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 10**6) | TEXTS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXTS, inner, max_size=4),
)


def marks(value):
    if isinstance(value, dict):
        return "{" + ",".join(":" + marks(member) for member in value.values()) + "}"
    return "[" + ",".join(map(marks, value)) + "]" if isinstance(value, list) else ""


@given(VALUES, st.integers(1, 9))
def test_structure_is_found_wherever_the_pieces_are_cut(value, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_input, "_PIECE_BYTES", size)
        found = list(json_input._structural_marks(json.dumps(value).encode()))
    assert b"".join(found).decode() == marks(value)
    assert max(map(len, found)) <= size


@pytest.fixture
def few_values(monkeypatch):
    monkeypatch.setattr(limits, "JSON_VALUES", 10)
    monkeypatch.setattr(json_input, "_PIECE_BYTES", 16)


IDS = list(range(-3, 500, 7))


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("ids", [IDS, [IDS], [IDS, [], [1], IDS]])
def test_token_ids_do_not_count_as_values(few_values, ids, indent):
    body = {"model": "a, b", "prompt": ids, "stop": ["],["]}
    parsed = json_input.parse_json(json.dumps(body, indent=indent).encode())
    assert json.loads(encode(parsed)) == body


@pytest.mark.parametrize(
    "body",
    [
        IDS,
        {"user": IDS},
        {"prompt": IDS, "user": IDS},
        *({"prompt": [*IDS, odd]} for odd in ("1", 1.5, True, [1], 2**70)),
        {"prompt": [IDS, 1, IDS]},
        {"prompt": [[IDS]]},
    ],
    ids=range(10),
)
def test_other_values_are_counted(few_values, body):
    with pytest.raises(ApiError, match="more than 10 values"):
        json_input.parse_json(json.dumps(body).encode())


@pytest.mark.parametrize("end", ["1 2]}", "]}", "01]}", "1]"])
def test_broken_token_ids_are_not_json(few_values, end):
    with pytest.raises(ApiError, match="not valid"):
        json_input.parse_json(f'{{"prompt": [{"1," * 50}{end}'.encode())


@given(VALUES)
def test_fragments_join_to_the_same_bytes(value):
    assert b"".join(fragments(value)) == encode(value)


def test_an_iterator_is_read_only_as_far_as_it_is_written():
    numbers = iter(range(10**6))
    unwritten = pieces(fragments({"choices": [{"ids": array("q", [1]), "numbers": numbers}]}))
    first = next(unwritten)
    assert first.startswith(b'{"choices":[{"ids":[1],"numbers":[0,1,2')
    assert len(first) < 2 * PIECE_BYTES and next(numbers) < PIECE_BYTES
