from collections import Counter

import pytest

from app.cluster.choice import choose_replica

KEYS = [str(key) for key in range(4096)]


def homes(names):
    return {key: choose_replica(key, dict.fromkeys(names, 0), 8) for key in KEYS}


def test_keys_spread_evenly_whatever_the_order_of_the_replicas():
    assert homes("abcd") == homes("dcba")
    assert min(Counter(homes("abcd").values()).values()) > 0.9 * len(KEYS) / 4


def test_only_a_lost_replicas_keys_move():
    before, after = homes("abcd"), homes("abc")
    assert {before[key] for key in KEYS if before[key] != after[key]} == {"d"}


@pytest.mark.parametrize(
    ("at_home", "elsewhere", "stays"),
    [(7, 0, True), (8, 7, False), (8, 8, True), (125, 100, True), (126, 100, False)],
)
def test_a_key_leaves_a_busy_replica_only_for_one_that_is_better(at_home, elsewhere, stays):
    home = homes("ab")["0"]
    loads = {"a": elsewhere, "b": elsewhere} | {home: at_home}
    assert (choose_replica("0", loads, 8) == home) == stays
