"""`loraplex adapter inspect`, `convert` and `verify`."""

import json
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from typer.testing import CliRunner

from adapters.errors import LoraplexError
from app.cli.adapter.command import commands
from app.cli.adapter.reference import Reference
from tests.adapters.families import PROMPT, make_family, make_vision_model, peft_logits
from tests.adapters.folders import CONFIG, WEIGHTS, cast, edit_config, rename_keys, to_npy, train
from tests.adapters.hub import failing_hub, fake_hub
from tests.adapters.serving import ask, cards, check, put
from tests.engines.native.models.families import make_family as make_engine_family
from tests.support import experts as layouts
from tests.support.models import make_adapter, make_model
from tests.support.server import ROOT, Server, free_port

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def run(*words, code=0):
    result = CliRunner().invoke(commands, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stdout


def test_inspect_says_what_a_folder_holds_without_the_model(tiny_model, tmp_path):
    options = {"rank_pattern": {"v_proj": 2}, "use_dora": True, "modules_to_save": ["norm"]}
    train(tiny_model, tmp_path, target_modules=["q_proj", "1.self_attn.v_proj"], **options)
    found = json.loads(run("inspect", tmp_path, "--json"))
    assert found | {"digest": None} == {
        "format": "peft", "ranks": [2, 8], "scales": [2, 8], "digest": None, "fits": None,
        "targets": ["q_proj (layers 0-1)", "v_proj (layer 1)"], "extras": ["DoRA", "trained norm"],
        "bytes": 4 * (2 * (8 * 128 + 64) + (2 * 96 + 32) + 64),
    }  # fmt: skip
    assert f"digest   {found['digest']}\n" in run("inspect", tmp_path)


def test_inspect_shows_the_digest_that_the_server_answers_with(live, root, tiny_model, versions):
    to_npy(folder := put(versions[0], root / "inspected"))
    assert "pass --model" in run("inspect", folder)
    shown = run("inspect", folder, "--model", tiny_model)
    assert ask(live, "inspected").json()["batching"]["adapter_digest"] in shown
    assert f"fits     {tiny_model}" in shown


def test_inspect_exits_1_with_one_line_if_the_adapter_does_not_fit(versions, tmp_path):
    model = make_model(tmp_path, hidden_size=32)
    command = [sys.executable, "-m", "app", "adapter", "inspect", versions[0], "--model", model]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and "does not fit" in line and "needs [32, 8]" in line


def test_convert_repairs_files_whose_converter_left_the_scale_out(
    live, root, tiny_model, versions, oracles
):
    to_npy(old := put(versions[0], root / "unscaled"), columns=3, with_scale=False)
    with pytest.raises(AssertionError):
        check(ask(live, "unscaled"), oracles[0])
    run("convert", old, root / "repaired", "--model", tiny_model, "--scale", 10 / 8)
    check(ask(live, "repaired"), oracles[0])
    assert cards(live)["repaired"]["format"] == "peft"


def test_convert_keeps_the_chat_template_and_overwrites_nothing(tiny_model, versions, tmp_path):
    source, target = put(versions[0], tmp_path / "source"), tmp_path / "new/target"
    (source / "chat_template.jinja").write_text("{{ messages[0].content }}")
    run("convert", source, target, "--model", tiny_model)
    assert {file.name for file in target.iterdir()} == {CONFIG, WEIGHTS, "chat_template.jinja"}
    for taken in (source, target):
        with pytest.raises(LoraplexError, match="already exists"):
            run("convert", source, taken, "--model", tiny_model)
    for scale in ("0", "nan", "inf"):
        with pytest.raises(LoraplexError, match="--scale"):
            run("convert", source, tmp_path / "other", "--model", tiny_model, "--scale", scale)
    assert [path.name for path in target.parent.iterdir()] == ["target"]


def test_convert_keeps_the_template_for_tools(tiny_model, versions, tmp_path):
    source, target = put(versions[0], tmp_path / "source"), tmp_path / "target"
    template = "additional_chat_templates/tool_use.jinja"
    (source / template).parent.mkdir()
    (source / template).write_text("{{ tools }}")
    run("convert", source, target, "--model", tiny_model)
    assert (target / template).read_text() == "{{ tools }}"


def test_inspect_and_convert_take_any_family_even_if_it_is_quantised(tmp_path):
    model = make_family(tmp_path / "model", "gpt2")
    source, target = train(model, tmp_path / "source"), tmp_path / "target"
    run("convert", source, target, "--model", model)
    torch.testing.assert_close(peft_logits(model, target), peft_logits(model, source))
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "attn.c_attn (layers 0-1)" in run("inspect", source, "--model", tmp_path)


def test_the_reference_takes_a_text_adapter_for_a_vision_checkpoint(tmp_path):
    vision, text = make_vision_model(tmp_path)
    folder, tokens = train(text, tmp_path / "adapter"), PROMPT[0].tolist()
    reference = Reference(str(vision), folder, "cpu")
    reference.attach()
    [score], [note] = reference.score(tokens, [5]), reference.notes
    expected = peft_logits(text, folder)[0, -1].log_softmax(-1)[5]
    assert score.logprob == pytest.approx(float(expected), abs=1e-3)
    assert "converted copy" in note and reference.vocab == 320


def verify(url, name, folder, *flags, code):
    prompts = ["--prompt", "the quick brown fox", "--prompt", "one server answers"]
    return run("verify", url, name, folder, *prompts, *flags, code=code)


@pytest.fixture(scope="module")
def mine(root, versions):
    """Served as `mine`. Its scale is 26 / 8."""
    return put(versions[2], root / "mine")


@pytest.mark.parametrize("flags", [[], ["--chat"]])
def test_verify_passes_a_server_that_answers_as_peft_does(live, mine, flags):
    assert verify(f"{live.url}/v1", "mine", mine, *flags, code=0).endswith("matches the adapter.\n")


def test_the_commands_use_a_cached_model_while_the_hub_is_silent(
    live, tiny_model, mine, tmp_path, monkeypatch
):
    model = ["--model", "owner/model"]
    with fake_hub("owner/model", tiny_model, tmp_path / "cache", monkeypatch) as fetched:
        run("inspect", mine, *model)
        assert fetched == ["config.json"]
        verify(live.url, "mine", mine, *model, code=0)
    with failing_hub("silent", tmp_path / "cache", monkeypatch):
        run("inspect", mine, *model)
        run("convert", mine, tmp_path / "converted", *model)
        verify(live.url, "mine", mine, *model, code=0)


def test_verify_catches_an_ignored_adapter(live, mine):
    assert "matches the bare base model" in verify(live.url, "base", mine, code=1)


def test_verify_catches_a_wrong_scale_and_names_it(live, root, mine):
    to_npy(put(mine, root / "old-converter"), with_scale=False)
    report = verify(live.url, "old-converter", mine, code=1)
    assert "matches neither" in report and "0.308 times" in report and "alpha/r left out" in report


def test_verify_catches_another_adapter(live, root, mine, versions):
    put(versions[0], root / "theirs")
    report = verify(live.url, "theirs", mine, code=1)
    assert "matches neither" in report and "times its scale" not in report


def test_verify_allows_for_rounding_unless_told_not_to(live, root, mine):
    cast(put(mine, root / "rounded"), torch.bfloat16)
    verify(live.url, "rounded", mine, code=0)
    assert "matches neither" in verify(live.url, "rounded", mine, "--tolerance", 1e-4, code=1)


def test_verify_catches_another_chat_template(live, mine, tmp_path):
    (put(mine, tmp_path) / "chat_template.jinja").write_text("Q: {{ messages[0].content }}\nA:")
    report = verify(live.url, "mine", tmp_path, "--chat", code=1)
    assert "token ids differ" in report and "chat template" in report


def test_verify_reads_a_utf16_template_as_the_server_does(live, root, mine):
    folder = put(mine, root / "utf16")
    (folder / "chat_template.jinja").write_text("é {{ messages[0].content }}", "utf-16")
    assert verify(live.url, "utf16", folder, "--chat", code=0).endswith("matches the adapter.\n")


def test_verify_does_not_pass_an_adapter_that_changes_nothing(live, tiny_model, tmp_path):
    assert "Cannot tell" in verify(
        live.url, "base", train(tiny_model, tmp_path, strength=0), code=1
    )


def test_verify_says_when_it_is_peft_that_ignores_the_tensors(live, mine, tmp_path):
    rename_keys(put(mine, tmp_path), "base_model.", "module.base_model.")
    assert "PEFT did not find" in verify(live.url, "mine", tmp_path, code=1)


def test_verify_takes_npy_files_given_the_model(live, tiny_model, mine, tmp_path):
    to_npy(put(mine, tmp_path))
    with pytest.raises(LoraplexError, match="--model"):
        verify(live.url, "mine", tmp_path, code=1)
    verify(live.url, "mine", tmp_path, "--model", tiny_model, code=0)


@contextmanager
def plainer(server, unknown):
    """The same server as another product: one that refuses the fields in `unknown`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            refused = body.keys() & unknown
            data = b"unknown field" if refused else server.http.post(self.path, json=body).content
            self.send_response(400 if refused else 200)
            self.end_headers()
            self.wfile.write(data)

    with HTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{proxy.server_port}"
        proxy.shutdown()


@pytest.mark.parametrize(
    ("unknown", "note"), [("return_token_ids", "no prompt token ids"), ("logprobs", "no log-prob")]
)
def test_verify_works_with_what_a_plainer_server_gives(live, mine, unknown, note):
    flags = [
        word for text in ("the lazy", "many requests", "every user") for word in ("--prompt", text)
    ]
    with plainer(live, {unknown}) as url:
        assert note in verify(url, "mine", mine, *flags, code=0)
        assert "bare base model" in verify(url, "base", mine, *flags, code=1)


def test_verify_explains_what_keeps_it_from_comparing(live, mine, tmp_path):
    with pytest.raises(LoraplexError, match=r"answered 404: .*does not exist"):
        verify(live.url, "absent", mine, code=1)
    with pytest.raises(LoraplexError, match="No completion came from"):
        verify(f"127.0.0.1:{free_port()}", "mine", mine, code=1)
    edit_config(put(mine, tmp_path), r=3)
    with pytest.raises(LoraplexError, match="PEFT cannot load"):
        verify(live.url, "mine", tmp_path, code=1)


def test_verify_names_unsloths_older_order_of_experts_and_convert_repairs_it(tmp_path):
    model = make_engine_family("mixtral", tmp_path / "model")
    saved = make_adapter(model, tmp_path / "saved", target_modules=["w1", "w2", "w3"])
    use, served = torch.linspace(0.2, 2, 4)[:, None, None], tmp_path / "served"

    def trained(name, write, **config):
        def unevenly(module, *pairs):
            return write(module, *((a, b * use) for a, b in pairs))

        return layouts.rewrite(saved, served / name, 4, unevenly, **config)

    right, old = trained("right", layouts.fused), trained("old", layouts.grouped_by_expert)
    marked = trained("marked", layouts.grouped_by_expert, lora_B_layout="grouped_by_expert")
    run("convert", old, served / "repaired", "--model", model, "--regroup-experts")
    with pytest.raises(LoraplexError, match="needs no such repair"):
        run("convert", marked, tmp_path / "twice", "--model", model, "--regroup-experts")
    with Server(model, "--adapters", served) as server:
        common = "--model", model, "--prompt", "the lazy dog", "--max-tokens", 4
        assert "--regroup-experts" in run("verify", server.url, "old", old, *common)
        assert "Unsloth" not in run("verify", server.url, "repaired", right, *common)
        assert "converted copy" in run("verify", server.url, "right", marked, *common)
