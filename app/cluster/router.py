"""This router takes the place of Ray's own between an ingress and the replicas.

Ray's own remembers where a key was served, and hears of that too late for a first burst. It also
cannot send a request to a replica by name.
"""

import random
import time
from typing import Any

from ray.serve.request_router import RequestRouter

from app.cluster import roster
from app.cluster.choice import choose_replica

_PATIENCE_SECONDS = 2
"""A request goes to any replica once the chosen one has not answered Ray for this long."""


class AdapterRouter(RequestRouter):  # type: ignore[misc]
    """A request's `multiplexed_model_id` is an adapter's key, a replica's name, or empty."""

    def initialize_state(self, spill_at: int) -> None:
        self._spill_at = spill_at
        roster.names = []

    def update_replicas(self, replicas: list[Any]) -> None:
        super().update_replicas(replicas)
        roster.names = sorted(replica.replica_id.unique_id for replica in replicas)

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        """Return groups of replicas. Ray takes the least busy of the first group that answers."""
        # Ray settles a tie by the order of the group.
        everyone = random.sample(candidate_replicas, len(candidate_replicas))
        if pending_request is None:
            return [everyone]
        # Without this, Ray would try again without a pause while no replica answers.
        pending_request.routing_context.should_backoff = True
        key = pending_request.metadata.multiplexed_model_id
        if not key:
            return [everyone]
        by_name = {replica.replica_id.unique_id: replica for replica in everyone}
        if key in by_name:
            return [[by_name[key]]]
        loads = {name: self._load(replica) for name, replica in by_name.items()}
        chosen = by_name[choose_replica(key, loads, self._spill_at)]
        if time.time() - pending_request.created_at < _PATIENCE_SECONDS:
            return [[chosen]]
        return [[chosen], everyone]

    def _load(self, replica: Any) -> int:
        """Return a replica's open requests as last heard. Ray asks again if that was long ago."""
        return self.replica_queue_len_cache.get(replica.replica_id) or 0
