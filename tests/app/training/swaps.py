"""A trainer that swaps its policy again and again, while clients ask for rollouts."""

import asyncio
import itertools
import shutil
from contextlib import asynccontextmanager

import pytest

from adapters.sources.folders import SETTLE_SECONDS

PROMPT = list(range(10, 30))
STALENESS = 4
CLIENTS = 4


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)


async def rollout(http, model, **fields):
    """Send what TRL's asynchronous trainer sends."""
    body = {"model": model, "prompt": PROMPT, "max_tokens": 4, "n": 1, "seed": 2**62, "logprobs": 8}
    body |= {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "repetition_penalty": 1.0}
    body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    body |= {"stop_token_ids": [2], "cache_salt": model}
    answer = await http.post("/v1/completions", json=body | fields)
    assert answer.status_code == 200, answer.text
    return answer.json()


class Trainer:
    """It publishes `versions` in turn: each under a new name as TRL does, and under one name too.

    `oracles` has PEFT's model for each version, against which every answer is checked.
    """

    def __init__(self, http, folder, versions, oracles):
        self.step = 0
        self.rollouts = 0
        self._http, self._folder, self._versions, self._oracles = http, folder, versions, oracles
        self._expected = {}
        self._answered = {}

    async def train(self, steps):
        # The folders are written ahead, since the server waits for each fresh one to settle.
        for step in range(self.step + 1, self.step + steps + 1):
            shutil.copytree(self._versions[step % len(self._versions)], self._path(step))
        await asyncio.sleep(SETTLE_SECONDS)
        last = self.step + steps
        await self._swap()
        async with self._clients():
            while self.step < last:
                # TRL drops rollouts that are too stale. Here the trainer waits for them instead.
                await until(lambda: min(self._answered.values()) > self.step - STALENESS + 1)
                await until(lambda: max(self._answered.values()) == self.step)
                await self._swap()

    async def _swap(self):
        step = self.step + 1
        path = str(self._path(step))
        await self._post("/pause?mode=keep&clear_cache=false")
        await self._post("/v1/load_lora_adapter", lora_name=f"policy-v{step}", lora_path=path)
        await self._post("/load_lora_adapter", lora_name="latest", lora_path=path)
        await self._post("/resume")
        if (stale := step - STALENESS - 1) > 0:
            await self._post("/v1/unload_lora_adapter", lora_name=f"policy-v{stale}")
        if stale > 1:
            shutil.rmtree(self._path(stale - 1))
        if step % 10 == 0:
            (await self._http.get("/metrics")).raise_for_status()
        self.step = step

    @asynccontextmanager
    async def _clients(self):
        self._answered = dict.fromkeys(range(CLIENTS), self.step - 1)
        done = asyncio.Event()
        async with asyncio.TaskGroup() as clients:
            for client in range(CLIENTS):
                clients.create_task(self._ask_until(done, client))
            yield
            done.set()

    async def _ask_until(self, done, client):
        for turn in itertools.count(client):
            if done.is_set():
                return
            step = self.step
            if turn % 4:
                self._check(await rollout(self._http, f"policy-v{step}"), [step])
            else:
                answer = await rollout(self._http, "latest")
                self._check(answer, range(step, self.step + 2))
            self.rollouts += 1
            self._answered[client] = step

    def _check(self, answer, steps):
        """Assert that the whole answer comes from the policy of one of these steps."""
        (choice,) = answer["choices"]
        candidates = []
        for step in steps:
            key = step % len(self._oracles), tuple(choice["token_ids"])
            if key not in self._expected:
                self._expected[key] = self._oracles[key[0]].logprobs(PROMPT, choice["token_ids"])
            candidates.append(pytest.approx(self._expected[key], abs=1e-3))
        assert choice["logprobs"]["token_logprobs"] in candidates

    def _path(self, step):
        return self._folder / f"policy-v{step}"

    async def _post(self, path, **body):
        answer = await self._http.post(path, json=body or None)
        assert answer.status_code == 200, answer.text
