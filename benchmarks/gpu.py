"""loraplex beside vLLM on one GPU, with a model of random weights.

    python -m benchmarks.gpu run --bundle vllm-bundle.tar.xz     # every variant
    python -m benchmarks.gpu run --bundle vllm-bundle.tar.xz --shape hybrid

or in steps, with other work between them:

    python -m benchmarks.gpu build --sides us                    # only write the models
    python -m benchmarks.gpu start --bundle vllm-bundle.tar.xz   # the first servers start, detached
    python -m benchmarks.gpu run --missing --deadline 560        # repeat until nothing is missing
    python -m benchmarks.gpu measure --workloads mixed --keep    # as `run`, but starts no server
    python -m benchmarks.gpu run --variants bf16 fp8 --workloads single mixed
    python -m benchmarks.gpu run --variants bf16 --checkout . --checkout ../before
    python -m benchmarks.gpu status
    python -m benchmarks.gpu stop                                # all, or --variants, or --sides

Servers start in waves, as many at once as fit the GPU. When all of a wave are ready, they take
turns under load, and each is stopped after its last workload. A call that is killed, or reaches its
deadline, leaves them running: go on with `run --missing`, or end with `stop`.
"""

import argparse
import math
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil

from app.cli.bench.workloads import CPU_FLOOD, GPU, Workload
from benchmarks.comparison import SMALL_MODEL, Comparison, loraplex_command, make_parser, say
from benchmarks.results import US
from benchmarks.servers import ROOT, stop_all
from benchmarks.variants import DEVICE_ROOM, GIB, MODELS, VARIANTS, ServerPlan, next_wave, plans_of

# The rows that matter most come first, in case time runs out. `churn-ranks` and `neighbour` are
# slow, and run only when they are named.
DEFAULT_WORKLOADS = ["mixed", "single", "base", "single-base", "long", "fanout", "ranks", "churn"]
SPARE_GIB = 10
"""This much of the GPU is left out of the plan, for what loading takes and gives back."""
SMALL_FLOOD = replace(CPU_FLOOD, alone_seconds=1, head_start_seconds=0.5, beside_seconds=3)
SMALL_DIVISOR = 64
"""With --small, the KV cache and the adapters get this many times less memory."""


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = make_parser(__doc__, "gpu", GPU)
    parser.set_defaults(workloads=DEFAULT_WORKLOADS)
    add = parser.add_argument
    add("action", choices=["run", "build", "start", "measure", "status", "stop"])
    add("--shape", choices=MODELS, default="7b", help="the model; default: %(default)s")
    add("--variants", nargs="+", choices=VARIANTS, help="default: all that the shape has")
    add("--bundle", type=Path, help="from peer-vllm/pack.sh; the first call keeps a copy")
    add("--tokenizer", type=Path, help=f"a folder with {SMALL_MODEL}'s; default: from the Hub")
    add("--cold", action="store_true", help="start the first loraplex alone, with an empty cache")
    add("--keep", action="store_true", help="leave the last wave running once it is measured")
    add("--peer-flags", default="", help="more flags for vLLM")
    add("--peer-script", type=Path, default=ROOT / "benchmarks" / "peer-vllm" / "serve.sh")
    add("--gpu-memory", type=float, metavar="GIB", help="for a wave; default: nearly all")
    add("--small", action="store_true", help="rehearse with a tiny model and short workloads")
    add("--layers", type=int, help="rehearse with so many layers; this compiles the real kernels")
    options = parser.parse_args(argv)
    model = MODELS[options.shape]
    options.variants = options.variants or list(model.variants)
    if options.peer_warm_ups is None:
        options.peer_warm_ups = model.peer_warm_ups
    if lacking := set(options.variants) - set(model.variants):
        parser.error(f"--shape {options.shape} has no variant {min(lacking)}")
    if options.layers is not None and not 1 <= options.layers <= model.layers:
        parser.error(f"--layers must be between 1 and {model.layers}")
    is_rehearsal = options.small or options.layers
    if options.shape != "7b" and not is_rehearsal:
        if options.work == parser.get_default("work"):
            options.work = options.work.with_name(f"{options.work.name}-{options.shape}")
        if options.out == parser.get_default("out"):
            options.out /= options.shape
    if is_rehearsal:
        # A rehearsal has its own model, and its figures must not replace real ones.
        if options.work == parser.get_default("work"):
            size = f"{options.shape}{'-small' * options.small}-{options.layers or 'all'}"
            options.work = options.work.with_name(f"{options.work.name}-{size}")
        if options.out == parser.get_default("out"):
            options.out = options.work / "out"
        options.gpu_memory = options.gpu_memory or math.inf  # The estimates are for the full size.
    return options


def nvidia_smi(fields: str) -> str:
    if shutil.which("nvidia-smi") is None:
        return "no GPU"
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    return subprocess.run(command, capture_output=True, text=True).stdout.partition("\n")[0]


def scaled_down(workload: Workload) -> Workload:
    if workload.flood:
        return replace(workload, flood=SMALL_FLOOD)
    clients = min(workload.clients, 4)
    return replace(workload, clients=clients, requests=6, input_tokens=32, output_tokens=4)


class Sitting:
    """This starts, measures and stops the servers that one call asks for."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.model = MODELS[options.shape]
        self.comparison = Comparison("gpu", options, nvidia_smi("name"), options.shape)
        self.work = self.comparison.work
        self.checkouts: dict[str, Path] = {}
        self.plans = list(self._plan())
        self._cold = options.cold
        self._bundle = self.work / "vllm-bundle.tar.xz"

    def _plan(self) -> Iterable[ServerPlan]:
        for name, variant in VARIANTS.items():
            side = "peer" if variant.is_peer else "us"
            if name not in self.options.variants or side not in self.options.sides:
                continue
            if variant.column != US:
                yield from plans_of(name, variant, self.model)
                continue
            for column, (checkout, flags) in self.comparison.columns.items():
                if column != US and any(
                    column == VARIANTS[n].column for n in self.options.variants
                ):
                    continue  # A named variant has the same flags.
                self.checkouts[column] = checkout
                own_name = re.sub(r"\W+", "-", column.replace(US, name, 1)).strip("-")
                own = replace(variant, column=column, flags=tuple(flags))
                yield from plans_of(own_name, own, self.model)

    def wanted(self, plan: ServerPlan) -> list[Workload]:
        return self.comparison.wanted(plan.variant.column, plan.workloads)

    def unfinished(self) -> list[ServerPlan]:
        return [plan for plan in self.plans if self.wanted(plan)]

    def running(self) -> list[ServerPlan]:
        return [plan for plan in self.unfinished() if self.comparison.server(plan.name).running]

    def run(self) -> None:
        self.note_crashes()
        while self.unfinished():
            if not self.running():
                self.start_wave()
            if not self.wait_for_all():
                break
            self.measure_wave()
            if self.running():  # The deadline has passed.
                break
        self.print_missing()

    def measure(self) -> None:
        """Measure the servers that earlier calls started. One that has gone is not replaced."""
        if self.wait_for_all():
            self.measure_wave()
        self.print_missing()

    def print_missing(self) -> None:
        for plan in self.unfinished():
            names = " ".join(workload.name for workload in self.wanted(plan))
            say(f"still missing from {plan.variant.column}: {names}")

    def note_crashes(self) -> None:
        """With --missing, fail a server that exited between calls instead of starting it again."""
        for plan in self.unfinished():
            server = self.comparison.server(plan.name)
            if self.options.missing and server.crashed:
                self.comparison.wait(plan.variant.column, server, self.wanted(plan))

    def build(self) -> None:
        """Write the model and the adapters, and meanwhile unpack vLLM."""
        options, make = self.options, self.comparison.make
        needs_peer = any(plan.variant.is_peer for plan in self.unfinished())
        if needs_peer and not self._bundle.exists():
            if options.bundle is None or not options.bundle.is_file():
                sys.exit("To start vLLM, give --bundle: see peer-vllm/README.md.")
            # The files are copied because the checkout may change while a server is starting.
            shutil.copyfile(options.peer_script, self.work / "serve.sh")
            shutil.copyfile(options.bundle, self._bundle)
        tokenizer = options.tokenizer
        if tokenizer is None and not (self.work / "model").exists():
            from huggingface_hub import snapshot_download

            tokenizer = snapshot_download(SMALL_MODEL, allow_patterns="tokenizer*")
        shape = ["--shape", f"{options.shape}-small" if options.small else options.shape]
        if options.layers:
            shape += ["--layers", options.layers]
        with ThreadPoolExecutor(4) as threads:
            jobs = [threads.submit(make, "model", "model", "--tokenizer", tokenizer, *shape)]
            count = self.model.adapters
            kinds = [("r16", count, [16])]
            if "ranks" in self.model.workloads:
                kinds.append(("mix", 32, [8, 16, 32, 64]))
            for prefix, files, ranks in kinds:
                arguments = [*shape, "--prefix", prefix, "--count", count, "--files", files]
                jobs.append(threads.submit(make, prefix, "adapters", *arguments, "--ranks", *ranks))
            if needs_peer:
                subprocess.run(["bash", self.work / "serve.sh", self._bundle], check=True)
            for job in jobs:
                job.result()

    def quantize(self) -> None:
        """Write the quantised copies of the model. A server whose copy fails will say so."""
        names = {plan.variant.checkpoint for plan in self.unfinished()} - {None}

        def write(name: str) -> None:
            arguments = ["--model", self.work / "model", "--format", name]
            try:
                self.comparison.make(name, "quantized", *arguments)
            except subprocess.CalledProcessError:
                say(f"FAILED to write {self.work / name}")

        with ThreadPoolExecutor() as threads:
            list(threads.map(write, names))

    def start_wave(self) -> None:
        self.build()
        running = self.running()
        waiting = [plan for plan in self.unfinished() if plan not in running]
        if self.options.keep and not running:  # This call's own servers make way for its next.
            stop_all(self.comparison.server(plan.name) for plan in self.plans)
        taken = sum(float(s.noted("gib") or 0) for s in self.comparison.servers() if s.running)
        wave = next_wave(waiting, self._gpu_gib() - taken, idle=not taken)
        if waiting and not wave and not running:
            sys.exit(
                "Servers of earlier calls fill the GPU. Measure them, or end them with `stop`."
            )
        ours = [plan for plan in wave if not plan.variant.is_peer]
        if self._cold and ours and self.wait_for_all():
            self.quantize()
            self._start_cold(ours.pop(0))
        for plan in wave:
            if plan.variant.is_peer:
                self._start(plan)
        self.quantize()  # vLLM's imports take longer than this, and need no GPU memory.
        for plan in ours:
            self._start(plan)

    def wait_for_all(self) -> bool:
        """Say whether every start has ended by the deadline. One would disturb a measurement."""
        comparison = self.comparison
        for plan in self.unfinished():
            server = comparison.server(plan.name)
            if server.running or server.crashed:
                comparison.wait(plan.variant.column, server, self.wanted(plan))
        while not comparison.out_of_time and any(
            server.starting and server.age < self.options.ready_timeout
            for server in comparison.servers()
        ):
            time.sleep(0.5)
        return not comparison.out_of_time

    def measure_wave(self) -> None:
        comparison, wave = self.comparison, self.running()
        self.print_status()
        for name in self.options.workloads:
            full = self.model.workload(name)
            workload = scaled_down(full) if self.options.small else full
            servers = {
                plan.variant.column: comparison.server(plan.name)
                for plan in wave
                if full in self.wanted(plan)
            }
            comparison.measure(workload, servers, room=DEVICE_ROOM)
            if not self.options.keep:
                stop_all(comparison.server(plan.name) for plan in wave if not self.wanted(plan))

    def stop(self) -> None:
        """Stop the servers of the chosen variants, or every server if none was left out."""
        options = self.options
        if set(options.variants) == set(self.model.variants) and len(set(options.sides)) == 2:
            stop_all(self.comparison.servers())
        else:
            stop_all(self.comparison.server(plan.name) for plan in self.plans)

    def print_status(self) -> None:
        for server in self.comparison.servers():
            name = server.folder.name
            if server.ready:
                say(f"{name} is ready at {server.url}, after {server.wait(0)} s")
            elif server.running:
                say(f"{name} has been starting for {server.age:.0f} s: {server.log_tail(1)}")
            elif server.crashed:
                say(f"{name} has exited:\n{server.log_tail(8)}")
        host, work = psutil.virtual_memory().available, shutil.disk_usage(self.work).free
        say(
            f"Free: {nvidia_smi('memory.free')} on the GPU, {host / GIB:.0f} GiB on the host, "
            f"{work / GIB:.0f} GiB in {self.work}"
        )

    def _gpu_gib(self) -> float:
        if self.options.gpu_memory:
            return float(self.options.gpu_memory)
        total = re.match(r"(\d+) MiB", nvidia_smi("memory.total"))
        return int(total[1]) / 1024 - SPARE_GIB if total else math.inf

    def _start(self, plan: ServerPlan, **more_env: str) -> None:
        say(f"starting {plan.name}, in about {plan.gpu_gib:.0f} GiB")
        server = self.comparison.server(plan.name)
        command, env = self._vllm(plan) if plan.variant.is_peer else (self._loraplex(plan), {})
        server.start(command, env | more_env)
        server.note("gib", plan.gpu_gib)
        starting = [other for other in self.comparison.servers() if other.starting]
        if len(starting) > 1:
            for other in starting:
                other.note("shared-start")

    def _start_cold(self, plan: ServerPlan) -> None:
        """Time a start with an empty Triton cache of its own."""
        self._cold = False
        self._start(plan, TRITON_CACHE_DIR=tempfile.mkdtemp(prefix="loraplex-triton-"))
        server = self.comparison.server(plan.name)
        server.note("cold")
        self.comparison.wait(plan.variant.column, server, self.wanted(plan))

    def _bytes(self, gib: float) -> int:
        if self.options.small:
            return int(gib * GIB) // SMALL_DIVISOR
        return int(gib * GIB * (self.options.layers or self.model.layers) / self.model.layers)

    def _vllm(self, plan: ServerPlan) -> tuple[list[object], dict[str, str]]:
        [(folder, count)] = plan.adapters.items() or [(None, 0)]
        command: list[object] = ["bash", self.work / "serve.sh", self._bundle, self.work / "model"]
        command += [self.work / folder if folder else "-", "{port}"]
        command += ["--max-model-len", plan.max_model_len]
        command += ["--kv-cache-memory-bytes", self._bytes(plan.kv_cache_gib)]
        # With a fixed KV cache, this share only says how much memory must be free at the start.
        command += ["--gpu-memory-utilization", 0.05]
        command += [*self.model.peer_flags, *plan.variant.flags]
        command += shlex.split(self.options.peer_flags)
        # The cache is outside --work, since compiled code cannot be loaded from a noexec /dev/shm.
        cache = Path(tempfile.gettempdir(), f"{self.work.name}-{plan.name}-cache")
        return command, {"VLLM_CACHE_ROOT": str(cache), "PEER_ADAPTERS": str(count)}

    def _loraplex(self, plan: ServerPlan) -> list[object]:
        variant = plan.variant
        flags: list[object] = [self.work / (variant.checkpoint or "model")]
        flags += ["--max-model-len", plan.max_model_len, "--max-loras", DEVICE_ROOM]
        for folder in plan.adapters:
            flags += ["--adapters", self.work / folder]
        # Fixed sizes keep a server's memory from depending on what the others have taken so far.
        flags += ["--kv-cache-memory", self._bytes(plan.kv_cache_gib)]
        flags += ["--adapter-memory", self._bytes(plan.adapter_gib)]
        # The 128 adapters of `churn` take 10 GiB, and those of `churn-ranks` 18.
        flags += ["--adapter-host-memory", "20GiB", *variant.flags]
        return loraplex_command(self.checkouts.get(variant.column, ROOT), flags)


def main(argv: list[str] | None = None) -> int:
    options = parse(argv)
    sitting = Sitting(options)
    if options.action == "run":
        sitting.run()
        return sitting.comparison.finish()
    if options.action == "measure":
        sitting.measure()
        return sitting.comparison.finish()
    if options.action == "build":
        sitting.build()
        sitting.quantize()
    elif options.action == "start":
        sitting.note_crashes()
        sitting.start_wave()
    elif options.action == "stop":
        sitting.stop()
    sitting.print_status()
    return 0


if __name__ == "__main__":
    sys.exit(main())
