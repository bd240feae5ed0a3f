import random

import pytest

from engines.trtllm import parties, places
from engines.trtllm.pausing import NEVER
from engines.trtllm.places import PATIENCE, TURN, Places
from tests.engines.trtllm.work import Clock, Work


class Engine:
    def __init__(self, count, kv_tokens):
        self.places = Places(count, kv_tokens)
        self.claims = []

    def ask(self, owner, choices=1, kv_tokens=1, cost=0, **options):
        """`owner` has one letter each for the tenant, the adapter and the request."""
        claims = [
            self.places.claim(tuple(owner), Work(cost), kv_tokens, **options)
            for _ in range(choices)
        ]
        self.claims += claims
        return claims


def running(claims):
    return sum(claim.granted.is_set() and claim.leaf is not None for claim in claims)


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch, places, parties)


@pytest.fixture
async def make_engine(clock):
    engines = []

    def make(count, kv_tokens=None):
        engines.append(Engine(count, kv_tokens))
        return engines[-1]

    yield make
    for claim in engines[0].claims:
        engines[0].places.release(claim)
    assert not engines[0].places._root.members and not engines[0].places._kv_reserved


async def test_places_are_shared_by_tenants_then_adapters_then_requests(make_engine, clock):
    engine = make_engine(16)
    huge = engine.ask("ta1", 1024)
    assert running(huge) == 16
    others = [engine.ask(owner, 100) for owner in ("ta2", "tb3", "ua4")]
    await clock.advance()
    assert list(map(running, [huge, *others])) == [2, 2, 4, 8]
    for claim in [claim for claims in others for claim in claims]:
        engine.places.release(claim)
    assert running(huge) == 16


async def test_a_small_request_pauses_one_choice_of_its_own_adapters_huge_one(make_engine, clock):
    engine = make_engine(8)
    elsewhere, huge = engine.ask("ta1", 100), engine.ask("tb2", 100)
    await clock.advance()
    small = engine.ask("tb3")
    await clock.advance()
    assert list(map(running, [elsewhere, huge, small])) == [4, 3, 1]


async def test_shares_that_cannot_be_more_equal_pause_nobody(make_engine, clock):
    engine = make_engine(5)
    first, second = engine.ask("ta1", 10), engine.ask("ta2", 10)
    await clock.advance()
    await clock.advance(100)
    assert (running(first), running(second)) == (3, 2)
    assert sum(claim.work.paused for claim in engine.claims) == 2


async def test_a_newcomer_pauses_the_cheapest_long_stream_before_any_returner(make_engine, clock):
    engine = make_engine(3)
    long = [engine.ask(f"ta{n}", cost=cost)[0] for n, cost in [(0, NEVER), (7, 7), (9, 9)]]
    await clock.advance(TURN)
    newcomer = engine.ask("taN")
    await clock.advance(PATIENCE / 2)
    assert not running(newcomer)
    await clock.advance(PATIENCE / 2)
    assert running(newcomer) and [claim.work.urgent for claim in long] == [False, True, False]

    returner = engine.ask("ta7", new=False)
    await clock.advance(PATIENCE / 2)
    second = engine.ask("taM")
    await clock.advance(PATIENCE)
    assert running(second) and not running(returner)
    assert running(newcomer), "it has not had its turn yet"
    await clock.advance(TURN)
    assert running(returner) and not long[0].work.paused


async def test_a_queue_that_moves_pauses_nobody(make_engine, clock):
    engine = make_engine(2)
    [long], *short = (engine.ask(f"ta{name}") for name in "abcdefghijkl")
    for [claim] in short:
        assert claim.granted.is_set()
        await clock.advance(PATIENCE / 2)
        engine.places.release(claim)
    assert not long.work.paused


async def test_the_kv_cache_limits_places_and_is_freed_by_pausing(make_engine, clock):
    engine = make_engine(100, kv_tokens=1000)
    huge = engine.ask("ta1", 100, kv_tokens=100)
    assert running(huge) == 10 and engine.places.take_limits() == {"kv_cache"}
    engine.places.credit(huge[0], 50)
    engine.places.credit(huge[1], 50)
    assert running(huge) == 11
    small = engine.ask("ta2", kv_tokens=250)
    await clock.advance()
    assert running(small) and sum(c.kv_tokens for c in huge if running([c])) in range(651, 751)


async def test_a_claim_grows_in_its_place_while_there_is_kv_cache_for_it(make_engine):
    engine = make_engine(2, kv_tokens=100)
    [first], [second], waiting = (engine.ask(f"ta{n}", kv_tokens=40) for n in range(3))
    assert engine.places.extend(first, 20) and not running(waiting)
    assert not engine.places.extend(second, 1)
    engine.places.release(second)
    assert running(waiting) and not engine.places.extend(second, 0)


@pytest.mark.parametrize("seed", range(5))
async def test_everyone_gets_a_turn_among_endless_streams(make_engine, clock, seed):
    rng, engine = random.Random(seed), make_engine(6, kv_tokens=40)
    owners = {(rng.choice("tu"), rng.choice("abc"), number) for number in range(12)}
    claims = {
        owner: engine.ask(owner, rng.choice([1, 1, 20]), kv_tokens=rng.randint(1, 15))
        for owner in sorted(owners)
    }
    served = set()
    for _ in range(100):
        await clock.advance(PATIENCE)
        assert running(engine.claims) <= 6
        assert sum(claim.kv_tokens for claim in engine.claims if running([claim])) <= 40
        for owner, own in claims.items():
            if running(own):
                served.add(owner)
            for paused in [claim for claim in own if claim.work.paused]:
                own.remove(paused)
                own += engine.ask(owner, kv_tokens=paused.kv_tokens, new=False)
    assert served == owners


async def test_priority_orders_a_tenants_own_places_and_wins_none_from_others(make_engine, clock):
    engine = make_engine(8)
    late, usual = engine.ask("ta1", 2, priority=5), engine.ask("ta2", 6)
    urgent = engine.ask("tb3", 1, priority=-1)
    await clock.advance()
    assert list(map(running, [late, usual, urgent])) == [1, 6, 1]
    flood, other = engine.ask("tb4", 50, priority=-1), engine.ask("ua5", 50, priority=9)
    await clock.advance()
    assert list(map(running, [late + usual, urgent + flood, other])) == [0, 4, 4]


async def test_tenants_hold_places_in_proportion_to_their_weights(make_engine, clock):
    engine = make_engine(12)
    light, heavy = engine.ask("ta1", 100), engine.ask("ua2", 100, weight=2)
    await clock.advance()
    assert (running(heavy), running(light)) == (8, 4)
    for claim in [claim for claim in light + heavy if running([claim])]:
        engine.places.release(claim)
    await clock.advance(100)
    assert (running(heavy), running(light)) == (8, 4)
    assert sum(claim.work.paused for claim in engine.claims) == 8
    heavy += engine.ask("ua2", weight=1000)
    await clock.advance()
    assert (running(heavy), running(light)) == (11, 1)
