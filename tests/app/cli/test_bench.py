"""`loraplex bench` against a real server."""

import json
import subprocess
import sys

import pytest

from tests.support.models import TOKENIZER_SIZE
from tests.support.server import ROOT, free_port

SMALL = ("--vocab-size", TOKENIZER_SIZE, "--input-tokens", 48, "--output-tokens", 5)


def bench(*arguments):
    command = [sys.executable, "-m", "app", "bench", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_bench_prints_a_table_and_writes_json(server, tmp_path):
    def generated():
        return server.metric("loraplex_usage_tokens_total", model="green", kind="completion")

    before = generated()
    load = ("--clients", 3, "--requests", 6, "--adapters", 3, "--n", 2)
    done = bench(f"{server.url}/v1", *SMALL, *load, "--json", tmp_path / "out.json")
    assert done.returncode == 0, done.stderr
    [result] = json.loads((tmp_path / "out.json").read_text())["results"]
    assert result["tokens_per_second"] == sorted(result["runs"])[1] > 0
    assert f"{result['tokens_per_second']:,.1f}" in done.stdout
    assert 0 < result["first_token_ms"]["median"] <= result["first_token_ms"]["p99"]
    # Two requests in each of three runs, each of two choices of five tokens; the rest is warm-up.
    assert 60 < generated() - before <= 60 + 1 + 20


def test_neighbour_reports_the_quiet_client_and_what_the_flood_got(server, tmp_path):
    load = ("--workload", "cpu-neighbour", "--adapters", 3, "--adapter-pattern", "*")
    few = ("--requests", 3, "--runs", 1)
    done = bench(server.url, *SMALL, *load, *few, "--json", tmp_path / "out.json")
    assert done.returncode == 0, done.stderr
    [result] = json.loads((tmp_path / "out.json").read_text())["results"]
    for quiet in result["neighbour"]["alone"], result["neighbour"]["beside"]:
        assert (quiet["no_first_token"], quiet["failures"]) == (0, {})
        assert 0 < quiet["first_token_ms"]["p99"] <= quiet["longest_first_token_ms"]
    for part in result["neighbour"]["flood"]:
        assert part["answered"] and not part["failures"], part
        assert part["name"] in done.stdout
    assert "in the flood" in done.stdout
    assert f"the flood got {result['tokens_per_second']:,.1f} tokens/s" in done.stdout


def test_a_second_benchmark_finds_nothing_in_the_prefix_cache(server):
    before = server.metric("loraplex_prompt_tokens_total", source="cached")
    for _ in range(2):
        assert bench(server.url, *SMALL, "--clients", 2, "--requests", 2).returncode == 0
    assert server.metric("loraplex_prompt_tokens_total", source="cached") == before


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--workload", "mixed"], "needs 32 adapters named r16-*, and the server has 0"),
        (["--workload", "fast"], "choose from custom, base"),
        (["--json", "no/such/folder.json"], "a folder that exists"),
        ([*SMALL, "--output-tokens", 5000], "answered 400"),
    ],
)
def test_a_benchmark_that_cannot_run_gives_the_reason_and_no_figure(server, arguments, reason):
    done = bench(server.url, *arguments)
    assert (done.returncode, done.stdout) == (1, "")
    assert reason in done.stderr
    assert "Traceback" not in done.stderr


def test_a_server_that_is_not_there_is_one_line():
    done = bench(f"127.0.0.1:{free_port()}")
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert "failed" in line
