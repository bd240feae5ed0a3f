"""Requests that come together share the executor's steps, whatever their adapters."""

from tests.engines.trtllm.check.steps import serving
from tests.support.models import make_adapter

CLIENTS = 16
TOKENS = 100


def test_requests_share_steps(model, tmp_path, record_property):
    for seed in range(3):
        make_adapter(model, tmp_path / f"adapter-{seed}", seed=seed)
    names = ["base", *(folder.name for folder in tmp_path.iterdir())]
    with serving.serve(model, "--adapters", tmp_path) as server:

        def ask(name):
            assert serving.complete(server, name, TOKENS).usage.completion_tokens == TOKENS

        alone, _ = serving.requests_per_step(server, lambda: [ask(name) for name in names])
        crowd = names * (CLIENTS // len(names))
        together, steps = serving.requests_per_step(server, lambda: serving.at_once(ask, crowd))
    record_property(
        "ratio",
        f"requests a step: {alone:.1f} from one client, {together:.1f} from {CLIENTS}, whose "
        f"{CLIENTS * TOKENS} tokens took {steps:.0f} steps",
    )
    assert alone < 1.1
    # Batching only the requests of one adapter would reach 4.
    assert together > 6, "the requests were not coalesced"
    # The ratio is loraplex's estimate, but the steps are the executor's own count.
    assert TOKENS <= steps < CLIENTS * TOKENS / 6
