import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from transformers import AutoTokenizer

from app.generation.chat.call_formats import HERMES
from app.generation.chat.call_grammar import call_grammar
from app.generation.chat.tools import Tool
from app.generation.json_schema import json_grammar
from engines.grammar import grammar_tokenizer
from engines.matcher import compile_matcher
from engines.native.sampling import grammar as compiling
from engines.native.sampling import grammar_masks
from engines.native.sampling.grammar import GrammarCompiler
from engines.native.sampling.grammar_masks import TOO_SLOW, GrammarMasks
from engines.native.sampling.grammar_state import FORCED_BYTES, GrammarState, Vocabulary
from engines.protocol import EngineConfig, InvalidRequestError
from tests.engines.native.driver import Driver
from tests.support.schemas import chain_of_arrays, forced_text, optional_properties

VOCAB, END = 322, 2
TAGS = {"<tool_call>": 320, "</tool_call>": 321}
PERSON = {
    "type": "object",
    "properties": {"the name": {"type": "string", "maxLength": 5}, "over": {"type": "boolean"}},
    "required": ["the name", "over"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def config(tiny_model, tmp_path_factory):
    """As in Qwen's tokenizer, the tags are added tokens that are not special."""
    folder = tmp_path_factory.mktemp("tags")
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.add_tokens(list(TAGS))
    tokenizer.save_pretrained(folder)
    return EngineConfig(model=str(folder), eos_token_ids=(END,))


@pytest.fixture(scope="module")
def vocabulary(config):
    return Vocabulary(grammar_tokenizer(config, VOCAB))


@pytest.fixture
def compiler(config):
    return GrammarCompiler(config, VOCAB)


@pytest.fixture
def held(monkeypatch):
    """Grammars that mention "slow" compile only once `release` is set."""
    state = SimpleNamespace(started=[], release=threading.Event())

    def compile_state(vocabulary, grammar):
        state.started.append(grammar)
        if "slow" in grammar.text:
            state.release.wait(60)
        return GrammarState(vocabulary, grammar)

    monkeypatch.setattr(compiling, "GrammarState", compile_state)
    yield state
    state.release.set()


class Part(SimpleNamespace):
    """As much of a sequence or a group as the masks read."""

    __hash__, __eq__ = object.__hash__, object.__eq__


def choices(start, count):
    group = Part(grammar=start, stop_token_ids=frozenset({0, END}), live=range(count))
    return [Part(seq_group=group, output=[]) for _ in range(count)]


def allowed_tokens(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


def fill(masks, sequences):
    words, errors = masks.fill(sequences, VOCAB)
    rows = np.array(words).reshape(len(sequences), -1)
    return [allowed_tokens(row.tobytes()) for row in rows], errors


def test_a_grammar_compiles_once_and_a_cancellation_hurts_no_other_request(compiler, held):
    grammar = json_grammar({"const": "slow"})
    leaving, staying = compiler(grammar), compiler(grammar)
    assert leaving.cancel()
    held.release.set()
    assert staying.result(60) is compiler(grammar).result(0)
    assert held.started == [grammar]


def test_slow_grammars_hold_no_other_and_a_cancelled_one_never_starts(compiler, held):
    large = [json_grammar({"title": "slow" * 9999, "const": i}) for i in range(4)]
    small = [json_grammar({"title": "slow", "const": i}) for i in range(4)]
    futures = [compiler(grammar) for grammar in large + small]
    assert compiler(json_grammar(PERSON)).result(30)
    futures.pop(2).cancel()
    held.release.set()
    assert all(future.result(60) for future in futures) and large[2] not in held.started


def test_the_cache_is_bounded_and_keeps_refusals(compiler, held, monkeypatch):
    monkeypatch.setattr(compiling, "CACHED_GRAMMARS", 2)
    for _ in range(2):
        with pytest.raises(InvalidRequestError, match="nonsense"):
            compiler(json_grammar({"type": "nonsense"})).result(60)
    for number in (1, 2, 3, 3, 1):
        compiler(json_grammar({"const": number})).result(60)
    assert len(held.started) == 5


def test_the_compiler_has_far_more_stack_than_the_sandbox(compiler):
    assert compiler(json_grammar(chain_of_arrays(3000))).result(60)


def test_a_batchs_masks_are_those_of_llguidance_for_each_choice_alone(vocabulary):
    tools = [Tool("the_fox", PERSON, True)]
    people = {"type": "array", "items": PERSON, "minItems": 2}
    grammars = [json_grammar(schema) for schema in (PERSON, people, {"type": "integer"})]
    grammars += [
        call_grammar(HERMES, tools, TAGS, parallel=True, optional=optional)
        for optional in (True, False)
    ]
    sequences, alone = [], {}
    for grammar in grammars:
        for sequence in choices(GrammarState(vocabulary, grammar), 4):
            sequences.append(sequence)
            alone[sequence] = compile_matcher(vocabulary.model, grammar)
    masks, rng = GrammarMasks(), random.Random(0)
    for _ in range(150):
        rows, errors = fill(masks, sequences)
        assert not errors
        for sequence, row in zip(sequences, rows, strict=True):
            matcher = alone[sequence]
            expected = set(allowed_tokens(matcher.compute_bitmask()))
            assert set(row) == expected | ({0, END} if matcher.is_accepting() else set())
            token = 320 if 320 in expected else rng.choice(sorted(expected))
            sequence.output.append(token)
            matcher.consume_token(token)
        if not (sequences := [each for each in sequences if each.output[-1] != END]):
            break
    assert any(TAGS["</tool_call>"] in sequence.output for sequence in alone)


def test_a_long_forced_text_is_never_written_out(vocabulary):
    start = GrammarState(vocabulary, json_grammar(forced_text(100)))
    (sequence,), masks = choices(start, 1), GrammarMasks()
    for _ in range(60):
        (row,), errors = fill(masks, [sequence])
        assert not errors
        assert len(masks._states[sequence].matcher.compute_ff_tokens()) <= FORCED_BYTES
        sequence.output.append(row[0])
    assert '"b": ["xy xy ' in vocabulary.model.decode_str(sequence.output)


def test_a_long_forced_text_in_a_tool_call_is_never_written_out(vocabulary):
    tools = [Tool("f", forced_text(100), True)]
    grammar = call_grammar(HERMES, tools, TAGS, parallel=False, optional=True)
    state = GrammarState(vocabulary, grammar).copy()
    head = '\n{"name": "f", "arguments": {"a": true'
    state.catch_up([TAGS["<tool_call>"], *vocabulary.model.tokenize_str(head)])
    assert state.error is None and len(state.matcher.compute_ff_tokens()) <= FORCED_BYTES


def test_too_many_optional_properties_get_a_true_message(vocabulary):
    schema = optional_properties(2550)
    (sequence,) = choices(GrammarState(vocabulary, json_grammar(schema)), 1)
    sequence.output += vocabulary.model.tokenize_str("{")
    _, errors = fill(GrammarMasks(), [sequence])
    assert "optional properties" in errors[sequence] and "recursi" not in errors[sequence]


def test_only_the_request_whose_masks_are_slow_is_ended(vocabulary, monkeypatch):
    """The clock is simulated: the masks of the grammar that allows only "7" take 50 ms."""
    now = [0.0]
    seven = vocabulary.model.tokenize_str("7")
    clock = SimpleNamespace(thread_time=lambda: now[0], perf_counter=lambda: now[0])
    one = grammar_masks.fill_next_token_bitmask

    def fill_one(matcher, masks, row):
        one(matcher, masks, row)
        now[0] += 0.05 if allowed_tokens(masks[row].tobytes()) == seven else 0.001

    def fill_all(_, rows, masks):
        for matcher, row in rows:
            fill_one(matcher, masks, row)

    monkeypatch.setattr(grammar_masks, "time", clock)
    monkeypatch.setattr(grammar_masks, "fill_next_token_bitmask", fill_one)
    monkeypatch.setattr(grammar_masks, "fill_next_token_bitmask_par", fill_all)
    quick = choices(GrammarState(vocabulary, json_grammar(PERSON)), 8)
    slow = choices(GrammarState(vocabulary, json_grammar({"const": 7})), 32)
    masks = GrammarMasks()
    errors = [fill(masks, quick + slow)[1] for _ in range(3)]
    assert errors[0] == {} and errors[-1] == dict.fromkeys(slow, TOO_SLOW)


def test_a_started_engine_never_builds_the_vocabulary_beside_its_steps(tiny_model, monkeypatch):
    engine = Driver(tiny_model, eos_token_ids=(END,))
    monkeypatch.delattr(compiling, "grammar_tokenizer")
    assert engine.one([5], guide=json_grammar({"const": 7})).finish_reason == "stop"
