import pytest

from engines.trtllm import watchdog
from engines.trtllm.watchdog import Watchdog
from tests.engines.trtllm.work import Clock


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch, watchdog)


def test_prefill_is_progress_until_the_prompt_is_used_up(clock):
    dog, stalls = Watchdog(), []
    dog.watch(prompt_tokens=100)
    for _ in range(4):
        clock.now += 10
        dog.on_prefill(50)
        stalls.append(dog.stalled_for)
    assert stalls == [0, 0, 10, 20]


def test_clients_that_give_up_do_not_hide_a_stall_and_idle_time_is_not_one(clock):
    dog = Watchdog()
    for _ in range(3):
        watched = dog.watch(1)
        clock.now += 10
        dog.forget(watched)
        clock.now += 100
        assert dog.stalled_for == 0
    watched = dog.watch(1)
    assert dog.stalled_for == 30
    dog.on_response(watched, tokens=1, finished=False)
    assert dog.stalled_for == 0
