"""This module lists and reads objects through obstore, whose requests run outside Python.

No text of obstore's errors is passed on. It quotes addresses and the store's answers, and either
can hold a key or a token.
"""

import os
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from adapters.errors import AdapterError, AdapterUnavailableError
from adapters.sources.stores.stored import StoredFile

if TYPE_CHECKING:
    from obstore import Bytes, ObjectMeta

SILENCE_SECONDS = 10
"""A store that sends nothing for this long counts as down."""
BAD_KEY = "a key has an empty part, '.', '..' or a control character"
_PAGE = 500
_CHUNK_BYTES = 4 * 2**20
_ADVICE = {
    "s3": "Check the bucket, AWS_REGION, AWS_ENDPOINT_URL and the credentials",
    "gs": "Check the bucket and GOOGLE_APPLICATION_CREDENTIALS",
    "az": "Check the container, AZURE_STORAGE_ACCOUNT_NAME and the credentials",
}

Page = dict[str, StoredFile]
"""This maps keys, which are relative to the store's URL, to what is known of their objects."""


class StoreError(AdapterUnavailableError):
    """A request to a store failed. The message goes to clients, so it does not name the store."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"The adapter's object store cannot be read just now ({cause}).")
        self.cause = cause


class StoreDownError(StoreError):
    """The store does not answer, or fails whatever it is asked."""


class BadKeyError(StoreError):
    """A listing holds a key that is not a path. obstore gives none of that page."""


class StoreClient:
    def __init__(self, url: str) -> None:
        """Read the credentials' settings from the environment. This blocks, but sends nothing."""
        self.url = url
        scheme = url.partition("://")[0]
        self.advice = f"{_ADVICE[scheme]}; docs/sources.md lists the variables."
        try:
            self._store = _open(url)
        except ImportError:
            raise AdapterError(f"--adapters {url} needs obstore: pip install '.[stores]'") from None
        except Exception:
            raise AdapterError(
                f"--adapters {url}: its settings are missing or not valid. {self.advice}"
            ) from None

    async def list_all(self, folder: str = "") -> AsyncIterator[Page]:
        """Yield the objects at any depth below a folder, a page at a time."""
        with _explained():
            async for objects in self._store.list(folder or None, chunk_size=_PAGE):
                yield _page(objects)

    async def list_folder(self, folder: str) -> tuple[Page, Sequence[str]]:
        """Return the objects directly in a folder, and the paths of its subfolders."""
        with _explained():
            found = await self._store.list_with_delimiter_async(folder or None)
        return _page(found["objects"]), found["common_prefixes"]

    async def read(self, key: str) -> AsyncIterator["Bytes"]:
        with _explained():
            response = await self._store.get_async(key)
            async for chunk in response.stream(_CHUNK_BYTES):
                yield chunk


def _open(url: str) -> Any:
    from obstore.store import AzureStore, GCSStore, S3Store

    scheme, _, rest = url.partition("://")
    bucket, _, prefix = rest.partition("/")
    # A download may take any time while it makes progress. obstore's own limit is 30 s in all.
    options = {"timeout": timedelta(days=1), "read_timeout": timedelta(seconds=SILENCE_SECONDS)}
    # Requests wait for these retries, so there are few. The clients retry after a 503.
    retries = {"max_retries": 2, "retry_timeout": timedelta(seconds=SILENCE_SECONDS)}
    kinds: dict[str, Any] = {"s3": S3Store, "gs": GCSStore, "az": AzureStore}
    return kinds[scheme](
        bucket,
        prefix=prefix or None,
        client_options=options | ({"allow_http": True} if _has_plain_endpoint(scheme) else {}),
        retry_config=retries,
    )


def _has_plain_endpoint(scheme: str) -> bool:
    """Return whether the operator chose an http:// endpoint, which AWS's own tools then use."""
    variables = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    return scheme == "s3" and any(os.environ.get(v, "").startswith("http://") for v in variables)


def _page(objects: Sequence["ObjectMeta"]) -> Page:
    return {
        one["path"]: StoredFile(one["size"], one["e_tag"], one["last_modified"].timestamp())
        for one in objects
    }


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    # obstore raises built-in errors too, such as `FileNotFoundError`.
    except Exception as error:
        raise _explain(error) from None


def _explain(error: Exception) -> StoreError:
    from obstore.exceptions import InvalidPathError

    if isinstance(error, InvalidPathError):
        return BadKeyError(BAD_KEY)
    text = str(error)
    if status := re.search(r"status code: ([45]\d\d)", text):
        code = re.search(r"<Code>([A-Za-z]{1,60})</Code>", text)
        cause = f"it answers {status[1]} {code[1]}" if code else f"it answers {status[1]}"
        return StoreDownError(cause) if status[1].startswith("5") else StoreError(cause)
    if isinstance(error, FileNotFoundError):
        return StoreError("an object is missing")
    if "redirect" in text.lower():
        return StoreError("the bucket is in another region")
    return StoreDownError("it, or the service that gives its credentials, does not answer")
