"""Real HAProxy with deploy/haproxy.cfg, in front of two real replicas."""

from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from tests.deploy.programs import answers, edited, find, running
from tests.support.server import eventually, free_port


@dataclass
class Balancer:
    """It has the fields of a `Server` that the helpers for requests use."""

    port: int
    url: str
    http: httpx.Client


@contextmanager
def ready(*servers):
    """Yields the servers as a list, and on leaving stops those that are in the list by then."""
    replicas = list(servers)
    try:
        for replica in replicas:
            replica.wait_ready()
        yield replicas
    finally:
        for replica in replicas:
            replica.stop()


@contextmanager
def haproxy(replicas, changes=None):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    ports = {8080: port, 8001: replicas[0].port, 8002: replicas[1].port}
    addresses = {f":{old}\n": f":{new}\n" for old, new in ports.items()}
    with TemporaryDirectory() as folder:
        file = Path(folder, "haproxy.cfg")
        file.write_text(edited("haproxy.cfg", addresses | (changes or {})))
        with (
            running(find("haproxy", "apt-get install haproxy"), "-f", file),
            httpx.Client(base_url=url, headers=replicas[0].http.headers, timeout=120) as client,
        ):
            eventually(lambda: answers(f"{url}/health"))
            yield Balancer(port, url, client)
