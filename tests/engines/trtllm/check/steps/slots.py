"""Far more adapters are asked for at once than the device has slots, and each gets its answer."""

from tests.engines.trtllm.check.steps import serving
from tests.support.models import make_adapter
from tests.support.oracle import Oracle

NAMES = [f"adapter-{index}" for index in range(24)]
# A slot of rank 64 takes 1.3 MiB, so there are two. By their size alone they would hold 16 of these
# adapters of rank 8, but 1.3's CUDA graphs take one for each slot (TensorRT-LLM#8279).
TWO_SLOTS = ("--adapter-memory", "3MiB", "--adapter-host-memory", "64MiB")


def test_more_adapters_than_slots(model, tmp_path, record_property):
    for seed, name in enumerate(NAMES):
        make_adapter(model, tmp_path / name, seed=seed)
    with serving.serve(model, "--adapters", tmp_path, *TWO_SLOTS) as server:
        answers = serving.at_once(
            lambda name: serving.complete(server, name, max_tokens=48, logprobs=0), NAMES
        )
        evictions = server.metric("loraplex_adapter_cache_evictions_total", tier="device")
        assert server.http.get("/health").status_code == 200
    assert evictions, "all the adapters fitted on the device, so this showed nothing"
    for name, answer in zip(NAMES, answers, strict=True):
        assert answer.usage.completion_tokens == 48
        error = serving.error_of(answer.choices[0], Oracle(model, tmp_path / name))
        assert error <= serving.TOLERANCE["float16"], f"{name} differs from PEFT"
    record_property("slots", f"{len(NAMES)} adapters through 2 slots, {evictions:.0f} evictions")
