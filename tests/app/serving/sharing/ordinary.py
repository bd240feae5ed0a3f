"""Ordinary requests, each of which must get the answer that it got from the quiet server."""

import json
import random
from collections import Counter

from tests.app.serving.sharing.target import ADAPTERS, chat, completion, json_schema
from tests.app.support import events

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "word": {"type": "string", "maxLength": 4}},
    "required": ["ok", "word"],
}


def bodies(model):
    long_prompt = list(range(3, 303))
    return {
        # An answer names its seed, so even a greedy request needs one to be repeated exactly.
        "greedy": completion(model, 12, temperature=0, seed=0, logprobs=1, ignore_eos=True),
        "seeded": completion(model, 8, prompt=long_prompt, seed=1, n=3, logprobs=0),
        "streamed": completion(model, 12, seed=2, stream=True),
        "chat": chat(model, seed=3, logprobs=True),
        "schema": chat(model, 16, seed=4, logprobs=True, response_format=json_schema(SCHEMA)),
    }


class Ordinary:
    def __init__(self):
        models = ["base", "own-template", *ADAPTERS]
        self._bodies = {(m, kind): body for m in models for kind, body in bodies(m).items()}
        self._expected = {}
        self._random = random.Random(0)
        self.sources = Counter()
        """This counts where the adapters were when the requests came: device, host or disk."""

    async def learn_answers(self, target):
        for key in self._bodies:
            self._expected[key], _ = await self._ask(target, key)
        greedy = {str(self._expected[model, "greedy"]) for model in ["base", *ADAPTERS]}
        assert len(greedy) == 1 + len(ADAPTERS), "two models give the same answer"

    async def ordinary_request(self, target):
        key = self._random.choice(list(self._bodies))
        answer, source = await self._ask(target, key)
        assert answer == self._expected[key], f"{key} got other tokens than from the quiet server"
        self.sources[source] += 1

    async def _ask(self, target, key):
        """Return the choices, with their log-probabilities, and the adapter's source."""
        text = (await target.expect((200,), self._bodies[key])).text
        if self._bodies[key].get("stream"):
            *chunks, end = events(text.split("\n"))
            assert end == "[DONE]" and all("choices" in chunk for chunk in chunks), text[-200:]
            return "".join(each["text"] for chunk in chunks for each in chunk["choices"]), None
        answer = json.loads(text)
        return answer["choices"], answer["batching"].get("adapter_source")
