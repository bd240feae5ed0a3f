"""The scripts under benchmarks/."""

import sys
from dataclasses import replace
from xml.etree import ElementTree

import msgspec
import psutil
import pytest

from adapters.formats import read_adapter
from app.cli.bench.result import FloodPartResult, Latency, NeighbourResult, QuietResult, Result
from app.cli.bench.workloads import WORKLOADS, BenchError
from benchmarks import chart, gpu, make_model, results
from benchmarks.comparison import Comparison
from benchmarks.servers import ROOT, DetachedServer
from tests.adapters.folders import shape_of

HEALTHY = [sys.executable, "-m", "http.server", "--bind", "127.0.0.1", "{port}"]


def row(column, rate, *, time="1", sitting="a"):
    result = Result(WORKLOADS["mixed"], rate, [rate], Latency(50, 900), Latency(7, 40), 1, 0, 0.2)
    return results.Row(
        column=column, result=result, hardware="H200", sitting=sitting, time=time, ready_seconds=30
    )


def test_the_newest_measurement_of_a_row_replaces_earlier_ones(tmp_path):
    results.write([row("loraplex", 5000, time="2")], tmp_path / "new.json")
    results.write([row("loraplex", 3000), row("vLLM", 2500)], tmp_path / "old.json")
    merged = results.read([tmp_path / "new.json", tmp_path / "old.json"])
    assert "| `mixed` | 5,000 | 2,500 | 2.00 | 6,400 |" in results.markdown(merged)


def test_a_ratio_across_sittings_is_marked_in_the_table_and_left_out_of_the_chart():
    rows = [row("loraplex", 5000), row("vLLM", 2500, sitting="b")]
    assert "(2.00, from two sittings)" in results.markdown(rows)
    assert "2.00" not in chart.draw(rows)


def test_the_charts_bars_are_to_scale():
    svg = ElementTree.fromstring(chart.draw([row("loraplex", 5000), row("<peer>", 2500)]))
    *_, ours, theirs = svg.findall("{*}rect")
    assert float(ours.get("width")) == 2 * float(theirs.get("width"))
    assert "<peer>" in svg.itertext()


def neighbour_row():
    alone = QuietResult(400, Latency(8, 9), 12, Latency(4, 5), 0, {})
    beside = QuietResult(3, Latency(900, 19_000), 20_000, None, 1, {"429": 2})
    flood = [FloodPartResult("slow schemas", 0, 0, None, {"400": 7}, "too slow")]
    plain = row("vLLM", 9000)
    neighbour = NeighbourResult(alone, beside, flood)
    result = replace(plain.result, workload=WORKLOADS["neighbour"], neighbour=neighbour)
    return msgspec.structs.replace(plain, result=result)


def test_neighbour_gets_tables_of_its_own_and_stays_out_of_the_throughput_table(tmp_path):
    results.write([row("loraplex", 5000), neighbour_row()], tmp_path / "gpu.json")
    text = results.markdown(results.read([tmp_path / "gpu.json"]))
    assert "| vLLM | alone | 400 | 8.0 / 9.0 | 12.0 | 4.0 / 5.0 | 0 |" in text
    assert "| 3 | 900 / 19,000 | 20,000 | - | no first token (1), 429 (2) |" in text
    assert "| vLLM | slow schemas | 0 | 0 | - | 400 (7) |" in text
    assert "no request with slow schemas was answered (too slow)" in text
    assert "| `neighbour` |" not in text
    assert "Output tokens" not in results.markdown([neighbour_row()])


@pytest.mark.parametrize("name", ["gpu.json", "cpu.json"])
def test_saved_results_give_the_saved_tables(name):
    file = ROOT / "benchmarks" / "results" / name
    assert results.markdown(results.read([file])) == file.with_suffix(".md").read_text()


def test_each_gpu_workload_has_one_vllm_server():
    served = [name for _, names in gpu.PEER_SERVERS.values() for name in names]
    assert sorted(served) == sorted(workload.name for workload in gpu.GPU)


def test_adapters_that_share_a_file_are_still_different_adapters(tiny_model, tmp_path):
    make_model.write_adapters(tmp_path, "mix", 6, [8, 16], make_model.Shape.of(tiny_model), files=2)
    folders = sorted(tmp_path.iterdir())
    infos = [read_adapter(folder, shape_of(tiny_model)).info for folder in folders]
    assert [info.ranks for info in infos] == [(8,), (16,)] * 3
    assert len({info.digest for info in infos}) == 6
    assert len({(folder / "adapter_model.safetensors").stat().st_ino for folder in folders}) == 2


def test_another_checkout_serves_its_own_column(tmp_path):
    (tmp_path / "old" / "app").mkdir(parents=True)
    (tmp_path / "old/app/__init__.py").touch()
    (tmp_path / "old/app/__main__.py").write_text("raise SystemExit('the old code ran')")
    call = ["run", "--work", tmp_path / "work", "--out", tmp_path / "out"]
    call += ["--checkout", ROOT, "--checkout", tmp_path / "old"]
    comparison = Comparison("gpu", gpu.parse([*map(str, call)]), "no GPU")
    assert list(comparison.variants) == ["loraplex", "loraplex (old)"]
    comparison.run_loraplex("loraplex (old)", [], [])
    assert "the old code ran" in (tmp_path / "out" / "loraplex.log").read_text()


def test_a_later_call_finds_a_detached_server_and_stops_it(tmp_path):
    (tmp_path / "health").touch()
    DetachedServer(tmp_path).start(HEALTHY)
    found = DetachedServer(tmp_path)
    try:
        assert found.wait(60) > 0
        [child] = psutil.Process(int((tmp_path / "pid").read_text())).children()
    finally:
        found.stop()
    assert not found.running
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE


def test_a_server_that_exits_is_noticed_and_its_log_kept(tmp_path):
    server = DetachedServer(tmp_path)
    server.start([sys.executable, "-c", "raise SystemExit('out of ' + 'memory')"])
    with pytest.raises(BenchError, match="has exited"):
        server.wait(60)
    assert "out of memory" in server.log_tail()


def test_the_gpu_comparison_runs_scaled_down(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    call = ["run", "--small", "--sides", "us", "--runs", "1", "--workloads", "churn", "churn-ranks"]
    call += ["--tokenizer", tiny_model, "--work", tmp_path / "work", "--kv-cache-bytes", 2**24]
    assert gpu.main([*map(str, call), "--out", str(tmp_path / "first")]) == 0
    measured = results.read([tmp_path / "first" / "gpu.json"])
    assert [each.key for each in measured] == [("loraplex", "churn"), ("loraplex", "churn-ranks")]
    assert measured[0].promotion["from_host_ms"] > 0

    assert gpu.main([*map(str, call), "--out", str(tmp_path / "second"), "--missing"]) == 0
    assert results.read([tmp_path / "second" / "gpu.json"]) == measured
