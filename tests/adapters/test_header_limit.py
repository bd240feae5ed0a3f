import pytest

from adapters.errors import AdapterError
from adapters.formats.tensors import read_tensors
from adapters.sources.files import SAFETENSORS


def test_a_header_of_gigabytes_is_refused_unread(tmp_path):
    with (tmp_path / SAFETENSORS).open("wb") as file:
        file.write((2**31).to_bytes(8, "little"))
        file.truncate(2**31 + 8)
    with pytest.raises(AdapterError, match="header is over the limit"):
        read_tensors(tmp_path / SAFETENSORS)
