"""This module describes request bodies in the OpenAPI document.

Routes read their bodies with `read_body` instead of through FastAPI, so FastAPI cannot see them.
"""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

from app.api.schemas.base import Wire


def documented(model: type[BaseModel]) -> dict[str, Any]:
    """Return the `openapi_extra` for a route whose body is `model`."""
    schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
    if issubclass(model, Wire):
        # A body may refuse a field that it inherits.
        for name in model.refused:
            schema["properties"].pop(name, None)
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


class DocumentedApp(FastAPI):
    """This app moves each body's nested models to `components`, where its references point."""

    def __init__(self, **options: Any) -> None:
        # Swagger UI comes from a CDN and cannot send the key, so /docs is a page of our own.
        super().__init__(docs_url="/docs/swagger", **options)

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        schemas = document.setdefault("components", {}).setdefault("schemas", {})
        for operations in document["paths"].values():
            for operation in operations.values():
                for content in operation.get("requestBody", {}).get("content", {}).values():
                    schemas.update(content["schema"].pop("$defs", {}))
        return document
