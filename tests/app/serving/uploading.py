"""Uploading to a real server, at once or in stages."""

import http.client
import json
from urllib.parse import quote

import httpx

from tests.adapters.serving import ADMIN


def files_of(folder, changes=None):
    """The folder's files by name. In `changes`, None leaves one out."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()} | (changes or {})
    return {file: data for file, data in files.items() if data is not None}


def path_of(name):
    # httpx would resolve the dots of a name that is meant to be refused.
    return "/v1/adapters/" + quote(name).replace(".", "%2E")


def upload(server, name, folder, changes=None, headers=ADMIN):
    parts = [("files", item) for item in files_of(folder, changes).items()]
    return server.http.put(path_of(name), files=parts, headers=headers)


def delete(server, name, headers=ADMIN):
    return server.http.delete(path_of(name), headers=headers)


def outcome(response):
    return response.status_code, (response.json().get("error") or {}).get("code")


def leftovers(folder):
    return [path.name for path in folder.glob(".*") if path.name != ".lock"]


def staged_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob(".upload-*/new/*"))


class SlowUpload:
    """An upload whose head has been sent. Its body goes when the test says so."""

    def __init__(self, server, name, files, headers=ADMIN, declared=None):
        parts = [("files", item) for item in files.items()]
        request = httpx.Request("PUT", server.url, files=parts)
        self._body = request.read()
        self._connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
        self._connection.putrequest("PUT", path_of(name))
        self._connection.putheader("Content-Type", request.headers["content-type"])
        self._connection.putheader("Content-Length", declared or len(self._body))
        self._connection.putheader("Authorization", headers["Authorization"])
        self._connection.endheaders()

    def send(self, *, keep=0):
        """Send the body but for its last `keep` bytes."""
        end = len(self._body) - keep
        self._connection.send(self._body[:end])
        self._body = self._body[end:]
        return self

    def answer(self):
        response = self._connection.getresponse()
        answer = httpx.Response(response.status, json=json.loads(response.read()))
        self.close()
        return answer

    def close(self):
        self._connection.close()
