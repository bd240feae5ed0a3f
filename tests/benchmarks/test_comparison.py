"""The scripts under benchmarks/."""

import sys
import tarfile
from dataclasses import replace
from xml.etree import ElementTree

import msgspec
import psutil
import pytest
import torch

from adapters.formats import read_adapter
from app.cli.bench.load import Measurement
from app.cli.bench.result import FloodPartResult, Latency, NeighbourResult, QuietResult, Result
from app.cli.bench.workloads import WORKLOADS, BenchError
from benchmarks import chart, gpu, make_model, results, variants
from benchmarks.servers import ROOT, DetachedServer, stop_all
from engines.native.models.loader import open_tensors
from tests.adapters.folders import shape_of
from tests.engines.native.driver import Driver
from tests.engines.native.models.families import HAS_EXPERTS

HEALTHY = [sys.executable, "-m", "http.server", "--bind", "127.0.0.1", "{port}"]


def row(column, rate, *, time="1", sitting="a", workload="mixed"):
    result = Result(WORKLOADS[workload], rate, [rate], Latency(50, 900), Latency(7, 40), 1, 0, 0.2)
    return results.Row(
        column=column, result=result, hardware="H200", sitting=sitting, time=time, ready_seconds=30
    )


def test_the_newest_measurement_of_a_row_replaces_earlier_ones(tmp_path):
    results.write([row("loraplex", 5000, time="2")], tmp_path / "new.json")
    results.write([row("loraplex", 3000), row("vLLM", 2500)], tmp_path / "old.json")
    merged = results.read([tmp_path / "new.json", tmp_path / "old.json"])
    assert "| `mixed` | 5,000 | 2,500 | 6,400 |" in results.markdown(merged)
    assert "| loraplex / vLLM | 2.00 |" in results.markdown(merged)


def test_a_format_is_compared_with_the_peer_in_that_format_and_without_adapters():
    rows = [row("loraplex", 5000), row("loraplex FP8", 7500), row("loraplex NF4", 4000)]
    rows += [row("vLLM", 2500), row("vLLM FP8", 3000), row("vLLM FP8", 6000, workload="base")]
    text = results.summary(results.merge(rows))
    assert "| loraplex FP8 / vLLM FP8 | - | 2.50 |" in text
    assert "| loraplex FP8 / vLLM FP8 with no adapter | - | 1.25 |" in text
    assert "| loraplex NF4 / loraplex | - | 0.80 |" in text
    assert "loraplex / vLLM FP8" not in text
    assert chart.main_columns(rows[:-1]) == ["loraplex", "loraplex FP8", "vLLM", "vLLM FP8"]


def test_a_flag_is_compared_with_the_same_format_without_it():
    names = ["loraplex", "loraplex --a", "loraplex FP8", "loraplex FP8 --a", "vLLM FP8"]
    assert results.pairs(names) == [
        ("loraplex FP8", "vLLM FP8"),
        ("loraplex --a", "loraplex"),
        ("loraplex FP8", "loraplex"),
        ("loraplex FP8 --a", "loraplex FP8"),
    ]


def test_the_table_gives_each_columns_weights_and_prefers_its_cold_start():
    change = msgspec.structs.replace
    rows = [change(row("loraplex", 5000), ready_seconds=70, shared_start=True)]
    rows += [change(row("loraplex", 200, workload="single"), ready_seconds=55, cold=True)]
    rows += [change(row("vLLM", 2500), ready_seconds=300, shared_start=True, weight_bytes=2**33)]
    text = results.summary(results.merge(rows))
    assert "| Weights, GiB | - | 8.0 |" in text
    assert "| Ready, s | 55, cold | at most 300 |" in text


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


@pytest.mark.parametrize("name", ["gpu", "cpu", "hybrid/gpu", "moe/gpu", "options/gpu"])
def test_saved_results_give_the_saved_tables(name):
    file = ROOT / "benchmarks" / "results" / f"{name}.json"
    assert results.markdown(results.read([file])) == file.with_suffix(".md").read_text()


@pytest.mark.parametrize("name", ["vllm", "bf16"])
def test_each_gpu_workload_has_one_server(name):
    served = [each for names in variants.VARIANTS[name].servers.values() for each in names]
    assert sorted(served) == sorted(workload.name for workload in gpu.GPU)


def sitting(tmp_path, *flags):
    call = ["run", "--work", tmp_path / "work", "--out", tmp_path / "out", *flags]
    return gpu.Sitting(gpu.parse([*map(str, call)]))


def test_another_shape_has_its_own_folders_adapters_and_variants(tmp_path):
    dense, moe = gpu.parse(["run"]), gpu.parse(["run", "--shape", "moe"])
    assert moe.work != dense.work and moe.out != dense.out and moe.peer_warm_ups
    plans = {plan.name: plan.adapters for plan in sitting(tmp_path, "--shape", "moe").plans}
    assert plans == {"vllm-base": {}, "vllm-r16": {"r16": 16}, "bf16": {"r16": 16}}
    with pytest.raises(SystemExit):
        gpu.parse(["run", "--shape", "moe", "--variants", "nf4"])


@pytest.mark.skipif(not HAS_EXPERTS, reason="transformers has neither family")
@pytest.mark.parametrize("name", ["hybrid-small", "moe-small"])
def test_a_generated_model_of_another_shape_is_served_with_its_adapter(name, tiny_model, tmp_path):
    make_model.write_model(tmp_path / "model", tiny_model, make_model.SHAPES[name])
    make_model.write_adapter(tmp_path / "own", 4, make_model.SHAPES[name])
    engine = Driver(tmp_path / "model", max_model_len=64)
    base, own = (engine.one([5, 6, 7], adapter) for adapter in (None, tmp_path / "own"))
    assert engine.info.model_impl == "fused" and base.logprobs != own.logprobs


@pytest.mark.parametrize("flags", [["--small"], ["--layers", "2"]])
def test_a_rehearsal_keeps_its_model_and_results_apart(flags):
    real, rehearsal = gpu.parse(["run"]), gpu.parse(["run", *flags])
    assert rehearsal.work != real.work
    assert rehearsal.out.is_relative_to(rehearsal.work)


def test_every_kv_cache_holds_its_workloads_but_not_the_flood(tmp_path):
    for plan in sitting(tmp_path).plans:
        token_bytes = 28 * 2 * 4 * 128 * (1 if plan.variant.has_fp8_kv else 2)
        for w in plan.workloads:
            tokens = w.clients * (w.input_tokens + w.n * w.output_tokens)
            assert tokens * token_bytes < plan.kv_cache_gib * 2**30
            assert w.input_tokens + w.output_tokens <= plan.max_model_len
            assert not w.flood or plan.kv_cache_gib == 3


@pytest.mark.parametrize("gib", [20, 73, 134])
def test_waves_fit_the_gpu_and_keep_the_close_columns_together(tmp_path, gib):
    waiting, waves = sitting(tmp_path).unfinished(), []
    while waiting:
        wave = variants.next_wave(waiting, gib, idle=True)
        assert len(wave) == 1 or 0 < sum(plan.gpu_gib for plan in wave) <= gib
        waiting = [plan for plan in waiting if plan not in wave]
        waves.append({plan.name for plan in wave})
    assert any({"bf16", "no-deterministic"} <= wave for wave in waves) == (gib > 20)


def test_a_quantised_copy_equals_the_model_quantised_whole(tiny_model, tmp_path):
    from tests.support.quantized import quantize_checkpoint

    make_model.write_model(tmp_path / "model", tiny_model, make_model.SHAPES["7b-small"])
    make_model.write_quantized(tmp_path / "shards", tmp_path / "model", "ct-w4a16")
    whole = open_tensors(quantize_checkpoint(tmp_path / "model", tmp_path / "whole", "ct-w4a16"))
    torch.testing.assert_close(open_tensors(tmp_path / "shards"), whole, atol=0, rtol=0)
    assert "pack-quantized" in (tmp_path / "shards" / "config.json").read_text()


def test_adapters_that_share_a_file_are_still_different_adapters(tiny_model, tmp_path):
    make_model.write_adapters(tmp_path, "mix", 6, [8, 16], make_model.Shape.of(tiny_model), files=2)
    folders = sorted(tmp_path.iterdir())
    infos = [read_adapter(folder, shape_of(tiny_model)).info for folder in folders]
    assert [info.ranks for info in infos] == [(8,), (16,)] * 3
    assert len({info.digest for info in infos}) == 6
    assert len({(folder / "adapter_model.safetensors").stat().st_ino for folder in folders}) == 2


def test_another_checkout_serves_its_own_column_and_is_not_tried_twice(tmp_path):
    (tmp_path / "old" / "app").mkdir(parents=True)
    (tmp_path / "old/app/__init__.py").touch()
    (tmp_path / "old/app/__main__.py").write_text("raise SystemExit('the old code ran')")
    for folder in ("model", "r16", "mix"):
        (tmp_path / "work" / folder).mkdir(parents=True)
    flags = ["--variants", "bf16", "--checkout", tmp_path / "old"]
    first = sitting(tmp_path, *flags)
    first.run()
    assert first.comparison.failures[0].startswith("loraplex (old)")
    assert "the old code ran" in (tmp_path / "out" / "failures.log").read_text()
    assert not sitting(tmp_path, *flags, "--missing").unfinished()
    assert sitting(tmp_path, *flags).unfinished()


def test_vllm_gets_the_flags_of_its_variant_and_only_the_adapters_it_needs(tiny_model, tmp_path):
    # vLLM needs a GPU, so this bundle has a program that only prints its arguments.
    program = tmp_path / "main.py"
    program.write_text("import sys; print('Model loading took 8.50 GiB for', *sys.argv[1:])")
    with tarfile.open(tmp_path / "bundle.tar.xz", "w:xz") as bundle:
        bundle.add(program, "vllm/entrypoints/cli/main.py")
    for folder in ("model", "mix"):
        (tmp_path / "work" / folder).mkdir(parents=True)
    shape = make_model.Shape.of(tiny_model)
    make_model.write_adapters(tmp_path / "work" / "r16", "r16", 40, [16], shape, files=1)
    found = sitting(tmp_path, "--variants", "vllm-fp8", "--bundle", tmp_path / "bundle.tar.xz")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PEER_SITE", str(tmp_path / "site"))
        found.run()
    lora_off, lora_on = found.comparison.servers()
    off, on = (
        (server.folder / "log").read_text().splitlines()[1] for server in (lora_off, lora_on)
    )
    assert "--quantization fp8" in off and "--enable-lora" not in off
    assert "--quantization fp8" in on and "--max-model-len 16384" in on
    assert "--max-loras 32 --max-lora-rank 16" in on
    assert "r16-031=" in on and "r16-032=" not in on
    assert lora_off.weight_bytes == 8.5 * 2**30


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


def test_stop_ends_the_chosen_servers_or_else_all(tmp_path):
    names = "vllm-base", "bf16", "bf16-old"
    servers = [sitting(tmp_path).comparison.server(name) for name in names]
    try:
        for server in servers:
            server.start(HEALTHY)
        sitting(tmp_path, "--sides", "peer").stop()
        assert [server.running for server in servers] == [False, True, True]
        sitting(tmp_path, "--variants", "bf16").stop()
        assert [server.running for server in servers] == [False, False, True]
        sitting(tmp_path).stop()
        assert not servers[-1].running
    finally:
        stop_all(servers)


def test_measure_starts_no_server_and_says_what_is_missing(tmp_path, capsys):
    found = sitting(tmp_path, "--variants", "vllm", "--workloads", "mixed")
    found.measure()
    assert not found.comparison.servers()
    assert "still missing from vLLM: mixed" in capsys.readouterr().out


def test_a_server_that_exits_is_noticed_and_its_log_kept(tmp_path):
    server = DetachedServer(tmp_path)
    server.start([sys.executable, "-c", "raise SystemExit('out of ' + 'memory')"])
    with pytest.raises(BenchError, match="has exited"):
        server.wait(60)
    assert "out of memory" in server.log_tail()


def test_the_gpu_comparison_runs_scaled_down_over_several_calls(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    order, run = [], Measurement.run

    async def run_and_note(measurement):
        order.append(measurement)
        await run(measurement)

    monkeypatch.setattr(Measurement, "run", run_and_note)

    def call(*flags):
        words = ["run", "--small", "--missing", "--variants", "bf16", "no-deterministic"]
        words += ["--tokenizer", tiny_model, "--work", tmp_path / "work", "--out", tmp_path / "out"]
        assert gpu.main([*map(str, words), "--workloads", "churn", "long", *flags]) == 0
        return results.read([tmp_path / "out" / "gpu.json"])

    try:
        assert call("--deadline", "0") == []
        first = call("--runs", "2", "--keep")
        assert order[0] is order[2] is not order[1] is order[3]
        assert len(first) == 4
        assert first[0].promotion["from_host_ms"] > 0
        assert all(each.shared_start and each.weight_bytes for each in first)
        second = call("--runs", "3")
        assert [each.result.runs[:-1] for each in second] == [each.result.runs for each in first]
        assert not any(server.running for server in sitting(tmp_path).comparison.servers())
        assert call("--runs", "3") == second
    finally:
        gpu.main(["stop", "--work", str(tmp_path / "work"), "--out", str(tmp_path / "out")])
