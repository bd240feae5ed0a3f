"""This module gives a route the running server's parts."""

from starlette.requests import HTTPConnection

from app.serving.service import Service
from app.serving.tenant import OPERATOR, Tenant


def service_of(connection: HTTPConnection) -> Service:
    service: Service = connection.app.state.service
    return service


def tenant_of(connection: HTTPConnection) -> Tenant:
    """Return the request's owner. A path that needs no key has `OPERATOR`."""
    tenant: Tenant = connection.scope.get("state", {}).get("tenant", OPERATOR)
    return tenant
