"""This module makes the ids of tool calls."""

import secrets
import string


def new_call_id() -> str:
    # Mistral's template accepts a past call only if its id is nine letters and digits.
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
