"""These are the routes of vLLM that a trainer calls, beside those that load its adapters."""

from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request, Response

from app.api.auth import require_admin
from app.api.disconnect import unless_client_leaves
from app.api.schemas.base import Json
from app.api.state import service_of
from app.api.streams import json_response
from app.errors import ApiError
from app.serving.service import Service

NO_LIMIT = 2**31 - 1
"""Trainers compare vLLM's limits with what they need, so a missing limit must be a number too."""

router = APIRouter(tags=["training"])
_ADMIN = [Depends(require_admin)]


@router.get("/version")
async def version(request: Request) -> Response:
    """Return loraplex's version."""
    return json_response({"version": service_of(request).version})


@router.get("/server_info")
async def server_info(
    request: Request,
    config_format: Annotated[
        Literal["json", "text"], Query(description="Has no effect: the answer is always JSON.")
    ] = "json",
) -> Response:
    """Describe the model and the limits, under the names of vLLM's config."""
    return json_response({"vllm_config": _vllm_config(service_of(request))})


@router.post("/pause", dependencies=_ADMIN)
async def pause(
    request: Request,
    mode: Annotated[
        Literal["keep", "wait", "abort"],
        Query(description="`wait` answers once the running requests have ended. No `abort`."),
    ] = "keep",
    wait_for_inflight_requests: Annotated[bool, Query(description="As `mode=wait`.")] = False,
    clear_cache: Annotated[
        bool, Query(description="Has no effect: an adapter never meets another version's KV.")
    ] = False,
) -> Response:
    """Hold new requests on this replica until /resume. Running ones go on."""
    if mode == "abort":
        raise ApiError(
            "A pause aborts nothing, because a running request finishes on the adapter that it "
            "began with. Send mode=keep or mode=wait.",
            param="mode",
            code="unsupported_value",
        )
    service = service_of(request)
    lifecycle, seconds = service.lifecycle, service.settings.stall_timeout
    if lifecycle.state != "ready":
        message = "The server is shutting down, and cannot pause."
        raise ApiError(message, status=503, code=f"server_{lifecycle.state}")
    lifecycle.pause.begin(seconds)
    if mode == "wait" or wait_for_inflight_requests:
        waiting = lifecycle.pause.outlast(lambda: service.admission.in_flight, seconds)
        await unless_client_leaves(request, waiting)
        if not lifecycle.pause.active:
            message = "A /resume or a shutdown ended the pause while requests still ran."
            raise ApiError(message, status=409, code="pause_ended")
    return json_response({"status": "paused"})


@router.post("/resume", dependencies=_ADMIN)
async def resume(request: Request) -> Response:
    """End the pause, if there is one."""
    service_of(request).lifecycle.pause.end()
    return json_response({"status": "resumed"})


@router.get("/is_paused")
async def is_paused(request: Request) -> Response:
    """Say whether new requests are being held."""
    return json_response({"is_paused": service_of(request).lifecycle.pause.active})


def _vllm_config(service: Service) -> Json:
    """Each field is chosen by hand, so that no key, path or adapter's name can get in."""
    settings, info = service.settings, service.engine.info
    lora_config = None
    if info.max_lora_rank != 0:
        lora_config = {
            "max_lora_rank": info.max_lora_rank or NO_LIMIT,
            "max_loras": info.max_loras or NO_LIMIT,
        }
    return {
        "model_config": {
            "served_model_name": service.registry.base_name,
            "dtype": f"torch.{info.dtype}",
            "max_model_len": info.max_model_len,
            "logprobs_mode": settings.logprobs_mode,
            "return_sampling_mask": False,
        },
        "lora_config": lora_config,
        "parallel_config": {
            "data_parallel_size": 1,
            "tensor_parallel_size": settings.tensor_parallel_size,
            "pipeline_parallel_size": settings.pipeline_parallel_size,
        },
        "scheduler_config": {
            "max_num_seqs": info.max_num_seqs,
            "max_num_batched_tokens": info.max_num_batched_tokens,
        },
    }
