"""This module writes a conversation's prompt, with a template whose shape it has probed."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from adapters.identity import AdapterRef
from app.generation.chat.conversation import ChatInput, render_job
from app.generation.chat.flags import with_format
from app.generation.chat.probe import probe_text, probe_tools
from app.generation.chat.rendering import render_if_cheap
from app.generation.chat.shape import Json, Shape
from app.generation.chat.templates import ChatTemplate, choose_template
from app.generation.threads import offload
from app.generation.tokenizer import Tokenizer
from app.sandbox.messages import PackedRenderJob, TemplateError
from app.serving.service import Service

_REMEMBERED = 256
_SHAPES: OrderedDict[tuple[str, bool], Shape] = OrderedDict()
"""These are the latest templates' shapes, by their text and whether tools were probed too."""


@dataclass(frozen=True)
class PromptWriter:
    service: Service
    tokenizer: Tokenizer
    template: ChatTemplate
    shape: Shape

    async def write(self, chat: ChatInput) -> str:
        tokenizer = self.tokenizer
        defaults = self.service.settings.default_chat_template_kwargs

        def render_or_pack() -> str | PackedRenderJob:
            job = render_job(tokenizer, self.template, chat, self.shape, defaults)
            prompt = render_if_cheap(tokenizer, job)
            return job.pack() if prompt is None else prompt

        result = await offload(render_or_pack)
        return result if isinstance(result, str) else await self.service.sandbox.render(result)


async def prompt_writer(
    service: Service, adapter: AdapterRef | None, chat: ChatInput
) -> PromptWriter:
    """Return the writer for this conversation: the adapter's template, else the model's."""
    tokenizer = await service.tokenizer_for(adapter)
    choose = partial(choose_template, tokenizer, adapter, tools=bool(chat.tools))
    template = await offload(choose, when=adapter is not None)
    shape = await _shape(service, tokenizer, template, tools=chat.involves_tools)
    if chat.involves_tools:
        shape = with_format(shape, service.settings.tool_call_parser, tokenizer.added_tokens)
    return PromptWriter(service, tokenizer, template, shape)


async def _shape(
    service: Service, tokenizer: Tokenizer, template: ChatTemplate, *, tools: bool
) -> Shape:
    """Return the template's shape. One that runs out of time or memory fails the request here."""

    async def render(messages: Sequence[Json], offered: list[Json], shape: Shape) -> str | None:
        chat = ChatInput(messages, offered, True, False, {})
        try:
            return await PromptWriter(service, tokenizer, template, shape).write(chat)
        except TemplateError:
            return None

    key = template.text, tools
    if key in _SHAPES:
        _SHAPES.move_to_end(key)
        return _SHAPES[key]
    if tools:
        for_text = await _shape(service, tokenizer, template, tools=False)
        shape = await probe_tools(render, for_text, template.text)
    else:
        shape = await probe_text(render)
    _SHAPES[key] = shape
    if len(_SHAPES) > _REMEMBERED:
        _SHAPES.popitem(last=False)
    return shape
