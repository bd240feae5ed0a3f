import asyncio

import pytest

from app.errors import ApiError
from app.generation.json_schema import json_grammar
from app.sandbox import limits
from app.sandbox.lane import Lane
from app.sandbox.messages import RenderJob
from engines.protocol import Grammar
from tests.app.support import is_gone
from tests.support.schemas import chain_of_arrays, optional_properties

ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
ORDINARY = json_grammar(optional_properties(3))


def job(template, content="hello"):
    return RenderJob(template, [{"role": "user", "content": content}], {}).pack()


def slow_grammar(number=0):
    return json_grammar(optional_properties(12_000, prefix=f"p{number}_"))


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110 (a process gives no event)
            await asyncio.sleep(0.01)


async def cancel(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ 'ab ' * 200000000 }}", "80 MiB of memory"),
        ("{{ 'ab ' * 2000000 }}", "over 2 MiB"),
        (ENDLESS, "2 s of CPU time"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ cycler.__init__.__globals__.os.getpid() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ '\\ud800' }}", "surrogates"),
        ("{% if %}", "template"),
    ],
)
async def test_a_bad_template_is_a_400_that_is_remembered(sandbox, begun, template, words):
    counts = []
    for _ in range(2):
        with pytest.raises(ApiError, match=words) as caught:
            await sandbox.render(job(template))
        assert (caught.value.status, caught.value.param) == (400, "messages")
        counts.append(len(begun))
    assert counts[0] == counts[1]
    assert await sandbox.render(job("{{ messages[0].content }}")) == "hello"


async def test_a_schema_that_overflows_the_stack_is_a_400(sandbox):
    with pytest.raises(ApiError, match="nested too deeply"):
        await sandbox.check(json_grammar(chain_of_arrays(3000)))
    await sandbox.check(json_grammar(chain_of_arrays(200)))


async def test_a_grammar_may_name_the_models_added_tokens(sandbox):
    await sandbox.check(Grammar("lark", 'start: <[151657]> "a" <tool_call>'))
    with pytest.raises(ApiError, match="cannot be compiled"):
        await sandbox.check(Grammar("lark", "start: missing"))


async def test_the_largest_conversation_is_rendered(sandbox):
    text = "a" * 4 * 2**20 + "🦜"
    assert await sandbox.render(job("[{{ messages[0].content }}]", text)) == f"[{text}]"


async def test_identical_jobs_run_once_even_if_one_client_leaves(sandbox, begun):
    leaving, *staying = [asyncio.create_task(sandbox.check(ORDINARY)) for _ in range(5)]
    await asyncio.sleep(0)
    leaving.cancel()
    await asyncio.gather(*staying)
    count = len(begun)
    await sandbox.check(ORDINARY)
    assert len(begun) == count == 1


async def test_verdicts_are_bounded(sandbox, begun, monkeypatch):
    monkeypatch.setattr(limits, "VERDICTS", 2)
    for number in (1, 2, 3, 3, 1):
        await sandbox.check(json_grammar({"const": number}))
    assert len(begun) == 4


async def test_a_job_is_killed_when_its_client_leaves_and_is_not_held_against_it(sandbox, begun):
    for count in (1, 2):
        task = asyncio.create_task(sandbox.render(job(ENDLESS)))
        await until(lambda count=count: len(begun) == count)
        begun[-1].suspend()  # Now nothing but a kill can end it.
        await cancel([task])
        await until(lambda: is_gone(begun[-1]))


async def test_floods_of_slow_jobs_do_not_hold_ordinary_ones(sandbox, begun):
    await sandbox.check(json_grammar({}))
    flood = [asyncio.create_task(sandbox.check(slow_grammar(i))) for i in range(30)]
    flood += [asyncio.create_task(sandbox.render(job(ENDLESS, str(i)))) for i in range(30)]
    await until(lambda: len(begun) > 4)
    await asyncio.gather(sandbox.check(ORDINARY), sandbox.render(job("fine")))
    assert len(begun) < 30 and not any(task.done() for task in flood)
    await cancel(flood)


async def test_time_without_a_cpu_is_a_503_and_never_a_400(sandbox, begun, monkeypatch):
    await sandbox.render(job("warm"))
    begun[0].suspend()
    with monkeypatch.context() as patch, pytest.raises(ApiError) as caught:
        patch.setattr(limits, "WAIT_SECONDS", limits.CPU_SECONDS + 0.5)
        await sandbox.render(job("fine"))
    assert caught.value.status == 503 and "Retry-After" in caught.value.headers
    assert await sandbox.render(job("fine")) == "fine"


async def test_processes_that_are_killed_from_outside_are_replaced(sandbox, begun):
    await sandbox.render(job("warm"))
    fork_server = begun[0].parent()
    await until(lambda: len(fork_server.children()) == 4)
    family = [fork_server, *fork_server.children()]
    for process in family:
        process.kill()
    await until(lambda: all(map(is_gone, family)))
    await asyncio.sleep(0.05)
    assert await sandbox.render(job("fine")) == "fine"


async def test_closing_ends_the_processes_and_the_waits(sandbox, begun):
    task = asyncio.create_task(sandbox.render(job(ENDLESS)))
    await until(lambda: begun)
    family = [begun[0].parent(), *begun[0].parent().children()]
    await sandbox.close()
    with pytest.raises(ApiError) as caught:
        await asyncio.wait_for(task, limits.WAIT_SECONDS / 2)
    assert caught.value.status == 503
    await until(lambda: all(map(is_gone, family)))


async def test_the_processes_fit_in_300_mb_with_all_their_caps_reached(sandbox, begun):
    await sandbox.check(ORDINARY)
    fork_server = begun[0].parent()
    await until(lambda: len(fork_server.children()) == 4)
    idle = sum(process.memory_info().rss for process in [fork_server, *fork_server.children()])
    assert idle + 3 * limits.FIRST_MEMORY_BYTES + limits.MEMORY_BYTES < 300e6
    assert not any("torch" in part.path for part in fork_server.memory_maps())


async def test_a_lane_prefers_the_group_with_less_time_and_alternates_inside_one():
    lane, order = Lane(1), []

    async def run(group, name):
        await lane.enter(group)
        order.append(name)
        await asyncio.sleep(0.001)
        lane.leave()

    tasks = [asyncio.create_task(run("flood", number)) for number in range(6)]
    tasks.append(asyncio.create_task(run("quiet", "quiet")))
    await asyncio.sleep(0)
    tasks[2].cancel()
    await asyncio.wait(tasks)
    assert order == [0, "quiet", 5, 1, 4, 3] and not lane.busy
