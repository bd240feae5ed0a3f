"""moto's S3 server, as a process on the loopback address.

Every client gets its endpoint and credentials, so none looks for them anywhere else.
"""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import psutil

from tests.support.server import eventually, free_port

BUCKET = "bucket"
KEY, SECRET, TOKEN = "AKIASECRETKEYID", "SECRET-key", "SECRET-token"


def lead_clients_to(patch, endpoint):
    """Replace all that the environment says about AWS and proxies."""
    for name in list(os.environ):
        if name.startswith("AWS_") or "proxy" in name.lower():
            patch.delenv(name)
    patch.setenv("AWS_ENDPOINT_URL", endpoint)
    patch.setenv("AWS_ACCESS_KEY_ID", KEY)
    patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    patch.setenv("AWS_SESSION_TOKEN", TOKEN)
    patch.setenv("AWS_REGION", "us-east-1")
    patch.setenv("AWS_EC2_METADATA_DISABLED", "true")


class S3:
    def __init__(self, log, patch):
        import boto3

        self._port, self._log = free_port(), log
        self.endpoint = f"http://127.0.0.1:{self._port}"
        lead_clients_to(patch, self.endpoint)
        self.client = boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            region_name="us-east-1",
        )
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self._port)]
        with log.open("wb") as stream:
            self._process = psutil.Popen(command, stdout=stream, stderr=subprocess.STDOUT)

    def __enter__(self):
        try:
            eventually(self._listens, timeout=120)
            self.client.create_bucket(Bucket=BUCKET)
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def log(self):
        """It has a line for each request."""
        return self._log.read_text()

    def put(self, key, data=b"x"):
        self.client.put_object(Bucket=BUCKET, Key=key, Body=data)

    def put_folder(self, folder, prefix):
        for file in sorted(folder.iterdir()):
            self.put(f"{prefix}/{file.name}", file.read_bytes())

    def delete(self, *keys):
        for key in keys:
            self.client.delete_object(Bucket=BUCKET, Key=key)

    @contextmanager
    def hanging(self):
        self._process.suspend()
        try:
            yield
        finally:
            self._process.resume()

    def kill(self):
        if self._process.poll() is None:
            self._process.kill()
            self._process.wait()

    def _listens(self):
        assert self._process.poll() is None, self.log
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0
