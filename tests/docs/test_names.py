"""Every flag, variable, route, metric and path that the manual names exists.

The other direction, that the manual's tables leave nothing out, is tested beside each subject.
"""

import re
import tomllib
from fnmatch import fnmatchcase
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
import typer

from app.cli.main import _build
from app.cli.vllm.flags import CONFIG, OWN_FLAGS, is_flag
from app.cli.vllm.table import TABLE
from app.cli.vllm.translation import translate
from app.settings import Settings, variable_name
from tests.docs.pages import PAGES, Page, words_of
from tests.docs.repository import paths, source_text
from tests.support.server import ROOT

FOREIGN_FLAGS = {
    "Docker": "--build-arg --gpus --ipc --net --stop-timeout --ulimit --user",
    "Ray": "--http-host --http-port",
    "TensorRT-LLM": "--lora_plugin",
}
FOREIGN_VARIABLES = {
    "obstore": """AWS_SKIP_SIGNATURE GOOGLE_APPLICATION_CREDENTIALS AZURE_USE_AZURE_CLI
        AZURE_STORAGE_ACCOUNT_NAME AZURE_STORAGE_ACCOUNT_KEY AZURE_STORAGE_SAS_TOKEN""",
    "OpenAI's clients": "OPENAI_BASE_URL OPENAI_API_KEY OPENAI_AGENTS_DISABLE_TRACING",
    "the reader": "OUTPUT_DIR MODEL_DIR ADAPTER_DIR",
}
NOT_ROUTES = {
    "folders": "/cache /cache/huggingface /dev/shm /opt/nvidia/nvidia_entrypoint.sh",
    "parts of routes": "/v1 /versions/1 /llm",
    "vLLM": "/inference/v1/generate",
}
READERS_FILES = {
    "adapters": "sql/ run/ run/checkpoint-500/ run/logs/ run/.tmp/ .staging/sql/",
    "tenants' adapters": "acme/ acme/support/checkpoint-1/",
    "models": "recipe.yaml normalize_weights.py",
}
"""These lists hold the names that are not ours, under their owners."""

PAGES_ABOUT_VLLM = ("docs/from-vllm.md", "benchmarks/peer-vllm/README.md")
PAGES_ABOUT_BENCHMARKS = ("docs/performance.md", "benchmarks/")
FLAG = r"(?<![\w-])--[a-z][\w*-]*"


def listed(lists):
    return {name for names in lists.values() for name in names.split()}


@cache
def command_flags():
    """Return the flags of each command, by its words."""

    def walk(command, words):
        names = [name for each in command.params for name in each.opts + each.secondary_opts]
        yield words, {"--help", *names}
        for name, child in getattr(command, "commands", {}).items():
            yield from walk(child, f"{words} {name}")

    return dict(walk(typer.main.get_command(_build("")), "loraplex"))


def vllm_names():
    return {word for rule in TABLE for word in rule.usage.replace(",", "").split()}


def flags_of(text, page):
    """Return the flags that may stand in this code, or None if it runs another's program."""
    commands = command_flags()
    if command := max((each for each in commands if text.startswith(each + " ")), default=None):
        return commands[command]
    if text.startswith(("python -m benchmarks.", "python examples/")):
        # The value of --flags is a flag of the server.
        return set(re.findall(FLAG, source_text("benchmarks/", "examples/"))) | OWN_FLAGS.keys()
    if not text.startswith("-"):
        return None
    known = {CONFIG.name, *listed(FOREIGN_FLAGS)}.union(*commands.values())
    if page.name.startswith(PAGES_ABOUT_BENCHMARKS):
        known.update(re.findall(r'"(--[\w-]+)"', source_text("benchmarks/")))
    return known


def unknown_flags(page):
    for text in page.spans + [" ".join(words_of(command)) for command in page.commands]:
        known = flags_of(text, page)
        for flag in re.findall(FLAG, text) if known is not None else ():
            is_vllms = is_flag(flag) or flag.partition(".")[0] in vllm_names()
            is_pattern = flag.endswith(("-", "-X"))  # As in "a switch has a `--no-` form".
            if not (flag in known or is_pattern or (is_vllms and page.name in PAGES_ABOUT_VLLM)):
                yield flag


def unknown_variables(page):
    known = {*map(variable_name, Settings.model_fields), *listed(FOREIGN_VARIABLES)}
    for name in re.findall(r"\b[A-Z][A-Z\d]*(?:_[A-Z][A-Z\d]*)+\b", code_of(page)):
        if name not in known and (name.startswith("LORAPLEX_") or name not in words_in_source()):
            yield name


@cache
def words_in_source():
    return set(re.findall(r"\w+", source_text()))


def code_of(page):
    return "\n".join(page.spans + [block.text for block in page.blocks])


@cache
def has_ray_routes():
    """Ray is an extra, so its ingress is read instead of started."""
    return '"/replicas' in source_text("app/")


def unknown_routes(page, server):
    """Each route is called with no body and no key, so the server refuses whatever would act."""
    routes = [re.fullmatch(r"(?:([A-Z]+) )?(/[\w/{}.-]*)", span) for span in page.spans]
    named = {route.groups() for route in routes if route and route[2] not in listed(NOT_ROUTES)}
    named |= {(None, path) for path in re.findall(r":8000(/[\w/.-]+)", code_of(page))}
    for method, path in named - {(None, "/v1")}:
        # Only Ray's ingress has this route. Below a replica's name are that replica's routes.
        if (under_ray := re.fullmatch(r"/replicas(?:/NAME(.*))?", path)) and has_ray_routes():
            path = under_ray[1] or "/health"
        response = server.http.request(method or "GET", re.sub(r"{\w+}", "red", path))
        has_no_route = response.status_code == 404 and "model_not_found" not in response.text
        if has_no_route or (method and response.status_code == 405):
            yield path


def unknown_metrics(page, server):
    served = set()
    for name, kind in re.findall(r"^# TYPE (\S+) (\w+)", server.http.get("/metrics").text, re.M):
        endings = ("", "_sum", "_count", "_bucket") if kind == "histogram" else ("",)
        served.update(name + ending for ending in endings)
    for name in re.findall(r"\b(?:loraplex_|vllm:)[\w*]+", code_of(page)):
        if not any(fnmatchcase(each, name) for each in served):
            yield name


def unknown_paths(page):
    """A path may leave out its first folders, as `scheduling/core.py` does."""
    ours = r"(app|engines|tests|benchmarks|deploy|docs|examples)/[\w./-]+"
    sources_and_folders = r"[\w.][\w./-]*(/|\.(py|sh|cfg|yml|yaml))"
    words = [word for command in page.commands for word in words_of(command)]
    named = [word for word in words if re.fullmatch(ours, word)]
    for word in (word for span in page.spans for word in span.split()):
        if re.fullmatch(f"{ours}|{sources_and_folders}", word):
            named.append(word)
    for name in set(named) - listed(READERS_FILES):
        if not any(f"/{path}".endswith(f"/{Path(name)}") for path in paths()):
            yield name


def unknown_modules(page):
    pattern = r"(?:^|-m |run )((?:app|engines|adapters|benchmarks|tests)(?:\.\w+)+)"
    for name in re.findall(pattern, code_of(page), re.MULTILINE):
        path = ROOT / name.replace(".", "/")
        if not (path.is_dir() or path.with_suffix(".py").exists()):
            module, _, attribute = name.rpartition(".")
            is_in_module = path.parent.with_suffix(".py").exists()
            if not (is_in_module and hasattr(import_module(module), attribute)):
                yield name


def unknown_targets_and_extras(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    yield from set(re.findall(r"^make ([\w-]+)", code_of(page), re.MULTILINE)) - set(targets)
    for names in re.findall(r"'\.\[([\w,]+)\]'", code_of(page)):
        yield from set(names.split(",")) - extras.keys()


def unknown_names(page, server):
    return {
        *unknown_flags(page),
        *unknown_variables(page),
        *unknown_routes(page, server),
        *unknown_metrics(page, server),
        *unknown_paths(page),
        *unknown_modules(page),
        *unknown_targets_and_extras(page),
    }


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_every_name_exists(page, server):
    assert unknown_names(page, server) == set()


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("--max-lorax 4", "--max-lorax"),
        ("--enable-lora", "--enable-lora"),
        ("loraplex doctor URL --max-loras 1", "--max-loras"),
        ("LORAPLEX_MAX_LORAX", "LORAPLEX_MAX_LORAX"),
        ("VLLM_NO_SUCH_THING=1", "VLLM_NO_SUCH_THING"),
        ("/v1/gone", "/v1/gone"),
        ("DELETE /v1/completions", "/v1/completions"),
        ("loraplex_ready_count", "loraplex_ready_count"),
        ("scheduling/gone.py", "scheduling/gone.py"),
        ("python -m benchmarks.gone", "benchmarks.gone"),
        ("app.cli.serve.gone", "app.cli.serve.gone"),
        ("make gone", "gone"),
        ("pip install '.[gone]'", "gone"),
    ],
)
def test_a_wrong_name_is_found(server, code, name):
    assert unknown_names(Page("docs/new.md", f"`{code}`"), server) == {name}


SERVE_COMMANDS = [c for page in PAGES for c in page.commands if c.startswith("loraplex serve ")]


@pytest.mark.parametrize("command", SERVE_COMMANDS)
def test_the_server_takes_the_values_of_each_command_even_if_it_is_not_run(command):
    words = [word for word in words_of(command)[2:] if word != "&"]
    assert translate(words).settings.model == words[0]
