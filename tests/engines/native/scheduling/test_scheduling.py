"""The scheduler and the adapter cache, around a model that is a hash."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from adapters.errors import AdapterError
from engines.native.process.messages import Cancel, LoadAdapter, Stop, UnloadAdapter
from engines.native.scheduling.page_groups import ONE_GROUP, most_pages
from engines.protocol import PromptTokens
from tests.engines.native.scheduling.bare import PAGE, Bare, expected, ref

LONGEST = 24
REFS = [ref("a", 1), ref("a", 2, version=1), ref("b", 2), ref("c", 3), ref("broken")]
PROMPTS = st.builds(
    lambda stem, tail: [1] * stem + tail,
    st.integers(1, 10),
    st.lists(st.integers(1, 2), max_size=4),
)


class Traffic(RuleBasedStateMachine):
    @initialize(
        spare_pages=st.integers(0, 8),
        sequences=st.integers(1, 6),
        tokens=st.integers(1, 20),
        device=st.integers(2, 6),
        host=st.integers(3, 8),
        loras=st.none() | st.integers(1, 2),
        overlaps=st.booleans(),
        rope_boundary=st.none() | st.integers(4, 16),
        slots=st.none() | st.integers(1, 8),
        windows=st.lists(st.none() | st.integers(2, 9), min_size=1, max_size=3).map(tuple),
        slow=st.booleans(),
    )
    def start(self, slow, spare_pages, windows, **limits):
        limits["windows"] = windows = ONE_GROUP if limits["slots"] else windows
        limits["pages"] = most_pages(LONGEST, windows, PAGE, limits["tokens"]) + spare_pages
        self.engine, self.cancelled, self.stopped, self.loads = Bare(**limits), set(), set(), []
        self.engine.disk.slow = slow

    @rule(
        prompts=st.lists(PROMPTS, min_size=1, max_size=3),
        adapter=st.none() | st.sampled_from(REFS),
        n=st.integers(1, 4),
        max_tokens=st.integers(0, 10),
        stop_token_ids=st.frozensets(st.integers(0, 6), max_size=1),
        prompt_logprobs=st.booleans(),
        tenant=st.sampled_from("xy"),
        tenant_weight=st.sampled_from([1, 1, 0.1, 3]),
        priority=st.sampled_from([0, 0, -1, 1]),
    )
    def submit(self, prompts, **options):
        self.engine.submit(*prompts, **options)

    @rule(steps=st.integers(1, 6), seconds=st.sampled_from([0.01, 3]))
    def step(self, steps, seconds):
        for _ in range(steps):
            self.engine.step(seconds)

    @rule()
    def finish_reads(self):
        self.engine.disk.finish()

    @rule(back=st.integers(1, 3), choice=st.none() | st.integers(0, 3))
    def cancel_or_stop(self, back, choice):
        for key in list(self.engine.replies)[-back:][:1]:
            self.engine.core.handle(Cancel(key) if choice is None else Stop(key, choice))
            (self.cancelled if choice is None else self.stopped).add(key)

    @rule(adapter=st.sampled_from(REFS), pinned=st.booleans())
    def load(self, adapter, pinned):
        self.loads.append(next(self.engine.ids))
        self.engine.core.handle(LoadAdapter(self.loads[-1], adapter, pinned))

    @rule(adapter=st.sampled_from(REFS))
    def unload(self, adapter):
        self.engine.core.handle(UnloadAdapter(adapter.version))

    @invariant()
    def budgets_hold(self):
        for tier in self.engine.adapters.device.lru, self.engine.adapters.host.lru:
            assert tier.used <= tier.budget
            assert len(tier) <= (tier.max_entries or len(tier))

    def teardown(self):
        if not (engine := getattr(self, "engine", None)):
            return
        engine.drain()
        assert set(engine.loads) == set(self.loads)
        for key, reply in engine.replies.items():
            request, cut = reply.request, key in self.cancelled | self.stopped or reply.error
            assert reply.summary or isinstance(reply.error, AdapterError) or key in self.cancelled
            for choice in range(len(request.prompts) * len(request.seeds)):
                tokens = reply.tokens.get(choice, [])
                alone = expected(request, choice, engine.rope_boundary, engine.windows)
                assert tokens == alone[: len(tokens) if cut else None]
                assert reply.reasons.get(choice) or not reply.summary
        assert engine.pool.free == engine.pool.pages
        assert not engine.states or engine.states.free == engine.states.pages
        for adapter in REFS:
            engine.core.handle(UnloadAdapter(adapter.version))
        engine.drain()
        assert (engine.load.running, engine.load.waiting, engine.residents) == (0, 0, {})
        assert (engine.load.device_bytes, engine.load.host_bytes) == (0, 0)


TestAnyTrafficGivesEachChoiceItsOwnTokensAndReleasesEverything = Traffic.TestCase
Traffic.TestCase.settings = settings(max_examples=400, stateful_step_count=40)


def prompt_tokens(engine):
    counts = [event for event in engine.events if isinstance(event, PromptTokens)]
    return [sum(getattr(c, source) for c in counts) for source in ("computed", "cached", "shared")]


def test_choices_compute_their_prompt_once_and_count_as_one_request():
    engine = Bare()
    engine.submit(list(range(200)), n=8)
    engine.drain()
    assert prompt_tokens(engine) == [200, 0, 1400]
    assert {step.requests for step in engine.steps} == {1}
    assert engine.steps[-1].sequences == 8


def test_the_prefix_cache_is_keyed_by_content_and_salt():
    engine, prompt = Bare(), list(range(21))
    cases = [
        ({"adapter": ref("a")}, 0),
        ({"adapter": ref("a")}, 20),
        ({"adapter": ref("a", version=1)}, 0),
        ({"adapter": ref("a"), "cache_salt": "tenant"}, 0),
        ({"adapter": ref("a"), "cache_salt": "tenant"}, 20),
        ({}, 0),
    ]
    for options, cached in cases:
        key = engine.submit(prompt, **options)
        engine.drain()
        assert engine.replies[key].summary.cached_tokens == cached


def test_decoding_rows_go_before_a_long_prompt():
    engine = Bare(tokens=8)
    key = engine.submit(max_tokens=30)
    engine.step()
    engine.submit(list(range(100)))
    for _ in range(10):
        engine.step()
    assert len(engine.replies[key].tokens[0]) == 10


def test_each_limit_is_named_when_it_holds_a_request_back():
    for limits, reason in [
        ({"sequences": 1}, "sequences"),
        ({"tokens": 3}, "tokens"),
        ({"pages": 3}, "kv_cache"),
        ({"loras": 1}, "adapter_memory"),
    ]:
        engine = Bare(**limits)
        for name in "ab":
            engine.submit([1, 2, 3, 4, 5], adapter=ref(name))
        engine.drain()
        assert {limit for step in engine.steps for limit in step.blocked} == {reason}
