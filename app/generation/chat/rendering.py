"""This module renders a chat template: in the sandbox, unless the cost is known to be small."""

from app.generation.chat.templates import model_templates
from app.generation.tokenizer import Tokenizer
from app.sandbox.messages import TEMPLATE_REFUSED, RenderJob, TemplateError

_PLAIN_MESSAGES = 128
_PLAIN_CHARS = 128 * 2**10
_PLAIN_VALUE_CHARS = 64


def render_if_cheap(tokenizer: Tokenizer, job: RenderJob) -> str | None:
    """Return the prompt, or None if the job must go to the sandbox. This call blocks.

    The operator chose the model's template. But a client can still make it slow or large, with
    thousands of messages, nested tools, or a long variable that it repeats for each message.
    """
    if job.template not in model_templates(tokenizer).values():
        return None
    # A tokenizer's own code for rendering cannot run in the sandbox.
    if not _is_plain(job) and not tokenizer.has_own_renderer:
        return None
    try:
        return tokenizer.render_chat(job.template, job.messages, **job.variables)
    except Exception as error:  # A template is a program, so it can raise any exception.
        raise TemplateError(TEMPLATE_REFUSED + str(error)[:500], param="messages") from error


def _is_plain(job: RenderJob) -> bool:
    """Return whether this is a short conversation of texts, with only switches and short words."""
    if len(job.messages) > _PLAIN_MESSAGES:
        return False
    values = [value for message in job.messages for value in message.values()]
    if not all(isinstance(value, str) for value in values) or sum(map(len, values)) > _PLAIN_CHARS:
        return False
    return all(
        value is None
        or isinstance(value, bool)
        or (isinstance(value, str) and len(value) <= _PLAIN_VALUE_CHARS)
        for value in job.variables.values()
    )
