"""This module asks a server which base model an adapter runs on, and whether that is quantised.

Any server with OpenAI's API can be verified, so a server that does not tell is not an error.
"""

import aiohttp
import msgspec
from msgspec import Struct
from prometheus_client.parser import text_string_to_metric_families

_TIMEOUT_SECONDS = 30


class _Card(Struct):
    id: str = ""
    parent: str | None = None
    owned_by: str | None = None


class _Cards(Struct):
    data: list[_Card]


async def find_base_name(root: str, headers: dict[str, str], name: str) -> str | None:
    """Return the server's name for the base model of the adapter `name`, if it lists one."""
    try:
        cards = msgspec.json.decode(await _get(f"{root}/v1/models", headers), type=_Cards).data
    except msgspec.MsgspecError:
        return None
    # A loraplex server has one base model, whatever `name` is. Another server may have several.
    only = next((c.id for c in cards if c.owned_by == "loraplex" and not c.parent), None)
    return only or next((card.parent for card in cards if card.id == name), None)


async def find_quantization(root: str, headers: dict[str, str]) -> str | None:
    """Return what a loraplex server says is quantised, such as "NF4; FP8 KV cache"."""
    try:
        families = list(text_string_to_metric_families(await _get(f"{root}/metrics", headers)))
    except ValueError:
        return None
    samples = (sample for family in families for sample in family.samples)
    engine = next((s.labels for s in samples if s.name == "loraplex_engine_info"), {})
    parts = [engine["quantization"]] if engine.get("quantization") else []
    if engine.get("kv_cache_dtype") == "fp8":
        parts.append("FP8 KV cache")
    return "".join(filter(str.isprintable, "; ".join(parts))) or None


async def _get(url: str, headers: dict[str, str]) -> str:
    """Return the response's body, or an empty text if the request fails."""
    timeout = aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS)
    try:
        async with (
            aiohttp.ClientSession(headers=headers, timeout=timeout) as session,
            session.get(url, allow_redirects=False) as response,
        ):
            return await response.text(errors="replace") if response.status == 200 else ""
    except (aiohttp.ClientError, TimeoutError):
        return ""
