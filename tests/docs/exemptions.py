"""Decides which of the manual's commands are run. Each of the others has a reason here."""

import re

NOT_CODE = {"json", "promql", "text", "toml", "yaml"}
"""Blocks in these languages are data or output."""

EXEMPT_PAGES = {
    "docs/ray.md": "Ray may start only in the network namespace that tests/deploy gives it.",
    "docs/tensorrt-llm.md": "It needs a GPU and TensorRT-LLM.",
    "benchmarks/peer-vllm/README.md": "It needs a GPU and vLLM.",
}

EXEMPT_BLOCKS = {
    r"(^|\s)(ray|serve) (start|run|deploy)|^(from|import) ray": EXEMPT_PAGES["docs/ray.md"],
    r"^docker ": "It needs a Docker daemon and a registry.",
    r"^kubectl ": "It needs a cluster.",
    r"^(haproxy|prometheus) ": "It has fixed ports. tests/deploy runs its file on free ones.",
    r"^python -m benchmarks\.(gpu|accuracy) ": "It needs a GPU.",
    r"^python -m benchmarks\.cpu ": "It needs llama-server.",
    r"^python examples/grpo\.py ": "It takes minutes, and tests/examples/test_grpo.py runs it.",
    r"^lm_eval ": "It needs lm-evaluation-harness and a task's data.",
}
"""A block with such a command is not run at all, since its other commands serve that one."""

SKIPPED_COMMANDS = {
    r"^pip install ": "It would change the environment in which the tests run.",
    r"^(make (test|lint)|pytest )": "It runs the tests or their checks.",
    r"^make serve\b": "It starts the server that every block without one of its own talks to.",
}
"""The rest of the block still runs."""

RUNNABLE = r"(loraplex|curl) |KEY=\$\(openssl |python -m benchmarks\.many_folders "
_ADDRESS = r"https?://[^/\s\"']+|\b(?:localhost|[\d.]{7,}):\d+|--port[ =]\d+"


def commands_to_run(block):
    """Return the block's commands that are not exempt. Raise if one of them cannot be run."""
    if block.language in NOT_CODE or block.page in EXEMPT_PAGES:
        return []
    if block.language not in ("sh", "python"):
        raise ValueError(f"{block}: mark the block as sh, python or one of {sorted(NOT_CODE)}.")
    if any(_matches(EXEMPT_BLOCKS, command) for command in block.commands):
        return []
    commands = [command for command in block.commands if not _matches(SKIPPED_COMMANDS, command)]
    for command in commands:
        if block.language == "sh" and not re.match(RUNNABLE, command):
            raise ValueError(f"{block}: add `{command}` to RUNNABLE, or exempt it with a reason.")
        # The tests replace this one address with their own server's, and call no other.
        if any(not found.endswith("localhost:8000") for found in re.findall(_ADDRESS, command)):
            raise ValueError(f"{block}: `{command}` may name no address but localhost:8000.")
    return commands


def _matches(patterns, command):
    return any(re.search(pattern, command, re.MULTILINE) for pattern in patterns)
