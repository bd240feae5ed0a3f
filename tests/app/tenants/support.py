import json
from hashlib import sha256

ACME_KEY, ACME_SECOND_KEY, GLOBEX_KEY = "sk-8d1e04", "sk-77ab52", "sk-c93f60"
OWN, SHARED, THEIRS = "acme/support", "shared/sql", "globex/merger"


def hashed(key):
    return "sha256:" + sha256(key.encode()).hexdigest()


TENANTS = f"""\
[tenants.acme]
keys = ["{ACME_KEY}", "{hashed(ACME_SECOND_KEY)}"]
adapters = ["acme/*", "{SHARED}", "drafts"]
upload = true
upload_quota = "20GiB"
weight = 2

[tenants.globex]
keys = ["{GLOBEX_KEY}"]
adapters = ["globex*", "{SHARED}"]
max_requests = 2
"""


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


ACME, GLOBEX = bearer(ACME_KEY), bearer(GLOBEX_KEY)


def log_entries(server):
    return [json.loads(line) for line in server.log.splitlines()]
