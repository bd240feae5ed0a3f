import os

import pytest

from tests.app.serving.sharing import soak as sharing
from tests.app.serving.soak import soak

SHARING_SECONDS = float(os.environ.get("SOAK_SECONDS", 180))


def test_a_short_soak_ends_with_no_fault(tmp_path):
    assert soak(tmp_path, 400) == []


@pytest.mark.external
@pytest.mark.timeout(SHARING_SECONDS + 900)
async def test_no_client_hurts_another_and_the_server_gives_everything_back(tmp_path):
    faults = await sharing.soak(tmp_path, SHARING_SECONDS)
    assert not faults, "\n".join(faults)
