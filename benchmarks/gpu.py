"""loraplex beside vLLM on one GPU, with a 7B-shaped model of random weights.

    python -m benchmarks.gpu run --bundle vllm-bundle.tar.xz     # everything, about 25 minutes

or in steps, with other work between them:

    python -m benchmarks.gpu start --bundle vllm-bundle.tar.xz   # vLLM starts, detached
    python -m benchmarks.gpu run --sides peer                    # waits for it, measures, stops it
    python -m benchmarks.gpu run --sides us --flags= --flags=--deterministic
    python -m benchmarks.gpu run --sides us --workloads neighbour --checkout . --checkout ../before
    python -m benchmarks.gpu status                              # or stop

vLLM's three servers start together and nearly fill an 80 GB card, so they are measured first and
stopped before loraplex starts. Only one server is under load at a time. A failed or killed call
leaves vLLM running, since it is slow to start: go on with `run --missing`, or end with `stop`.
"""

import argparse
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from app.cli.bench.workloads import CPU_FLOOD, GPU, BenchError, Workload
from benchmarks.comparison import SMALL_MODEL, Comparison, make_parser, say
from benchmarks.results import US
from benchmarks.servers import ROOT

PEER = "vLLM"
DEVICE_ROOM = 32
PEER_SERVERS = {  # Each server has an adapter folder (None turns LoRA off) and its workloads.
    "vllm-base": (None, ["base"]),
    "vllm-r16": ("r16", ["single", "mixed", "churn", "fanout", "neighbour"]),
    "vllm-mix": ("mix", ["ranks", "churn-ranks"]),
}
# This holds 56,000 tokens. 64 requests of 640 tokens fit, and the flood of `neighbour` does not.
KV_CACHE_BYTES = 3 * 2**30
SMALL_FLOOD = replace(CPU_FLOOD, alone_seconds=1, head_start_seconds=0.5, beside_seconds=3)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = make_parser(__doc__, "gpu", GPU)
    add = parser.add_argument
    add("action", choices=["run", "start", "status", "stop"])
    add("--bundle", type=Path, help="from peer-vllm/pack.sh; needed to start vLLM")
    add("--tokenizer", type=Path, help=f"a folder with {SMALL_MODEL}'s; default: from the Hub")
    add("--cold", action="store_true", help="start loraplex with an empty Triton cache")
    add("--keep", action="store_true", help="leave vLLM running once it is measured")
    add("--peer-flags", default="", help="more flags for vLLM")
    add("--peer-script", type=Path, default=ROOT / "benchmarks" / "peer-vllm" / "serve.sh")
    add("--kv-cache-bytes", type=int, default=KV_CACHE_BYTES, help="of every server")
    add("--small", action="store_true", help="rehearse with a tiny model and short workloads")
    options = parser.parse_args(argv)
    if options.small and options.work == parser.get_default("work"):
        options.work = options.work.with_name(f"{options.work.name}-small")
    return options


def nvidia_smi(fields: str) -> str:
    if shutil.which("nvidia-smi") is None:
        return "no GPU"
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    return subprocess.run(command, capture_output=True, text=True).stdout.partition("\n")[0]


def workloads(comparison: Comparison, column: str) -> list[Workload]:
    chosen = comparison.wanted(column, GPU)
    if not comparison.options.small:
        return chosen
    return [scaled_down(workload) for workload in chosen]


def scaled_down(workload: Workload) -> Workload:
    if workload.flood:
        return replace(workload, flood=SMALL_FLOOD)
    clients = min(workload.clients, 4)
    return replace(workload, clients=clients, requests=6, input_tokens=32, output_tokens=4)


def build(comparison: Comparison) -> None:
    options, model = comparison.options, comparison.work / "model"
    if not model.exists():
        tokenizer = options.tokenizer
        if tokenizer is None:
            from huggingface_hub import snapshot_download

            tokenizer = snapshot_download(SMALL_MODEL, allow_patterns="tokenizer*")
        shape = "small" if options.small else "7b"
        comparison.make("model", "model", "--tokenizer", tokenizer, "--shape", shape)
    for prefix, files, ranks in ("r16", 128, [16]), ("mix", 32, [8, 16, 32, 64]):
        arguments = ["--model", model, "--prefix", prefix, "--count", 128, "--files", files]
        comparison.make(prefix, "adapters", *arguments, "--ranks", *ranks)


def peer_workloads(comparison: Comparison) -> dict[str, list[Workload]]:
    """Return the vLLM servers that this call needs, with their workloads."""
    wanted = workloads(comparison, PEER)
    by_server = {
        name: [w for w in wanted if w.name in own] for name, (_, own) in PEER_SERVERS.items()
    }
    return {name: chosen for name, chosen in by_server.items() if chosen}


def start_peer(comparison: Comparison, name: str) -> None:
    options, (adapters, _) = comparison.options, PEER_SERVERS[name]
    if options.bundle is None or not options.bundle.is_file():
        sys.exit(f"{name} is not running. To start it, give --bundle: see peer-vllm/README.md.")
    # The files are copied because the checkout may change while the server is starting.
    script = shutil.copyfile(options.peer_script, comparison.work / f"{name}.sh")
    bundle = shutil.copyfile(options.bundle, comparison.work / f"{name}.tar.xz")
    command = ["bash", script, bundle, comparison.work / "model"]
    command += [comparison.work / adapters if adapters else "-", "{port}"]
    command += ["--kv-cache-memory-bytes", options.kv_cache_bytes, "--gpu-memory-utilization", 0.1]
    # The cache is outside --work, since compiled code cannot be loaded from a noexec /dev/shm.
    cache = Path(tempfile.gettempdir(), f"loraplex-{name}-cache")
    say(f"starting {name}")
    comparison.server(name).start(
        [*command, *shlex.split(options.peer_flags)], {"VLLM_CACHE_ROOT": str(cache)}
    )


def start_peers(comparison: Comparison) -> None:
    for name in peer_workloads(comparison):
        if not comparison.server(name).running:
            start_peer(comparison, name)


def run_peers(comparison: Comparison) -> None:
    by_server = peer_workloads(comparison)
    # A server that is still starting would take GPU time from the one being measured.
    deadline = time.monotonic() + comparison.options.ready_timeout
    for name in list(by_server):
        say(f"waiting for {name}")
        try:
            comparison.server(name).wait(max(deadline - time.monotonic(), 0))
        except BenchError as error:
            comparison.fail(comparison.server(name), error)
            del by_server[name]
    say(f"GPU memory used and in all: {nvidia_smi('memory.used,memory.total')}")
    for name, chosen in by_server.items():
        server = comparison.server(name)
        if (
            comparison.measure(PEER, server, chosen, room=DEVICE_ROOM)
            and not comparison.options.keep
        ):
            server.stop()


def run_loraplex(comparison: Comparison) -> None:
    work, options = comparison.work, comparison.options
    flags = [work / "model", "--max-model-len", 4096, "--kv-cache-memory", options.kv_cache_bytes]
    flags += ["--adapters", work / "r16", "--adapters", work / "mix", "--max-loras", DEVICE_ROOM]
    # The 32 adapters of `ranks` take 4.5 GiB, the 128 of `churn` 10, and those of `churn-ranks` 18.
    flags += ["--adapter-memory", "5GiB", "--adapter-host-memory", "20GiB"]
    with tempfile.TemporaryDirectory() as cache:
        env, cold = ({"TRITON_CACHE_DIR": cache} if options.cold else {}), options.cold
        for column in comparison.variants:
            if chosen := workloads(comparison, column):
                say(f"GPU memory free: {nvidia_smi('memory.free')}")
                comparison.run_loraplex(column, flags, chosen, env=env, cold=cold, room=DEVICE_ROOM)
                cold = False


def print_status(comparison: Comparison) -> None:
    for name in PEER_SERVERS:
        server = comparison.server(name)
        if server.ready:
            say(f"{name} is ready at {server.url}, after {server.wait(0)} s")
        elif server.folder.exists():
            say(f"{name} is {'starting' if server.running else 'not running'}")
            print(server.log_tail(2))
    say(f"GPU memory free: {nvidia_smi('memory.free')}")


def main(argv: list[str] | None = None) -> int:
    options = parse(argv)
    comparison = Comparison("gpu", options, nvidia_smi("name"))
    if options.action != "status":
        comparison.server(US).stop()  # A killed call may have left loraplex running.
    if options.action == "stop":
        for name in PEER_SERVERS:
            comparison.server(name).stop()
    elif options.action != "status":
        build(comparison)
        if "peer" in options.sides:
            start_peers(comparison)
    if options.action != "run":
        print_status(comparison)
        return 0
    if "peer" in options.sides:
        run_peers(comparison)
    if "us" in options.sides:
        run_loraplex(comparison)
    return comparison.finish()


if __name__ == "__main__":
    sys.exit(main())
