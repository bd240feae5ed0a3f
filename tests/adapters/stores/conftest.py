import os

import pytest

from tests.adapters.stores.s3 import S3


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """An S3 server. Meanwhile the environment leads every client to it, and nowhere else."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("AWS_") or "proxy" in name.lower():
                patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with S3(tmp_path_factory.mktemp("s3") / "log") as running:
            for name, value in running.variables.items():
                patch.setenv(name, value)
            yield running
