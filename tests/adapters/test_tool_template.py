"""An adapter's template for requests with tools lies in a subfolder, and is one of its files."""

import pytest

from adapters.sources.files import TOOL_TEMPLATE, ref_of
from adapters.sources.hub import fetch_adapter
from app.generation.chat.templates import choose_template
from tests.adapters.hub import fake_hub
from tests.adapters.serving import put


def write_template(folder, text):
    (folder / TOOL_TEMPLATE).parent.mkdir(exist_ok=True)
    (folder / TOOL_TEMPLATE).write_text(text)


def test_adding_editing_and_removing_it_are_noticed(versions, tokenizer, tmp_path):
    folder = put(versions[0], tmp_path / "adapter")
    (folder / "chat_template.jinja").write_text("without tools")

    def template():
        return choose_template(tokenizer, ref_of("adapter", folder), tools=True).text

    assert template() == "without tools"
    for text in ("first", "and second"):
        write_template(folder, text)
        assert template() == text
    (folder / TOOL_TEMPLATE).unlink()
    assert template() == "without tools"


@pytest.mark.parametrize("subfolder", ["", "/nested"])
def test_it_is_downloaded_from_the_hub(versions, tmp_path, monkeypatch, subfolder):
    write_template(put(versions[0], tmp_path / f"repo{subfolder}"), "{{ tools }}")
    with fake_hub("owner/repo", tmp_path / "repo", tmp_path / "cache", monkeypatch):
        folder = fetch_adapter(f"owner/repo{subfolder}")
    assert (folder / TOOL_TEMPLATE).read_text() == "{{ tools }}"
