"""loraplex beside llama-server on this machine's CPU, with SmolLM2 and eight adapters of rank 16.

    python -m benchmarks.cpu --llama-server PATH/bin/llama-server --llama-source PATH/llama.cpp

Build llama-server for the machine (-DGGML_NATIVE=ON): generic builds are several times slower. Its
source folder has the scripts that convert the model and the adapters to GGUF.
"""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

from app.cli.bench.workloads import CPU
from benchmarks.comparison import SMALL_MODEL, Comparison, loraplex_command, make_parser, say
from benchmarks.results import US

PEER = "llama-server"
SLOTS = max(workload.clients for workload in CPU)
CORES = len(psutil.Process().cpu_affinity() or [0])


def parse() -> argparse.Namespace:
    parser = make_parser(__doc__, "cpu", CPU)
    add = parser.add_argument
    add("--llama-server", type=Path, help="the program")
    add("--llama-source", type=Path, help="the folder with convert_hf_to_gguf.py")
    add("--llama-python", default=sys.executable, help="for that script; needs sentencepiece")
    add("--gguf-type", choices=["f16", "bf16", "f32"], default="f16")
    add("--peer-flags", default="", help="more flags for llama-server")
    # The timeout is long because, with mixed adapters, llama-server leaves its last slots waiting
    # for most of a run.
    parser.set_defaults(timeout=600)
    options = parser.parse_args()
    if "peer" in options.sides and not (options.llama_server and options.llama_source):
        parser.error("give --llama-server and --llama-source, or --sides us")
    return options


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.partition(":")[2] for line in lines if line.startswith("model name")), "CPU")
    return f"{name.strip()}, {CORES} cores"


def convert(comparison: Comparison, name: str, script: str, *arguments: object) -> Path:
    options = comparison.options
    file = comparison.work / f"gguf-{options.gguf_type}" / f"{name}.gguf"
    if not file.exists():
        say(f"writing {file}")
        file.parent.mkdir(exist_ok=True)
        partial = file.with_suffix(".partial")
        command = [options.llama_python, options.llama_source / script, *arguments]
        command += ["--outtype", options.gguf_type, "--outfile", partial]
        done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{script} failed:\n{done.stderr[-2000:]}")
        partial.rename(file)
    return file


def run_peer(comparison: Comparison, model: Path) -> None:
    options = comparison.options
    column = f"{PEER} {options.gguf_type} {options.peer_flags}".strip()
    if not (chosen := comparison.wanted(column, CPU)):
        return
    gguf = convert(comparison, "base", "convert_hf_to_gguf.py", model)
    adapters = [
        convert(comparison, folder.name, "convert_lora_to_gguf.py", folder, "--base", model)
        for folder in sorted((comparison.work / "r16").iterdir())
    ]
    command = [options.llama_server.resolve(), "--model", gguf, "--alias", "base"]
    command += ["--host", "127.0.0.1", "--port", "{port}", "--threads", CORES]
    command += ["--parallel", SLOTS, "--ctx-size", SLOTS * 256]
    command += ["--cache-ram", 0]  # No prompt is sent twice, so caching would only cost time.
    command += ["--lora", ",".join(map(str, adapters)), *shlex.split(options.peer_flags)]
    comparison.measure_alone(column, comparison.server(PEER), command, chosen)


def main() -> int:
    options = parse()
    comparison = Comparison("cpu", options, processor())
    model = Path(
        snapshot_download(SMALL_MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    )
    comparison.make("r16", "adapters", "--model", model, "--count", 8, "--ranks", 16)
    if "peer" in options.sides:
        run_peer(comparison, model)
    if "us" in options.sides:
        arguments = [model, "--device", "cpu", "--adapters", comparison.work / "r16"]
        for column, (checkout, flags) in comparison.columns.items():
            if chosen := comparison.wanted(column, CPU):
                command = loraplex_command(checkout, [*arguments, *flags])
                comparison.measure_alone(column, comparison.server(US), command, chosen)
    return comparison.finish()


if __name__ == "__main__":
    sys.exit(main())
