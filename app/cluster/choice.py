"""This module chooses the replica for an adapter, by rendezvous hashing with a bound on load.

The choice needs no memory, so every ingress makes the same one from an adapter's first request on.
When a replica comes or goes, only the adapters that it gains or had move.
"""

from collections.abc import Mapping

from xxhash import xxh3_64_intdigest

_IMBALANCE = 1.25
"""When all replicas are busy, one keeps its adapters up to this multiple of the least load."""


def choose_replica(key: str, loads: Mapping[str, int], spill_at: int) -> str:
    """Return the first replica in this key's own order that is not too busy.

    `loads` has each replica's open requests. A replica with `spill_at` of them is passed over.
    """
    least = min(loads.values())
    most = spill_at - 1 if least < spill_at else least * _IMBALANCE
    able = [name for name, load in loads.items() if load <= most]
    return max(able, key=lambda name: xxh3_64_intdigest(f"{key} {name}".encode()))
