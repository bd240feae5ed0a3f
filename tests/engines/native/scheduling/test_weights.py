"""Busy tenants get tokens in proportion to their weights, whichever limit they meet."""

import random
from collections import Counter

import pytest

from tests.engines.native.scheduling.bare import ref
from tests.engines.native.scheduling.test_fairness import A_FEW, FOREVER, counting, prompt, total


class Clients:
    """Each of a tenant's clients sends its next request when its last one has ended."""

    def __init__(self, engine, counts, lengths):
        self.engine, self.counts, self.lengths = engine, counts, lengths
        self.rng, self.live, self.ended_usage = random.Random(0), Counter(), Counter()

    def shares(self, weights, passes):
        """Run, and return each tenant's share of the tokens in `usage` after a warm-up."""
        self.run(weights, passes // 4)
        before = self.usage()
        self.run(weights, passes)
        usage = self.usage() - before
        return {tenant: tokens / usage.total() for tenant, tokens in usage.items()}

    def usage(self):
        tokens = self.ended_usage.copy()
        for reply in self.engine.replies.values():
            tokens[reply.request.tenant] += usage_of(reply)
        return tokens

    def run(self, weights, passes):
        engine, (length, mean_answer) = self.engine, self.lengths
        for _ in range(passes):
            for key in [key for key, reply in engine.replies.items() if reply.summary]:
                reply = engine.replies.pop(key)
                self.live[reply.request.tenant] -= 1
                self.ended_usage[reply.request.tenant] += usage_of(reply)
            for tenant, count in self.counts.items():
                owner = {"tenant": tenant, "tenant_weight": weights[tenant]}
                for _ in range(count - self.live[tenant]):
                    # Equal answers would end in waves, which only a far longer run evens out.
                    max_tokens = self.rng.randint(1, 2 * mean_answer - 1)
                    engine.submit(prompt(self.rng, length), max_tokens=max_tokens, **owner)
                self.live[tenant] = count
            engine.step()


def usage_of(reply):
    """Tokens that are computed again after a preemption are not part of this."""
    return len(reply.request.prompts[0]) + len(reply.tokens[0]) if reply.tokens else 0


LIMITS = {
    "one row": ({"sequences": 1}, (4, 3)),
    "rows": ({"sequences": 8}, (24, 16)),
    "tokens": ({"tokens": 16}, (24, 16)),
    "prefill alone": ({}, (60, 1)),
    "pages": ({"pages": 160}, (24, 16)),
    "pages, with long answers": ({"pages": 160}, (8, 48)),
    "pages and tokens": ({"pages": 400, "tokens": 32}, (32, 32)),
}


@pytest.mark.parametrize(
    "clients", [(24, 24), pytest.param((20, 60), marks=pytest.mark.external)], ids=str
)
@pytest.mark.parametrize("limit", LIMITS)
def test_weights_of_two_and_one_get_tokens_two_to_one(limit, clients):
    limits, lengths = LIMITS[limit]
    engine = counting(**{"sequences": 64, "tokens": 64} | limits)
    busy = Clients(engine, dict(zip(("heavy", "light"), clients, strict=True)), lengths)
    shares = busy.shares({"heavy": 2, "light": 1}, 4000 if limit == "one row" else 1200)
    assert shares["heavy"] / shares["light"] == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("limit", ["rows", "prefill alone", "pages"])
def test_any_weights_hold_and_new_ones_take_over_while_the_tenants_stay_busy(limit):
    limits, lengths = LIMITS[limit]
    engine = counting(**{"sequences": 64, "tokens": 64} | limits)
    busy = Clients(engine, dict.fromkeys("abc", 20), lengths)
    for weights in {"a": 1, "b": 1.5, "c": 2.5}, {"a": 5, "b": 2, "c": 3}:
        dues = {tenant: weight / sum(weights.values()) for tenant, weight in weights.items()}
        assert busy.shares(weights, 800) == pytest.approx(dues, rel=0.1)


def test_rows_that_a_heavy_tenant_cannot_use_go_to_others_and_are_not_saved_up():
    engine = counting(sequences=9, tokens=64)
    heavy = {"tenant": "heavy", "tenant_weight": 2, "max_tokens": FOREVER}
    few, light = engine.submit(n=2, **heavy), engine.submit(n=20, tenant="l", max_tokens=FOREVER)
    engine.run(100)
    assert engine.runner.served[-1] == {few: 2, light: 7}
    engine.submit(n=20, **heavy)
    engine.run(15)
    assert total(engine.runner.served[-10:])[light] == pytest.approx(30, abs=1)


@pytest.mark.parametrize("limits", [{"sequences": 8}, {"pages": 160}], ids=str)
def test_a_light_tenants_short_request_starts_soon_beside_a_heavy_flood(limits):
    engine, rng = counting(**{"sequences": 64, "tokens": 64} | limits), random.Random(0)
    for _ in range(60):
        engine.submit(prompt(rng, 40), max_tokens=400, tenant="heavy", tenant_weight=10)
    engine.run(30)
    key = engine.submit(prompt(rng, 4), max_tokens=1, tenant="light")
    assert engine.steps_to_first_token(key) <= A_FEW


def test_a_summary_counts_only_its_tenants_requests_and_the_operators_counts_all():
    engine = counting()
    engine.submit(adapter=ref("shared"))
    engine.drain()
    keys = [engine.submit(adapter=ref("shared"), tenant=name) for name in ("a", "b", "b", "")]
    engine.drain()
    summaries = [engine.replies[key].summary for key in keys]
    assert [summary.max_requests for summary in summaries] == [1, 2, 2, 4]
    assert [summary.mean_requests for summary in summaries] == [1, 2, 2, 4]
