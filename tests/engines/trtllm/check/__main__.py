"""Checks the TensorRT-LLM engine on this machine, and writes one page for a bug report."""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.engines.trtllm import standin
from tests.engines.trtllm.check import ROOT, libraries, prerequisites, report


def parse():
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("--standin", choices=standin.VERSIONS, help="use the tests' stand-in")
    parser.add_argument("--model", help="a model id or folder for bench; the default is tiny")
    parser.add_argument("--step-seconds", type=int, default=1800, help="each step's deadline")
    parser.add_argument("--out", type=Path, default=ROOT / "out/check-trtllm", help="a folder")
    return parser.parse_args()


def import_first_from(folder):
    """This holds here and in every process started from here."""
    sys.path.insert(1, str(folder))
    paths = [str(folder), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def fetch_libraries(release):
    folder = ROOT / ".venv-check" / f"{sys.implementation.cache_tag}-{release}"
    import_first_from(folder)
    if lacking := libraries.lacking(libraries.needed()):
        print(f"Fetching {', '.join(lacking)} into {folder}...", file=sys.stderr)
        try:
            libraries.add(libraries.needed(), libraries.held("tensorrt_llm"), folder)
        except subprocess.SubprocessError as error:  # The page will name what is still lacking.
            print(error.stderr or error, file=sys.stderr)


def main():
    options, started = parse(), time.monotonic()
    folder = options.out.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    saved = folder / "report.txt"
    saved.unlink(missing_ok=True)
    if options.standin:
        variables = standin.environment(options.standin)
        import_first_from(variables.pop("PYTHONPATH"))
        os.environ.update(variables)
    elif release := libraries.version_of("tensorrt_llm"):
        fetch_libraries(release)
    print("Checking the prerequisites...", file=sys.stderr)
    found, steps = prerequisites.examine_all(options.standin), []
    if prerequisites.can_run(found):
        from tests.engines.trtllm.check.runner import STEPS, run_steps, step_variables

        for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(stop, signal.default_int_handler)
        variables = step_variables(options.standin, options.model)
        steps = run_steps(STEPS, variables, folder, options.step_seconds)
    seconds = time.monotonic() - started
    page = report.page(found, steps, standin_version=options.standin, seconds=seconds)
    saved.write_text(page, encoding="utf-8")
    print(f"Saved as {saved}. Logs beside it are not redacted.\n", file=sys.stderr)
    print(page, end="")
    return 0 if all(outcome.is_good for outcome in (*found, *steps)) else 1


if __name__ == "__main__":
    sys.exit(main())
