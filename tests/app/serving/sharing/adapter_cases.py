"""Adapters that find no room, are too large, or cannot be read."""

import asyncio
import fcntl
import secrets
import shutil
import signal
from contextlib import AsyncExitStack, asynccontextmanager

from tests.app.serving.sharing.target import (
    ADAPTERS,
    PATIENCE,
    PINNED,
    READ_TIMEOUT,
    STREAMED,
    completion,
)


@asynccontextmanager
async def unopenable(folder):
    """Hold a lease on the adapter's weights, so that `open` blocks as on a dead network mount.

    Linux ends the lease 45 s after the first `open`. The block gets a way to ask if there was one.
    """
    with (folder / "adapter_model.safetensors").open("rb") as file:
        # The holder is told of an `open` by a signal, and the default one would end this process.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        yield lambda: fcntl.fcntl(file, fcntl.F_GETLEASE) != fcntl.F_WRLCK


@asynccontextmanager
async def new_adapter(target):
    """Yield the name of an adapter that the front end has checked, but the engine never read."""
    name = f"new-{secrets.token_hex(4)}"
    staged = shutil.copytree(target.served / PINNED, target.served.parent / name)
    staged.rename(target.served / name)
    try:
        await target.expect((200,), {"model": name, "prompt": "the"}, "/tokenize")
        yield name
    finally:
        shutil.rmtree(target.served / name)


async def cold_adapter_while_every_place_streams(target):
    async with AsyncExitStack() as streams:
        for name in STREAMED:
            async with asyncio.timeout(PATIENCE):
                await streams.enter_async_context(target.streaming(completion(name, 8000)))
        async with new_adapter(target) as cold:
            await target.expect((200,), completion(cold))
        await target.expect((200,), completion(STREAMED[-1]))


async def adapter_over_its_budget(target):
    async def refused():
        answer = await target.expect((400,), completion("over-budget"))
        assert "--adapter-" in answer.text, f"the flag is not named: {answer.text[:200]}"

    await refused()
    async with unopenable(target.served / "over-budget") as was_opened:
        for _ in range(13):
            await refused()
        assert not was_opened(), "the same version was read again"


async def reads_that_never_return(target):
    async def hang():
        async with new_adapter(target) as name, unopenable(target.served / name) as was_opened:
            await target.expect((503,), completion(name), within=READ_TIMEOUT + PATIENCE)
            assert was_opened(), "the 503 had another cause"

    async def load_another():
        await asyncio.sleep(5)
        async with new_adapter(target) as name:
            await target.expect((200,), completion(name))

    await asyncio.gather(hang(), hang(), load_another())


async def ranks_taking_turns(target):
    """The ordinary requests use these adapters too, and would get wrong tokens after a bad move."""
    for name in ADAPTERS:
        await target.expect((200,), completion(name))


CASES = [
    cold_adapter_while_every_place_streams,
    adapter_over_its_budget,
    reads_that_never_return,
    ranks_taking_turns,
]
