"""examples/grpo.py: TRL's own trainer, on the real model, against a real server."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.models import REAL_MODEL
from tests.support.server import ROOT, Server

STEPS = 6


@pytest.mark.external
@pytest.mark.timeout(1800)
def test_trl_trains_on_rollouts_and_agrees_with_the_server_after_every_swap(tmp_path):
    flags = ["--allow-runtime-lora-updating", "--logprobs-mode", "processed_logprobs"]
    with Server(REAL_MODEL, *flags, "--kv-cache-memory", "512MiB") as server:
        done = subprocess.run(
            [sys.executable, ROOT / "examples/grpo.py", server.url, "--output", tmp_path],
            env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"},
            capture_output=True,
            text=True,
        )
        print(done.stdout)
        assert done.returncode == 0, done.stderr
        failed = server.metric("loraplex_http_responses_total") - sum(
            server.metric("loraplex_http_responses_total", status=status)
            for status in ("200", "499")  # The trainer cancels its last rollouts.
        )
    assert failed == 0
    assert "/metrics" not in done.stderr
    rows = [line.split() for line in done.stdout.splitlines() if line.startswith("trl-policy-v")]
    names, lengths, gaps, stale_gaps = zip(*rows, strict=True)
    assert list(names) == [f"trl-policy-v{version}" for version in range(1, STEPS + 2)]
    assert max(map(float, gaps)) < 1e-3
    assert min(map(float, stale_gaps[1:])) > 1e-2
    assert float(lengths[-1]) < float(lengths[0])
    # The first batch is never stale, so TRL's own loss must have seen the server's figures too.
    state = json.loads((tmp_path / f"checkpoint-{STEPS}/trainer_state.json").read_text())
    assert state["log_history"][0]["sampling/sampling_logp_difference/max"] < 1e-3
