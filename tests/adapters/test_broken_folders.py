"""Every kind of broken folder, under one real server."""

import pytest
import torch

from adapters.errors import AdapterError
from adapters.formats import read_adapter
from tests.adapters.broken import BROKEN, Q, tensor
from tests.adapters.folders import edit_config, edit_tensors, shape_of, train
from tests.adapters.serving import admin, ask, cards, check, put, refusal
from tests.support.models import make_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def folders(tiny_model, root, live):
    for name, (write, _) in BROKEN.items():
        write(tiny_model, root / name)


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_folder_is_a_400_that_says_why(folders, live, name):
    message = refusal(ask(live, name))
    for words in BROKEN[name][1]:
        assert words in message
    card = cards(live)[name]
    assert card["status"] == "unusable"
    assert card["error"] in message
    assert card["error"] in refusal(admin(live, "load", "other-name", name))


def test_broken_folders_stop_no_other_adapter(folders, live, root, versions, oracles):
    put(versions[0], root / "sound")
    check(ask(live, "sound"), oracles[0])
    assert "other-name" not in cards(live)
    assert "Traceback" not in live.log


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({"save": {"save_embedding_layers": True}}, "lm_head.weight"),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, "lm_head.weight"),
        (
            {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
            "lm_head.lora_B.weight",
        ),
    ],
)
def test_tied_tensors_that_differ_are_refused_not_overwritten(tmp_path, options, key):
    model = make_model(tmp_path / "model", tie_word_embeddings=True)
    folder, key = train(model, tmp_path / "adapter", **options), f"base_model.model.{key}"
    edit_tensors(folder, lambda found: found | {key: found[key] + 1})
    with pytest.raises(AdapterError, match="embed_tokens and lm_head, which are tied"):
        read_adapter(folder, shape_of(model))


def test_a_pattern_that_backtracks_for_ever_is_refused(tiny_model, versions, tmp_path):
    edit_config(put(versions[0], tmp_path), alpha_pattern={r"(.|.|.)*\d{9}": 1})
    with pytest.raises(AdapterError, match="regular expression"):
        read_adapter(tmp_path, shape_of(tiny_model))


def test_a_refusal_quotes_a_tensor_name_as_text(tiny_model, versions, tmp_path):
    tensor(f"{Q}\n\x1b[2J", torch.ones(1))(put(versions[0], tmp_path))
    with pytest.raises(AdapterError) as caught:
        read_adapter(tmp_path, shape_of(tiny_model))
    assert str(caught.value).isprintable()
