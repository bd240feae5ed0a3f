import httpx
import pytest
from starlette.requests import Request

from app.api.multipart import least_file_bytes, read_files
from app.errors import ApiError

FILES = {"a.json": b"\r\n--edg\r\n-", "empty": b"", "folder/é": bytes(range(256))}
KIND = "multipart/form-data; boundary=edge"


def encode(parts):
    return httpx.Request("PUT", "/", files=parts, headers={"Content-Type": KIND}).read()


def request(body, step=2**20, kind=KIND):
    chunks = [body[start : start + step] for start in range(0, len(body), step)]

    async def receive():
        return {"type": "http.request", "body": chunks.pop(0), "more_body": bool(chunks)}

    headers = [(b"content-type", kind.encode()), (b"content-length", b"%d" % len(body))]
    return Request({"type": "http", "headers": headers}, receive)


async def read(*args, **options):
    files = {}
    async for file, data in read_files(request(*args, **options)):
        files[file] = files.get(file, b"") + data
    return files


BODY = encode([("files", item) for item in FILES.items()])


@pytest.mark.parametrize("step", [1, 2, 7, 64, 2**20])
async def test_the_files_are_the_same_however_the_body_is_cut(step):
    assert await read(BODY, step) == FILES


def test_the_declared_length_never_overstates_the_files():
    size = 2**20
    parts = [("files", (f"{'x' * 90}{i}", bytes(size // 32))) for i in range(32)]
    assert 0.95 * size < least_file_bytes(request(encode(parts))) <= size


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (BODY[:-5], "ends before its closing boundary"),
        (b"just text", "ends before its closing boundary"),
        (b"--edge\r\nno colon\r\n\r\n", "malformed"),
        (encode([("file", ("a", b""))]), "named 'file'"),
        (encode([("files", (None, b""))]), "no file name"),
        (encode([("files", ("a", b""))] * 2), "Two parts"),
        (encode([("files", (str(i), b"")) for i in range(33)]), "limit of 32 files"),
        (BODY + bytes(2**16), "outside its files"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_faulty_body_is_refused_with_the_reason(body, reason):
    with pytest.raises(ApiError, match=reason):
        await read(body)


@pytest.mark.parametrize("kind", ["application/json", "multipart/form-data", ""])
async def test_another_content_type_is_refused(kind):
    with pytest.raises(ApiError, match="must be multipart/form-data"):
        await read(BODY, kind=kind)
