"""Adapters that add tokens or resize the tables, in the engine."""

import pytest
import torch
from msgspec import structs

from adapters.errors import AdapterError
from adapters.formats import read_adapter, read_version
from adapters.identity import MixPart, mix_of
from adapters.tokens import AddedToken, AddedTokens
from app.generation.own_tokenizer import read_added_tokens
from app.generation.tokenizer import Tokenizer
from engines.native.lora.packing import PlacedAdapter, pack
from engines.native.sampling import grammar
from engines.protocol import EngineConfig, Grammar
from tests.adapters.folders import shape_of
from tests.engines.native.driver import Driver, random_tokens, request
from tests.engines.native.models.families import make_family
from tests.support.added_tokens import TABLES, TOOL, WORD, TokenAdapter, padding
from tests.support.models import make_adapter, make_model
from tests.support.oracle import Oracle

NEW = [TOOL, WORD]
BOTH = {table: [WORD, 7, TOOL] for table in TABLES}
KINDS = {
    "padding": {"add": padding},
    "saved": {"modules_to_save": TABLES},
    "lora": {"target_modules": [*TABLES, "q_proj"], "use_dora": True},
    "trainable": {"trainable_token_indices": NEW},
    "rows-only": {"trainable_token_indices": BOTH, "save": False},
}
MODELS = {
    "untied": ({}, KINDS | {"multiple": {"modules_to_save": ["lm_head"], "rows": 384}}),
    "tied": (
        {"tie_word_embeddings": True},
        KINDS
        | {
            "one-copy": {"modules_to_save": ["embed_tokens"]},
            "kept-tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
            "rows-only": {"trainable_token_indices": NEW, "save": False},
        },
    ),
    # Resizing shrinks this model's tables.
    "padded": (
        {"vocab_size": 352},
        KINDS
        | {
            "rows-only": {"trainable_token_indices": BOTH, "rows": False},
            "spare-rows": {"rows": False},
        },
    ),
}


class World:
    def __init__(self, model, kinds):
        self.model, self.tokenizer = model, Tokenizer(model, False)
        self.ordinary = make_adapter(model, model / "ordinary")
        self.adapters = {
            name: TokenAdapter(model, model / name, **options) for name, options in kinds.items()
        }

    def start(self, **flags):
        unknown = self.tokenizer.unknown_token_ids
        engine = Driver(self.model, eos_token_ids=(2,), unknown_token_ids=unknown, **flags)
        engine.load_adapters([self.ordinary, *(one.folder for one in self.adapters.values())])
        return engine

    def request(self, prompt, name, guide=None, **sampling):
        """It has the adapter's tokens, as the front end's would."""
        folder = self.adapters[name].folder
        added = read_added_tokens(folder, self.tokenizer)
        guide = guide and structs.replace(guide, added_tokens=added)
        return with_tokens(request(prompt, folder, guide=guide, **sampling), added)

    def check_every_kind(self, engine):
        """In one batch with the base model and an ordinary adapter, each is equal to PEFT."""
        plain, requests = random_tokens(6), []
        for name, adapter in self.adapters.items():
            last = len(adapter.tokenizer) - 1
            prompt = [TOOL, *plain, 7, last, 9]
            # The bias makes a new token the input of a decode row.
            flags = {"logit_bias": {last: 100}, "frequency_penalty": 60, "prompt_logprobs": True}
            requests.append(self.request(prompt, name, logprobs=5, max_tokens=4, **flags))
        base, ordinary, *answers = engine.run(
            request(plain), request(plain, self.ordinary), *requests
        )
        assert len(engine.steps[0].adapters) == len(self.adapters) + 2
        for answer, folder in (base, None), (ordinary, self.ordinary):
            expected = Oracle(self.model, folder).logprobs(plain, answer.tokens)
            assert answer.logprobs == pytest.approx(expected, abs=1e-3)
            assert max(answer.tokens) < TOOL
        for (name, adapter), asked, answer in zip(
            self.adapters.items(), requests, answers, strict=True
        ):
            tokens, known = [*asked.prompts[0], *answer.tokens], len(adapter.tokenizer)
            assert answer.tokens[:2] == [known - 1] * 2 and answer.tokens[2] != known - 1, name
            entries, rows = (
                [*answer.prompt_logprobs, *answer.entries],
                adapter.distributions(tokens),
            )
            for entry, row, token in zip(entries, rows[:-1], tokens[1:], strict=True):
                assert entry.logprob == pytest.approx(row[token].item(), abs=1e-3), name
                ids, values = zip(*entry.top, strict=True)
                assert values == pytest.approx(row[:known].topk(5).values.tolist(), abs=1e-3), name
                assert values == pytest.approx(row[list(ids)].tolist(), abs=1e-3), name


def with_tokens(one, added):
    return structs.replace(one, adapter=structs.replace(one.adapter, added_tokens=added))


@pytest.fixture(scope="module")
def worlds(tmp_path_factory):
    return {
        name: World(make_model(tmp_path_factory.mktemp(name), **config), kinds)
        for name, (config, kinds) in MODELS.items()
    }


@pytest.fixture(scope="module")
def untied(worlds, device):
    return worlds["untied"], worlds["untied"].start(device=device, deterministic=True)


@pytest.mark.parametrize("decoder", ["fused", "transformers"])
@pytest.mark.parametrize("name", MODELS)
def test_every_kind_is_equal_to_peft_in_a_shared_batch(worlds, name, decoder, device):
    worlds[name].check_every_kind(worlds[name].start(device=device, model_impl=decoder))


@pytest.mark.parametrize("family", ["phi", "gemma2"])
def test_new_rows_get_the_heads_bias_the_embeddings_scale_and_the_soft_cap(
    family, device, tmp_path
):
    world = World(
        make_family(family, tmp_path), {name: KINDS[name] for name in ("lora", "trainable")}
    )
    world.check_every_kind(world.start(device=device))


def test_every_kind_is_equal_to_peft_on_the_reference_ops(worlds, reference_ops):
    worlds["tied"].check_every_kind(worlds["tied"].start(deterministic=True))


def test_processed_logprobs_cover_the_ids_that_the_adapter_can_sample(worlds, device):
    world = worlds["untied"]
    engine = world.start(device=device, logprobs_mode="processed_logprobs")
    asked = world.request(
        [TOOL, 5], "multiple", temperature=2, max_tokens=1, logprobs=1, logprob_token_ids=(WORD,)
    )
    [entry] = engine.run(asked, request([5]))[0].entries
    expected = (
        world.adapters["multiple"].distributions([TOOL, 5])[-1, : WORD + 1] / 2
    ).log_softmax(0)
    assert entry.top == [(WORD, pytest.approx(expected[WORD].item(), abs=1e-3))]


def test_other_requests_keep_their_tokens_and_bits(untied):
    world, engine = untied
    flags = {"temperature": 1.5, "top_p": 0.95, "logprobs": 20, "seeds": (1, 2), "max_tokens": 12}
    flags |= {"repetition_penalty": 1.2, "prompt_logprobs": True}
    others = [request(random_tokens(5), folder, **flags) for folder in (None, world.ordinary)]
    own = [world.request([TOOL, 5], name, **flags) for name in world.adapters]
    alone = [engine.run(one)[0].choices for one in (*others, *own)]
    assert [answer.choices for answer in engine.run(*others, *own)] == alone
    assert len(engine.steps[0].adapters) == len(own) + 2


def test_a_row_samples_only_the_ids_that_its_own_tokenizer_has(worlds, device):
    world = worlds["padded"]
    engine = world.start(device=device)
    flags = {"temperature": 1e4, "logprobs": 0, "seeds": tuple(range(12)), "max_tokens": 1}
    flags["allowed_token_ids"] = (5, *range(TOOL, 352))
    requests = [request([4], folder, **flags) for folder in (None, world.ordinary)]
    requests += [world.request([4], name, **flags) for name in ("padding", "spare-rows")]
    sampled = [{one.tokens[0] for one in answer.choices} for answer in engine.run(*requests)]
    assert sampled == [{5}, {5}, {5, TOOL}, {5, TOOL, WORD}]


def test_grammars_of_three_tokenizers_share_a_batch(untied):
    world, engine = untied
    word = Grammar("lark", 'start: "a loraplex"')
    base, own, padded, tagged, unknown = engine.run(
        request([4], guide=word, max_tokens=12),
        world.request([4], "saved", word, max_tokens=12),
        # Its tables are resized too, but it has not been given its tokens.
        request([4], world.adapters["padding"].folder, guide=word, max_tokens=12),
        world.request([4], "lora", Grammar("lark", "start: <tool>")),
        request([4], guide=Grammar("lark", "start: <tool>")),
    )
    assert (
        base.tokens
        == padded.tokens
        == [*world.tokenizer.encode("a loraplex", add_special_tokens=False), 2]
    )
    assert own.tokens == [*world.adapters["saved"].tokenizer.encode("a loraplex"), 2]
    assert WORD in own.tokens
    assert tagged.tokens == [TOOL, 2]
    assert "<tool>" in str(unknown.error)


def test_an_adapter_that_adds_tokens_cannot_be_mixed(worlds):
    world = worlds["padded"]
    for name in "saved", "spare-rows":
        mix = mix_of([MixPart(world.request([4], name).adapter, 1.0)])
        with pytest.raises(AdapterError, match="It has added tokens"):
            read_version(mix, shape_of(world.model))


def test_the_vocabularies_of_grammars_are_bounded(tiny_model, monkeypatch):
    monkeypatch.setattr(grammar, "CACHED_VOCABULARIES", 2)
    compiler = grammar.GrammarCompiler(
        EngineConfig(model=str(tiny_model), eos_token_ids=(2,)), TOOL
    )

    def compiled(name):
        # The gap before the token stands for ids that only tokenizer_config.json lists.
        added = AddedTokens((AddedToken(name, TOOL + 3, special=True),))
        return compiler(Grammar("lark", f"start: {name}", added_tokens=added)).result(30)

    first, second = compiled("<a>"), compiled("<b>")
    assert first.copy().matcher.consume_token(TOOL + 3)
    assert compiled("<a>") is first
    compiled("<c>")
    assert compiled("<a>") is first and compiled("<b>") is not second


def test_a_token_without_a_row_fails_only_its_request(untied):
    world, engine = untied
    added = AddedTokens((AddedToken("<far>", TOOL + 9),))
    folders = world.ordinary, world.adapters["saved"].folder
    *refused, served = engine.run(
        *(with_tokens(request([TOOL + 9], folder), added) for folder in folders), request([4])
    )
    assert all(f"has token {TOOL + 9}" in str(answer.error) for answer in refused)
    assert len(served.tokens) == 8


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_only_the_changed_rows_of_a_saved_table_are_kept(dtype, tmp_path):
    # As two halves of 16 bits, the first of these ids has the bits of a NaN.
    model, ids = make_model(tmp_path / "model", vocab_size=0x8000, hidden_size=16), [0x7FFF, 5]
    folder = make_adapter(model, tmp_path / "rows", trainable_token_indices=ids)
    whole = TokenAdapter(model, tmp_path / "whole", rows=0x8001, trainable_token_indices=ids)
    weights = Driver(model, dtype=dtype).core._runner._decoder.weights
    for path, token_ids in (folder, [5, 0x7FFF]), (whole.folder, [5, 0x7FFF, 0x8000]):
        packed = pack(read_adapter(path, weights.spec), weights)
        update = PlacedAdapter(packed, packed.data).update(weights.spec.embedding)
        assert update.token_ids.tolist() == token_ids
        assert packed.nbytes < weights.embedding.nbytes / 10
    expected = whole.model.get_input_embeddings()(update.token_ids)
    torch.testing.assert_close(update.rows, expected.to(update.rows))
