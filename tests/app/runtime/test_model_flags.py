"""The flags that say where the model's parts come from, and the order of start-up."""

import hashlib
import json
import logging
import shutil
import socket
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from adapters.errors import LoraplexError
from app import server as in_process
from app.api.envelope import Envelope
from app.api.schemas.completions import CompletionBody
from app.generation.chat.template_flag import read_template_flag
from app.runtime.engine_choice import make_engine
from app.runtime.summary import summarize
from app.settings import Settings
from engines.protocol import Progress, StartupError
from tests.adapters.hub import fake_hub, serve_hub
from tests.app.support import complete
from tests.engines.trtllm import standin
from tests.support.models import make_tokenizer
from tests.support.server import Server, switched_flags

REPO = "owner/model"


async def refusal(factory=None, **flags):
    settings = Settings.from_flags(**flags)
    server = in_process.Server(settings, factory or partial(make_engine, settings.engine))
    try:
        with pytest.raises(LoraplexError) as caught:
            await server.start()
    finally:
        await server.close()
    return str(caught.value)


def with_config(model, folder, **changes):
    shutil.copytree(model, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return lambda folder: fake_hub(REPO, folder, tmp_path / "cache", monkeypatch)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"adapters": ["./gone"]}, "--adapters"),
        ({"adapter": ["a=./gone"]}, "--adapter a=./gone"),
        ({"adapter": ["a=./empty"]}, "--adapter a=./empty"),
        ({"adapter": ["a,b=owner/adapter"]}, "comma"),
        ({"adapters": ["./empty"], "pin": ["red"]}, "--pin red"),
        ({"tokenizer": "./gone"}, "--tokenizer ./gone does not exist"),
        ({"chat_template": "gone.jinja"}, "--chat-template gone.jinja: No such file"),
        ({"chat_template": "{% for m in messages %}"}, "does not compile"),
        ({"chat_template": "{{ messages | no_such_filter }}"}, "does not compile"),
    ],
    ids=str,
)
async def test_flags_are_checked_first(tiny_model, hub, tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    with hub(tiny_model) as fetched:
        assert words in await refusal(model=REPO, **flags)
    assert fetched == []


def test_a_template_may_be_inline_and_use_transformers_tags():
    text = "{% generation %}{{ messages | tojson }}{% endgeneration %}"
    assert read_template_flag(text) == text


async def test_a_hub_model_that_tensorrt_llm_refuses_is_not_downloaded(tiny_model, hub, tmp_path):
    model = with_config(tiny_model, tmp_path / "repo", model_type="qwen2")
    with hub(model) as fetched, standin.installed("1.2.1"):
        assert "qwen2" in await refusal(model=REPO, engine="trtllm")
    assert "config.json" in fetched and "model.safetensors" not in fetched


async def test_a_hub_model_that_the_native_engine_refuses_is_not_downloaded(
    tiny_model, hub, tmp_path
):
    changes = {"model_type": "mamba", "architectures": ["MambaForCausalLM"]}
    with hub(with_config(tiny_model, tmp_path / "repo", **changes)) as fetched:
        assert "mamba" in (await refusal(model=REPO, device="cpu")).lower()
    assert "config.json" in fetched and "model.safetensors" not in fetched


async def test_any_engine_starts_with_its_weights_and_may_warn(tiny_model, hub, caplog):
    class Engine:
        def __init__(self, config, listener):
            self.folder, self.listener = Path(config.model), listener

        async def start(self):
            self.listener(Progress("Update the driver.", warning=True))
            raise StartupError(" ".join(file.name for file in self.folder.iterdir()))

        async def close(self):
            pass

    with hub(tiny_model):
        assert "model.safetensors" in await refusal(Engine, model=REPO)
    assert ("loraplex", logging.WARNING, "Update the driver.") in caplog.record_tuples


@pytest.fixture(scope="module")
def assembled(tiny_model, tiny_adapters, tmp_path_factory):
    """A Hub model with no tokenizer, and a tokenizer of only vocab.json and merges.txt."""
    root = tmp_path_factory.mktemp("assembled")
    shutil.copytree(tiny_model, root / "repo", ignore=shutil.ignore_patterns("token*", "chat*"))
    (tokenizer := root / "tokenizer").mkdir()
    make_tokenizer().backend_tokenizer.model.save(str(tokenizer))
    config = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|im_end|>", "chat_template": "no"}
    (tokenizer / "tokenizer_config.json").write_text(json.dumps(config))
    (root / "flag.jinja").write_text("flag é {{ messages[0].content }}", encoding="utf-16")
    shutil.copytree(tiny_adapters, root / "adapters")
    (root / "adapters/red/chat_template.jinja").write_text("own {{ messages[0].content }}")
    flags = ["--revision", "v2", "--tokenizer", tokenizer, "--adapters", root / "adapters"]
    flags += ["--chat-template", root / "flag.jinja"]
    with serve_hub(REPO, root / "repo") as (endpoint, _):
        env = {"HF_ENDPOINT": endpoint, "HF_HOME": str(root / "home")}
        env |= {"HF_HUB_CACHE": str(root / "cache"), "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
        with Server(REPO, *flags, env=env) as running:
            yield running


@pytest.mark.parametrize(
    ("model", "prompt"), [("base", "flag é hi"), ("green", "flag é hi"), ("red", "own hi")]
)
def test_the_flags_template_replaces_the_models_but_not_an_adapters(assembled, model, prompt):
    body = {"model": model, "messages": [{"role": "user", "content": "hi"}]}
    tokens = assembled.http.post("/tokenize", json=body).json()["tokens"]
    assert assembled.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == prompt


def test_a_schema_is_followed_without_a_tokenizer_json(assembled):
    schema = {"name": "answer", "schema": {"enum": ["the fox", "the dog"]}}
    wanted = {"type": "json_schema", "json_schema": schema}
    answer = complete(assembled, max_tokens=30, ignore_eos=False, response_format=wanted).json()
    assert json.loads(answer["choices"][0]["text"]) in ("the fox", "the dog")


async def test_the_summary_and_the_fingerprint_follow_the_engine(tiny_model):
    settings = Settings(model=str(tiny_model), device="cpu", dtype="float32")
    server = in_process.Server(settings, partial(make_engine, "native"))
    try:
        service = await server.start()
    finally:
        await server.close()

    def variant(flags=None, **info):
        engine = SimpleNamespace(
            info=replace(service.engine.info, **{"deterministic": True} | info)
        )
        changed = {"engine": engine, "settings": settings.model_copy(update=flags)}
        return SimpleNamespace(**vars(service) | changed)

    def fingerprint(service):
        body = CompletionBody(model="base", prompt="hi")
        return Envelope(service, body, "cmpl", "text")._common_fields["system_fingerprint"]

    fused = variant(model_impl="fused")
    unsteady = {"deterministic": False, "not_deterministic_because": "it cannot be"}
    eager = variant(model_impl="transformers", cuda_graphs=False, **unsteady)
    fp8 = variant(model_impl="fused", quantization="FP8")
    expanded = variant(model_impl="fused", quantization="NF4", weights_expanded=True)
    fp8_kv = variant(model_impl="fused", kv_cache_dtype="fp8")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert [summarize(each, listener)["engine"] for each in (fused, eager)] == [
            "native, fused decoder, deterministic",
            "native, transformers decoder, without CUDA graphs, not deterministic: it cannot be",
        ]
        assert [summarize(each, listener).get("weights") for each in (fused, fp8, expanded)] == [
            None,
            "FP8",
            "NF4; expanded at load on a CPU, so they save no memory",
        ]
        assert summarize(fp8_kv, listener)["device"] == "cpu, float32, FP8 KV cache"
    assert fingerprint(fused) == fingerprint(variant(model_impl=None))
    others = [variant({"revision": "v2"}), variant({"hf_overrides": {"rope_theta": 5}})]
    others += [fp8, expanded, fp8_kv]
    assert len({fingerprint(each) for each in (fused, eager, *others)}) == 7
    # A choice that is left at its default adds nothing, so a new flag changes no fingerprint.
    basics = (service.version, str(tiny_model), "native", "cpu", "float32", True)
    assert fingerprint(fused) == "fp_" + hashlib.sha256(repr(basics).encode()).hexdigest()[:10]


def test_the_switches_of_the_test_suite_yield_to_a_tests_own_flags():
    switches = {"TEST_DEVICE": "cuda", "TEST_MODEL_IMPL": "transformers"}
    words = switched_flags(["--adapter-memory", "1MiB"], switches)
    assert words[:2] + words[-2:] == ["--device", "cuda", "--model-impl", "transformers"]
    assert "--kv-cache-memory" in words and "--adapter-memory" not in words
    assert switched_flags([], {}) == switched_flags(["--engine", "trtllm"], switches) == []
