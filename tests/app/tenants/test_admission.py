"""No tenant can take the whole queue, and a 429 tells of nobody else's requests."""

from dataclasses import replace

import pytest

from app.errors import ApiError
from app.observability.metrics import Metrics
from app.serving.admission import Admission
from app.serving.lifecycle import Lifecycle
from app.serving.tenant import OPERATOR, Tenant
from app.settings import Settings

A, B, C = (Tenant(name=name) for name in "abc")


@pytest.fixture
def admission():
    settings = Settings(model="base", max_queue=10, max_queue_per_adapter=3)
    return Admission(settings, Metrics("base"), Lifecycle(), 8)


def fill(admission, tenant, model="base"):
    """Admit requests until one is refused. Return their tickets and the refusal's message."""
    tickets = []
    with pytest.raises(ApiError) as refusal:
        for _ in range(100):
            ticket = admission.admit(model, arrived=0.0, adapter=model != "base", tenant=tenant)
            tickets.append(ticket)
    assert refusal.value.status == 429
    return tickets, str(refusal.value)


def test_a_tenant_gets_half_of_the_queue_and_is_not_told_who_has_the_rest(admission):
    for tenant in A, B:
        tickets, message = fill(admission, tenant)
        assert len(tickets) == 5 and "Your half of the queue is full: 5 waiting" in message
    assert fill(admission, C) == ([], "The queue is full (--max-queue). Retry shortly.")
    assert "10 waiting" in fill(admission, OPERATOR)[1]


def test_each_tenant_has_its_own_queue_for_a_shared_adapter(admission):
    for tenant in A, B:
        tickets, message = fill(admission, tenant, "shared")
        assert len(tickets) == 3 and "The queue for 'shared' is full: 3 waiting" in message


def test_max_requests_counts_running_requests_too_and_outlasts_an_edit(admission):
    tickets, message = fill(admission, replace(A, max_requests=7))
    assert len(tickets) == 7 and "may have 7 in flight" in message
    for ticket in tickets:
        ticket.on_tokens(1)
    tickets.pop().finish("ok")
    more, _ = fill(admission, replace(A, max_requests=8))
    assert len(more) == 2
    for ticket in tickets + more:
        ticket.finish("cancelled")
    assert (admission.in_flight_for(A), admission._loads) == (0, {})
