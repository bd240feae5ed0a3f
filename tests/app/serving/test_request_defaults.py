import json

import pytest

from adapters.errors import LoraplexError
from app.api.defaults import with_defaults
from app.api.schemas.chat import ChatBody
from app.api.schemas.completions import CompletionBody
from app.api.schemas.triton_server import GenerateBody
from app.serving.request_defaults import FILE, RequestDefaults, read_request_defaults
from app.settings import Settings
from tests.app.api.client import HELLO

PUBLISHED = {"do_sample": True, "eos_token_id": [1, 2], "temperature": 0.7, "top_k": 20}
PUBLISHED |= {"top_p": 1.0, "min_p": None}
DIFFERING = {"temperature": 0.7, "top_k": 20}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / FILE).write_text(json.dumps(PUBLISHED))
    return tmp_path


def read(model_folder, **flags):
    return read_request_defaults(Settings.from_flags(model="m", **flags), model_folder)


def test_the_models_file_counts_only_with_the_flag(folder):
    assert read(folder) == read(folder, generation_config="vllm") == RequestDefaults({}, DIFFERING)
    assert read(folder, generation_config="auto") == RequestDefaults(DIFFERING)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_can_supply_the_file(folder, encoding):
    (folder / "mine").mkdir()
    (folder / "mine" / FILE).write_text('{"top_p": 0.5,\r\n"max_new_tokens": 9}', encoding)
    found = read(folder, generation_config=str(folder / "mine"))
    assert found == RequestDefaults({"top_p": 0.5, "max_new_tokens": 9})


def test_a_model_need_not_have_the_file_but_a_named_folder_must(tmp_path):
    assert read(tmp_path) == read(tmp_path, generation_config="auto") == RequestDefaults()
    with pytest.raises(LoraplexError, match=f"^--generation-config .*a folder that holds {FILE}"):
        read(tmp_path, generation_config=str(tmp_path))


def test_overrides_replace_the_files_values(folder, caplog):
    overrides = '{"temperature": 1, "top_k": null, "min_p": 0.1, "max_tokens": 5}'
    for source in "auto", "vllm":
        found = read(folder, generation_config=source, override_generation_config=overrides)
        assert found == RequestDefaults({"min_p": 0.1})
    assert "max_tokens has no effect" in caplog.text


@pytest.mark.parametrize("text", ["{", "[]", '{"top_p": 7}', '{"temperature": NaN}'])
def test_a_broken_file_is_an_error_only_if_it_is_used(folder, text):
    (folder / FILE).write_text(text)
    assert read(folder) == RequestDefaults()
    with pytest.raises(LoraplexError, match=r"^--generation-config auto: "):
        read(folder, generation_config="auto")


def test_a_bad_value_can_be_overridden_but_not_by_another(folder):
    (folder / FILE).write_text('{"top_p": 7}')
    found = read(folder, generation_config="auto", override_generation_config={"top_p": 0.7})
    assert found.values == {"top_p": 0.7}
    with pytest.raises(LoraplexError, match=r"^--override-generation-config: top_k is 'many'"):
        read(folder, override_generation_config={"top_k": "many"})


def test_only_unset_fields_are_filled():
    def filled(kind, **fields):
        defaults = RequestDefaults(DIFFERING | {"max_new_tokens": 40})
        return with_defaults(kind.model_validate(fields), defaults)

    body = filled(ChatBody, messages=HELLO, temperature=1, top_k=None)
    assert (body.temperature, body.top_k, body.top_p) == (1, 20, 1)
    completion = filled(CompletionBody, prompt="a")
    assert (completion.temperature, completion.max_tokens) == (0.7, 16)
    assert filled(GenerateBody, text_input="a", max_tokens=1).temperature == 1
