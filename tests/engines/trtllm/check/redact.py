"""Takes what is private out of text that comes from errors and logs."""

import getpass
import os
import re
import socket
from contextlib import suppress

SECRET = "key|token|secret|passw|credential|auth"
PATTERNS = {
    r"environ\(\{.*": "<environment>",
    # A URL can hold a password, a private host or a signature.
    r"\b[a-z][a-z0-9+]{1,15}://(?!pypi\.nvidia\.com|download\.pytorch\.org)[^\s'\"]+": "<url>",
    r"\b(hf_|sk-|nvapi-|gh[pousr]_|AKIA)[\w-]{16,}": "<secret>",
    r"\b(Bearer|Basic) [\w.+/=-]+": r"\1 <secret>",
    r"(?i)((?:[_-]key|[_-]token|secret|password)['\"]?\s?[=:]\s?)[^\s,]+": r"\1<secret>",
    r"\bhost=[^\s,]+": "host=<host>",
    r"(?<![\w.=])\d{1,3}(\.\d{1,3}){3}\b": "<address>",
    r"/(home|Users)/[^\s/'\":]+": "/home/<user>",
    # Of a path only the last part stays.
    r"(?<![\w.>])(/[^\s/'\":]+)+/(?=[^\s/])": ".../",
}


def redact(text):
    for name, value in sorted(os.environ.items(), key=lambda item: -len(item[1])):
        if re.search(SECRET, name, re.IGNORECASE) and len(value) >= 6:
            text = text.replace(value, "<secret>")
    for pattern, replacement in PATTERNS.items():
        text = re.sub(pattern, replacement, text)
    host = socket.gethostname().partition(".")[0]
    # Whatever domain follows the host's name goes with it.
    text = re.sub(rf"(?i)(?<![a-z0-9]){re.escape(host)}(?![a-z0-9])(\.[\w-]+)*", "<host>", text)
    with suppress(KeyError, OSError):  # A container's user may have no name.
        text = re.sub(rf"(?<![a-z0-9]){re.escape(getpass.getuser())}(?![a-z0-9])", "<user>", text)
    return text
