"""This module does the jobs, inside a worker. It must import nothing large."""

import importlib.util
import logging
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from app.sandbox import limits
from app.sandbox.messages import TEMPLATE_REFUSED, RenderJob, Reply, Setup
from engines.matcher import byte_tokenizer, check_mask, compile_matcher
from engines.protocol import Grammar, InvalidRequestError


class Work:
    def __init__(self, setup: Setup) -> None:
        # What can run away in a grammar does not depend on the model's vocabulary, which would
        # take llguidance over 100 MB.
        self._added = {token: text.encode() for text, token in setup.added_tokens.items()}
        self._tokenizer = byte_tokenizer(self._added, max(self._added, default=-1) + 1)
        self._render_jinja_template = _import_renderer()
        for template in setup.templates:
            # A broken template is reported to each request that uses it.
            with suppress(Exception):
                self._render_jinja_template(conversations=[], chat_template=template)

    def run(self, job: Grammar | RenderJob, size: int) -> Reply:
        """Do a job that came as `size` bytes. `MemoryError` is left to end the process."""
        if isinstance(job, Grammar):
            return self._check(job)
        return self._render(job, limits.PROMPT_BYTES + 2 * size)

    def _check(self, grammar: Grammar) -> Reply:
        tokenizer = self._tokenizer
        # Only Lark can name a token, and it does so in angle brackets.
        if grammar.added_tokens and grammar.kind == "lark" and "<" in grammar.text:
            added = self._added | {t.id: t.content.encode() for t in grammar.added_tokens.tokens}
            tokenizer = byte_tokenizer(added, max(added) + 1)
        try:
            check_mask(compile_matcher(tokenizer, grammar))
        except InvalidRequestError as error:
            return Reply(str(error), refused=True)
        return Reply("")

    def _render(self, job: RenderJob, limit: int) -> Reply:
        try:
            # `apply_chat_template` makes this check itself, and then makes the same call.
            if job.variables.get("continue_final_message") and job.variables.get(
                "add_generation_prompt"
            ):
                raise ValueError(
                    "continue_final_message and add_generation_prompt are not compatible. "
                    "Set only one of them."
                )
            (text,), _ = self._render_jinja_template(
                conversations=[job.messages], chat_template=job.template, **job.variables
            )
            too_long = len(text) > limit or len(text.encode()) > limit
        except MemoryError:
            raise
        except Exception as error:  # A template is a program, so it can raise any exception.
            return Reply(TEMPLATE_REFUSED + str(error)[:500], refused=True)
        if too_long:
            return Reply(
                f"The chat template wrote a prompt that is over {limits.PROMPT_BYTES >> 20} MiB "
                "longer than twice its input. Correct the template, or `chat_template_kwargs`.",
                refused=True,
            )
        return Reply(text)


def _import_renderer() -> Callable[..., Any]:
    """Return transformers' own function for chat templates, without the rest of transformers.

    Its packages' `__init__` files and its logging load torch, NumPy and the Hub's client, which
    would more than double the size of every worker.
    """
    for unused in ("torch", "PIL"):
        sys.modules[unused] = None  # type: ignore[assignment]
    try:
        for package in ("transformers", "transformers.utils"):
            spec = importlib.util.find_spec(package)
            assert spec
            sys.modules[package] = importlib.util.module_from_spec(spec)
        plain_logging = types.ModuleType("transformers.utils.logging")
        vars(plain_logging)["get_logger"] = logging.getLogger
        sys.modules[plain_logging.__name__] = plain_logging
        module = importlib.import_module("transformers.utils.chat_template_utils")
    except (ImportError, AttributeError):
        # This version of transformers needs more of itself, so it is imported the usual way.
        for name in [name for name in sys.modules if name.partition(".")[0] == "transformers"]:
            del sys.modules[name]
        module = importlib.import_module("transformers.utils.chat_template_utils")
    renderer: Callable[..., Any] = module.render_jinja_template
    return renderer
