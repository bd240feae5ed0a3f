"""This module is the wall between tenants: to each of them, another's adapter does not exist.

Routes reach the registry's names only through these functions, and a request gets its owner here.
"""

import hmac
import json
import secrets
from dataclasses import dataclass

from msgspec import structs

from adapters.identity import AdapterRef
from app.errors import ApiError
from app.serving.entry import RegistryEntry
from app.serving.names import choose_adapter, not_found
from app.serving.registry import Registry
from app.serving.tenant import OPERATOR, Tenant
from engines.protocol import Request

_SALT_SECRET = secrets.token_bytes(32)


async def resolve_adapter(
    registry: Registry, tenant: Tenant, model: str | None, lora: str | None
) -> AdapterRef | None:
    """Return the adapter version that a tenant's request names, or None for the base model.

    This raises what `Registry.resolve` does. For a name that the tenant may not see, the disk is
    not asked, so neither the answer nor its time depends on whether the adapter exists.
    """
    if tenant is OPERATOR:
        return await registry.resolve(model, lora)
    name, param = choose_adapter(model, lora, registry.base_names, _KnownTo(tenant, registry))
    if name is None:
        return None
    if not tenant.sees(name):
        raise not_found(name, param)
    try:
        # As `lora`, the name is taken as it stands, so no other than this one can be resolved.
        return await registry.resolve(None, name)
    except ApiError as error:
        if error.status == 404:
            # The registry's own text is for the operator, and may point to other names.
            raise not_found(name, param) from None
        error.param = param
        raise


def visible_names(registry: Registry, tenant: Tenant) -> list[str]:
    """Return the adapters that /v1/models lists for a tenant."""
    return list(filter(tenant.sees, registry.names()))


async def visible_entries(registry: Registry, tenant: Tenant) -> dict[str, RegistryEntry]:
    """Return what /v1/adapters lists for a tenant, unusable adapters included."""
    entries = await registry.refresh_all()
    return {name: entry for name, entry in entries.items() if tenant.sees(name)}


def owned_by(tenant: Tenant, request: Request) -> Request:
    """Return the engine's request with the tenant's share, and a prefix cache of its own.

    The salt is keyed with a secret, so that no client can search for a `cache_salt` that an engine
    would take for another tenant's.
    """
    if tenant is OPERATOR:
        return request
    both = json.dumps([tenant.name, request.cache_salt]).encode()
    salt = hmac.digest(_SALT_SECRET, both, "sha256").hex()
    return structs.replace(
        request, tenant=tenant.name, tenant_weight=tenant.weight, cache_salt=salt
    )


@dataclass(frozen=True)
class _KnownTo:
    """This holds those of the registry's names that a tenant may see."""

    tenant: Tenant
    registry: Registry

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.tenant.sees(name) and self.registry.knows(name)
