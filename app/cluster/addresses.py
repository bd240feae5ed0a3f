"""This module gives each replica an address of its own, `/replicas/NAME`, and lists them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

LIST_PATH = "/replicas"
_REPLICAS_PATH = re.compile(rf"{LIST_PATH}/([^/]+)")


@dataclass(frozen=True)
class Address:
    """An address is a request's path, split where the server's own routes begin."""

    root: str
    """This is Ray's route prefix, followed by `/replicas/NAME` if the path has that."""
    route: str
    replica: str | None = None


def split_path(path: str, prefix: str) -> Address:
    """Split a path that begins with Ray's route prefix."""
    route = path.removeprefix(prefix)
    if match := _REPLICAS_PATH.match(route):
        return Address(prefix + match[0], route[match.end() :], match[1])
    return Address(prefix, route)


def scrape_targets(host: str, prefix: str, names: Sequence[str]) -> list[dict[str, Any]]:
    """Describe the replicas in the format of Prometheus's HTTP service discovery."""
    return [
        {
            "targets": [host],
            "labels": {"instance": name, "__metrics_path__": f"{prefix}{LIST_PATH}/{name}/metrics"},
        }
        for name in names
    ]
