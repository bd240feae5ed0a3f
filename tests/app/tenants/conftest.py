import shutil

import pytest

from tests.app.support import ADMIN_KEY, API_KEY
from tests.app.tenants.support import OWN, SHARED, TENANTS, THEIRS
from tests.support.server import Server


@pytest.fixture(scope="package")
def tenants_file(tmp_path_factory):
    file = tmp_path_factory.mktemp("tenants") / "tenants.toml"
    file.write_text(TENANTS)
    return file


@pytest.fixture(scope="package")
def walled(tiny_model, tiny_adapters, tenants_file, tmp_path_factory):
    """Serves acme and globex, with room for six sequences. `http` bears the operator's key."""
    root = tmp_path_factory.mktemp("walled")
    shutil.copytree(tiny_adapters / "blue", root / "globex-unloaded")
    shutil.copytree(tiny_adapters / "blue", root / "globex-broken")
    (root / "globex-broken/adapter_config.json").write_text("{")
    # acme may see `drafts`, which is no adapter, and not what is in it.
    shutil.copytree(tiny_adapters / "blue", root / "drafts/globex-plan")
    flags = ["--tenants", tenants_file, "--admin-key", ADMIN_KEY, "--adapters", root]
    flags += ["--max-num-seqs", 6, "--log-format", "json", "--log-level", "debug"]
    for name, colour in {OWN: "red", SHARED: "green", THEIRS: "blue"}.items():
        flags += ["--adapter", f"{name}={tiny_adapters / colour}"]
    with Server(tiny_model, *flags, api_key=API_KEY) as running:
        yield running
