"""The manual's table of fields by engine says what each engine declares."""

from typing import get_args

from engines.protocol import OPT_IN_FEATURES, Feature
from tests.support.server import ROOT

ROWS = {
    "seed": ["`seed`"],
    "penalties": ["`presence_penalty`", "`repetition_penalty`"],
    "min_p": ["`top_p`, `top_k`, `min_p`"],
    "min_tokens": ["`min_tokens`"],
    "logit_bias": ["`logit_bias`"],
    "bad_words": ["`bad_words`"],
    "top_logprobs": ["`logprobs` of 1 to 20"],
    "prompt_logprobs": ["`echo` with `logprobs`"],
    "prompt_top_logprobs": ["`prompt_logprobs`"],
    "guide": ["`response_format`"],
    "cache_salt": ["`cache_salt`"],
    "allowed_token_ids": ["`allowed_token_ids`"],
    "logprob_token_ids": ["`logprob_token_ids`"],
    "priority": ["`priority`"],
    "mix": ["`lora` as a list"],
    "added_tokens": ["`model` with added tokens"],
    "classify": ["`model` with a head"],
}
"""For each feature, these are the beginnings of its rows."""


def refused_in_the_manual(engine):
    table = (ROOT / "docs/api.md").read_text().partition("\n| Field | Default, range")[2]
    head, _, *lines = table.partition("\n\n")[0].splitlines()
    assert head.endswith("| Native | TensorRT-LLM 1.2 | 1.3 |")
    column = 3 if engine == "native" else 4 if " 1.2" in engine else 5
    rows = [[cell.strip() for cell in line.split("|")] for line in lines]
    return [row[1] for row in rows if row[column] == "No"], [row[1] for row in rows]


def test_the_manual_says_no_to_exactly_what_the_engine_lacks(engine):
    info = engine.engine.info
    assert set(ROWS) == set(get_args(Feature))
    refused, listed = refused_in_the_manual(info.name)
    starts = [start for feature in ROWS for start in ROWS[feature]]
    assert all(any(row.startswith(start) for row in listed) for start in starts)
    lacking = info.unsupported.keys() | OPT_IN_FEATURES - info.opted_in
    # The manual's row says that seeds depend on a check at start.
    lacking -= {"seed"}
    expected = tuple(start for feature in lacking for start in ROWS[feature])
    assert refused == [row for row in listed if row.startswith(expected)]
