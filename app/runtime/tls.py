"""This module loads the certificate of `--ssl-certfile` and the key of `--ssl-keyfile`."""

import ssl
from pathlib import Path
from typing import NoReturn

from adapters.errors import LoraplexError


def load_tls(certfile: Path | None, keyfile: Path | None) -> ssl.SSLContext | None:
    """Return the server's TLS context, or None for plain HTTP. An error names the file at fault.

    Without `keyfile`, the key must be in `certfile`.
    """
    if certfile is None:
        if keyfile is not None:
            raise LoraplexError("--ssl-keyfile needs its certificate: add --ssl-certfile.")
        return None
    certfile = _readable("--ssl-certfile", certfile)
    keyfile = _readable("--ssl-keyfile", keyfile) if keyfile else None
    _check_certificate(certfile)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["http/1.1"])
    try:
        # Without `password`, OpenSSL would wait for one to be typed.
        context.load_cert_chain(certfile, keyfile, password=_refuse_encrypted_key)
    except ssl.SSLError as error:
        raise LoraplexError(_key_problem(error, certfile, keyfile)) from None
    return context


def _readable(flag: str, file: Path) -> Path:
    """Return the file if it can be opened. OpenSSL's own error would not say which one cannot."""
    file = file.expanduser()
    try:
        file.open("rb").close()
    except OSError as error:
        raise LoraplexError(
            f"{flag} {file}: {error.strerror}. Give a PEM file that this user can read."
        ) from None
    return file


def _check_certificate(certfile: Path) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(certfile)
    except ssl.SSLError:
        raise LoraplexError(
            f"--ssl-certfile {certfile} holds no certificate. Give a PEM file, with a line "
            "BEGIN CERTIFICATE."
        ) from None


def _key_problem(error: ssl.SSLError, certfile: Path, keyfile: Path | None) -> str:
    if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
        return (
            f"The key in {keyfile or certfile} does not belong to the first certificate in "
            f"{certfile}. Give --ssl-keyfile the key that the certificate was made for."
        )
    if error.reason:
        return f"OpenSSL refuses --ssl-certfile {certfile} ({error.reason}). Get a new certificate."
    return f"{keyfile or certfile} holds no private key. Give --ssl-keyfile the key's PEM file."


def _refuse_encrypted_key() -> NoReturn:
    raise LoraplexError(
        "The key for --ssl-certfile has a passphrase. Give --ssl-keyfile a copy without one, from "
        "`openssl pkey -in KEY -out COPY`."
    )
