"""An adapter on each projection alone, and one on all of them, answers as PEFT does."""

import pytest

from tests.adapters.folders import PROJECTIONS
from tests.engines.trtllm.check.steps import serving
from tests.support.models import make_adapter
from tests.support.oracle import Oracle

TARGETS = {name: [name] for name in PROJECTIONS} | {"all": PROJECTIONS}


@pytest.mark.parametrize("dtype", serving.TOLERANCE)
def test_adapters_match_peft(dtype, tmp_path, record_property):
    model, tolerance = serving.make_checkpoint(tmp_path / "model", dtype), serving.TOLERANCE[dtype]
    base, adapters = Oracle(model), tmp_path / "adapters"
    oracles = {"base": base}
    for seed, (name, targets) in enumerate(TARGETS.items()):
        make_adapter(model, adapters / name, seed=seed, target_modules=targets, strength=0.08)
        oracles[name] = Oracle(model, adapters / name)
    with serving.serve(model, "--adapters", adapters) as server:
        choices = {name: serving.complete(server, name, logprobs=0).choices[0] for name in oracles}
    errors = {name: serving.error_of(choices[name], oracles[name]) for name in oracles}
    listed = ", ".join(f"{name.removesuffix('_proj')} {e:.3f}" for name, e in errors.items())
    record_property("errors", f"{dtype}, error in log-probability (limit {tolerance}): {listed}")
    if wrong := [name for name, error in errors.items() if not error <= tolerance]:
        pytest.fail(f"these differ from PEFT: {', '.join(wrong)}")
    # The comparison means something only if leaving an adapter out would not pass it.
    assert min(serving.error_of(choices[name], base) for name in TARGETS) > 2 * tolerance
