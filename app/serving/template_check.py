"""This module finds a broken chat template before any request has to use it."""

from functools import partial

from adapters.errors import AdapterError
from adapters.identity import AdapterRef
from app.errors import ApiError
from app.generation.chat.templates import choose_template, model_templates
from app.generation.threads import offload
from app.generation.tokenizer import Tokenizer
from app.sandbox.client import Sandbox
from app.sandbox.messages import TEMPLATE_REFUSED, RenderJob, TemplateError


async def check_templates(adapter: AdapterRef, tokenizer: Tokenizer, sandbox: Sandbox) -> None:
    """Raise an `AdapterError` unless the adapter's own templates can be read and compiled."""
    for tools in False, True:
        try:
            template = await offload(partial(choose_template, tokenizer, adapter, tools=tools))
        except ApiError:
            continue  # There is no template at all, which completions do not need.
        if template.text in model_templates(tokenizer).values():
            continue
        # The template is compiled but not run, since it may rightly refuse any given conversation.
        skipped = "{% if false %}" + template.text + "{% endif %}"
        try:
            await sandbox.render(RenderJob(skipped, [{"role": "user", "content": ""}], {}).pack())
        except TemplateError as error:
            fault = str(error).removeprefix(TEMPLATE_REFUSED).rstrip(".")
            raise AdapterError(
                f"The chat template is not valid Jinja ({fault}). Correct it, or leave it out to "
                "use the model's."
            ) from None
