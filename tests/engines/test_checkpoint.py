import json

import pytest

from engines.checkpoint import open_checkpoint, resolve_checkpoint, resolve_tokenizer
from engines.protocol import StartupError
from tests.adapters.hub import COMMIT, NO_SUCH_REVISION, fake_hub

REPO = "owner/model"
TOKENIZER = {"config.json", "tokenizer.json", "tokenizer.model", "chat_template.json"}
TOKENIZER |= {"additional_chat_templates/tool_use.jinja"}
SMALL = TOKENIZER | {"generation_config.json", "hf_quant_config.json", "recipe.yaml"}
SHARDS = {"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"}
SAFETENSORS = SHARDS | {"model.safetensors.index.json"}
UNWANTED = {"onnx/model.onnx", "original/tokenizer.model", "onnx/quantize_config.json"}
UNWANTED |= {"consolidated.safetensors", "trainer_state.json", "training_args.bin", "modeling.py"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def holding(names):
        for name in names:
            file = tmp_path / "repo" / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps({"name": name, "weight_map": {s: s for s in SHARDS}}))
        return fake_hub(REPO, tmp_path / "repo", tmp_path / "cache", monkeypatch)

    return holding


def test_the_weights_come_last_and_only_what_serving_reads_comes(hub):
    with hub(SMALL | SAFETENSORS | UNWANTED | {"pytorch_model.bin"}) as fetched:
        checkpoint = open_checkpoint(REPO, revision="v2")
        assert set(fetched) == SMALL
        checkpoint.fetch_weights()
    assert sorted(fetched) == sorted(SMALL | SAFETENSORS)
    assert checkpoint.folder.name == COMMIT
    assert all((checkpoint.folder / name).is_file() for name in fetched)


def test_pickles_come_if_there_are_no_safetensors(hub):
    pickles = {"pytorch_model-00001-of-00001.bin", "pytorch_model.bin.index.json"}
    with hub(SMALL | pickles | UNWANTED) as fetched:
        resolve_checkpoint(REPO)
    assert set(fetched) == SMALL | pickles


@pytest.mark.parametrize("weights", [SAFETENSORS, {"pytorch_model.bin"}])
def test_a_cached_model_needs_no_hub(hub, weights, monkeypatch):
    with hub(SMALL | weights):
        folder = resolve_checkpoint(REPO)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert resolve_checkpoint(REPO) == folder


def test_an_interrupted_download_is_completed(hub):
    with hub(SMALL | SAFETENSORS):
        shard = resolve_checkpoint(REPO) / min(SHARDS)
        shard.unlink()
        resolve_checkpoint(REPO)
    assert shard.is_file()


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"q4.gguf"}, "only GGUF"),
        ({"config.json", "onnx/model.onnx"}, "only ONNX"),
        (SMALL | {"flax_model.msgpack"}, "only Flax"),
        (SMALL, "no weights"),
    ],
)
def test_other_formats_are_refused_with_the_remedy(hub, files, words):
    with hub(files) as fetched, pytest.raises(StartupError, match=f"{words}.*model.safetensors"):
        resolve_checkpoint(REPO)
    assert set(fetched) <= SMALL


def test_a_revision_must_exist_and_needs_a_hub_model(hub, tmp_path):
    with hub(SMALL), pytest.raises(StartupError, match="Check --revision"):
        open_checkpoint(REPO, revision=NO_SUCH_REVISION)
    with pytest.raises(StartupError, match=r"--revision .* local folder"):
        open_checkpoint(str(tmp_path / "repo"), revision="v2")


def test_a_tokenizer_comes_without_its_model(hub):
    with hub(SMALL | SAFETENSORS | UNWANTED) as fetched:
        resolve_tokenizer(REPO)
    assert set(fetched) == TOKENIZER
