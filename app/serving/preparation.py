"""This module turns a neutral request into the engine's job, and the parsers for its replies."""

from dataclasses import dataclass, replace
from functools import partial

from adapters.identity import AdapterRef
from app.generation import job_builder
from app.generation.chat.calls import CallParser
from app.generation.chat.conversation import ChatInput, call_rules, render_job
from app.generation.chat.reply import ReplyParser
from app.generation.chat.templates import choose_template
from app.generation.job import GenerationJob
from app.generation.request import GenerationRequest
from app.generation.threads import offload
from app.serving.service import Service


@dataclass(frozen=True)
class Prepared:
    job: GenerationJob
    parsers: list[ReplyParser]
    """There is one for each choice of a conversation's reply, and none for a text."""
    prompt: str


async def prepare(
    service: Service, request: GenerationRequest, adapter: AdapterRef | None
) -> Prepared:
    chat, tokenizer, info = request.prompt, service.tokenizer, service.engine.info
    assert isinstance(chat, ChatInput)
    template = await offload(partial(choose_template, tokenizer, adapter, tools=bool(chat.tools)))
    choice = request.tool_choice
    rules = call_rules(tokenizer, template, choice, None) if choice else None
    prompt = await service.sandbox.render(render_job(tokenizer, template, chat).pack())
    tokens = job_builder.tokenize(
        tokenizer,
        info,
        prompt,
        request.max_tokens or 1,
        add_special_tokens=request.add_special_tokens,
        param=request.prompt_field,
    )
    job = job_builder.build_job(
        tokenizer,
        info,
        request.params,
        adapter,
        [tokens],
        max_tokens=request.max_tokens or info.max_model_len - len(tokens),
        choices=request.head.choices,
        logprobs=request.logprobs,
        grammar=rules.grammar if rules else getattr(request.params, "grammar", None),
        end_token=template.end_token,
    )
    tags = (rules.form.opening, rules.form.closing) if rules else ()
    hidden = job.hidden - {tokenizer.added_tokens.get(tag) for tag in tags}
    parsers = [
        ReplyParser(CallParser(rules.form, rules.names) if rules else None)
        for _ in range(request.head.choices)
    ]
    return Prepared(replace(job, hidden=hidden, continues_prompt=False), parsers, prompt)
