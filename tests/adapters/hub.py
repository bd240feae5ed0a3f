"""As much of the Hugging Face Hub as its real client needs to download one repository."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import HfApi, snapshot_download

from adapters.sources import hub_snapshot

COMMIT = "c0ffee" * 6 + "0123"
NO_SUCH_REVISION = "never-pushed"
FAILURES = {
    "silent": "no answer",
    "trickling": "no answer",
    "closing": "(?i)disconnected|closed",
    "garbled": "request to the Hub failed",
    "403": "403: Reason 403",
    "429": "429: Reason 429",
    "503": "503: Reason 503",
}
"""These are the ways in which `serve_failure` fails, each with what a user is to be told."""


@contextmanager
def fake_hub(repo, folder, cache, monkeypatch, **options):
    """Point this process's Hub client at `serve_hub`, and yield the names that it fetches."""
    with serve_hub(repo, folder, **options) as (endpoint, fetched):
        _point_at(endpoint, cache, monkeypatch)
        yield fetched


@contextmanager
def failing_hub(failure, cache, monkeypatch):
    """Point this process's Hub client at `serve_failure`, and yield the paths that it asks for."""
    with serve_failure(failure) as (endpoint, asked):
        _point_at(endpoint, cache, monkeypatch)
        if FAILURES[failure] == "no answer":
            monkeypatch.setattr(hub_snapshot, "CACHED_WAIT_SECONDS", 0.1)
            monkeypatch.setattr(hub_snapshot, "UNCACHED_WAIT_SECONDS", 0.1)
            monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 0.1)
        yield asked


def _point_at(endpoint, cache, monkeypatch):
    download = partial(snapshot_download, endpoint=endpoint, cache_dir=cache, token=False)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.model_info", HfApi(endpoint, token=False).model_info)
    monkeypatch.setattr(hub_snapshot, "_silent_until", 0.0)


@contextmanager
def serve_failure(failure):
    """Yield the address of a Hub that fails every request, and a list of their paths."""
    asked, ended = [], threading.Event()

    class Handler(_Handler):
        def do_GET(self):
            asked.append(self.path)
            if failure == "silent":
                ended.wait()
            elif failure == "trickling":
                self.answer(200, {"Content-Length": 10**6})
                with suppress(OSError):
                    while not ended.wait(0.02):
                        self.wfile.write(b" ")
            elif failure == "garbled":
                self.answer(200, {}, b"<html>Sign in to this network</html>")
            elif failure != "closing":
                self.answer(int(failure), {"X-Error-Message": f"Reason {failure}"})

    with _serving(Handler) as endpoint:
        try:
            yield endpoint, asked
        finally:
            ended.set()


@contextmanager
def serve_hub(repo, folder, commit=COMMIT, forbidden=()):
    """Yield the address of a Hub that holds `folder`, and a list of the files fetched from it.

    It lists the `forbidden` files, but refuses them.
    """
    fetched = []
    found = (path for path in folder.rglob("*") if path.is_file())
    files = {str(path.relative_to(folder)): path.read_bytes() for path in found}

    class Handler(_Handler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            status, headers, data = 200, {"X-Repo-Commit": commit}, b""
            if path.startswith(f"/api/models/{repo}/tree"):
                data = json.dumps([_entry(*item) for item in files.items()]).encode()
            elif path.startswith(f"/api/models/{repo}/revision/{NO_SUCH_REVISION}"):
                status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
            elif path.startswith(f"/api/models/{repo}"):
                siblings = [{"rfilename": name} for name in files]
                data = json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode()
            elif (name := path.removeprefix(f"/{repo}/resolve/{commit}/")) in forbidden:
                status, headers = 403, {"X-Error-Message": "The token may not read this"}
            elif name in files:
                data = files[name]
                headers["ETag"] = _entry(name, data)["oid"]
                if self.command == "GET":
                    fetched.append(name)
            else:
                status, headers = 404, {"X-Error-Code": "RepoNotFound"}
            self.answer(status, headers, data)

    with _serving(Handler) as endpoint:
        yield endpoint, fetched


class _Handler(BaseHTTPRequestHandler):
    def answer(self, status, headers, data=b""):
        self.send_response(status)
        for header in ({"Content-Length": len(data)} | headers).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@contextmanager
def _serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def _entry(name, data):
    oid = hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()
    return {"type": "file", "path": name, "size": len(data), "oid": oid}
