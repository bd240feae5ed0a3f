"""This module tells the address of an object store from the path of a folder."""

import re

_ANY_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_SCHEMES = ("s3", "gs", "az")


def is_url(text: str) -> bool:
    return _ANY_URL.match(text) is not None


def checked_url(text: str) -> str:
    """Return the URL without a final slash, or raise a `ValueError`.

    The error does not quote the text, which may hold a credential.
    """
    scheme, _, rest = text.partition("://")
    if scheme not in _SCHEMES:
        raise ValueError(f"{scheme}:// is not served; give a folder, s3://, gs:// or az://")
    bucket, *prefix = rest.removesuffix("/").split("/")
    if "?" in rest or "@" in rest.partition("/")[0] or ":" in bucket:
        raise ValueError(
            "a store's URL takes no credentials, host or query; set them in the environment, as "
            "docs/sources.md shows"
        )
    if not (re.fullmatch(r"[\w.-]+", bucket, re.ASCII) and rest.isprintable()):
        raise ValueError(f"give a store as {scheme}://BUCKET/PREFIX")
    if {"", ".", ".."} & set(prefix):
        raise ValueError("a store's prefix cannot have an empty part, '.' or '..'")
    return "/".join([f"{scheme}://{bucket}", *prefix])
