"""This module turns a neutral request into the engine's job, and the parsers for its replies."""

import asyncio
from dataclasses import dataclass, replace
from functools import partial

from adapters.identity import AdapterRef
from app.errors import ApiError
from app.generation import job_builder
from app.generation.chat.conversation import ChatInput
from app.generation.chat.reply import ReplyParser
from app.generation.chat.reply_rules import ReplyRules
from app.generation.chat.thinking_tags import Start, choose_tags
from app.generation.grammar_tokens import for_tokenizer
from app.generation.job import GenerationJob
from app.generation.logprob_limit import check_prompt_entries
from app.generation.request import GenerationRequest
from app.generation.threads import offload
from app.generation.tokenizer import Tokenizer
from app.serving.chat_prompt import PromptWriter, prompt_writer
from app.serving.service import Service
from engines.protocol import Grammar


@dataclass(frozen=True)
class Prepared:
    job: GenerationJob
    parsers: list[ReplyParser]
    """There is one for each choice of a conversation's reply, and none for a text."""
    prompt: str


async def prepare(
    service: Service, request: GenerationRequest, adapter: AdapterRef | None
) -> Prepared:
    if isinstance(request.prompt, str):
        prompt, tokenizer = request.prompt, await service.tokenizer_for(adapter)
        build = partial(_prepare_text, service, tokenizer, request, adapter, prompt)
    else:
        chat = request.prompt
        writer = await prompt_writer(service, adapter, chat)
        tags = choose_tags(
            writer.template.text,
            service.settings.reasoning_parser,
            budgeted=request.thinking_token_budget is not None,
        )
        rules = ReplyRules(writer.tokenizer, request, writer.template, writer.shape.form, tags)
        prompt, answer = await _prompt_and_grammar(service, writer, chat, rules)
        continued = chat.messages[-1]["content"] if chat.continue_final_message else None
        start = tags.start_after(prompt, continued) if tags else "closed"
        build = partial(_prepare_chat, service, rules, adapter, prompt, answer, start)
    return await offload(build, when=job_builder.is_long(request.params, [prompt]))


async def _prompt_and_grammar(
    service: Service, writer: PromptWriter, chat: ChatInput, rules: ReplyRules
) -> tuple[str, Grammar | None]:
    """Return the prompt and the answer's grammar, which the sandbox checks meanwhile."""
    answer = await offload(rules.answer_grammar, when=rules.request.tool_choice is not None)
    if answer is None or answer.plain:
        return await writer.write(chat), answer
    checking = asyncio.create_task(_checked(service, rules, answer))
    try:
        return await writer.write(chat), await checking
    finally:
        checking.cancel()


async def _checked(service: Service, rules: ReplyRules, answer: Grammar) -> Grammar:
    """Return the grammar if the sandbox passes it, or else a looser one that it passes."""
    try:
        await service.sandbox.check(for_tokenizer(answer, rules.tokenizer))
        return answer
    except ApiError as error:
        if error.status != 400 or rules.request.tool_choice is None:
            raise
        loose = await offload(partial(rules.answer_grammar, loose=True))
        if loose is None or loose == answer:
            raise
    await service.sandbox.check(for_tokenizer(loose, rules.tokenizer))
    return loose


def _prepare_text(
    service: Service,
    tokenizer: Tokenizer,
    request: GenerationRequest,
    adapter: AdapterRef | None,
    prompt: str,
) -> Prepared:
    tokens = _tokenize(service, tokenizer, request, prompt)
    job = _job(service, tokenizer, request, adapter, tokens, request.params.grammar)
    return Prepared(job, [], prompt)


def _prepare_chat(
    service: Service,
    rules: ReplyRules,
    adapter: AdapterRef | None,
    prompt: str,
    answer: Grammar | None,
    start: Start,
) -> Prepared:
    request, tokenizer = rules.request, rules.tokenizer
    assert isinstance(request.prompt, ChatInput)
    tokens = _tokenize(service, tokenizer, request, prompt)
    if (alternatives := request.params.prompt_logprobs) is not None:
        check_prompt_entries(len(tokens) * request.head.choices, alternatives, "prompt_logprobs")
    room = _max_tokens(service, request, tokens)
    vocab_size = tokenizer.vocab_size(service.engine.info.vocab_size)
    grammar = rules.whole_grammar(answer, start, vocab_size, room)
    job = _job(service, tokenizer, request, adapter, tokens, grammar, rules.template.end_token)
    parsers = [rules.parser(start, job.hidden) for _ in range(request.head.choices)]
    hidden = job.hidden - rules.needed_tokens(start)
    continues = request.prompt.continue_final_message
    return Prepared(replace(job, hidden=hidden, continues_prompt=continues), parsers, prompt)


def _tokenize(
    service: Service, tokenizer: Tokenizer, request: GenerationRequest, prompt: str
) -> list[int]:
    return job_builder.tokenize(
        tokenizer,
        service.engine.info,
        prompt,
        1 if request.max_tokens is None else request.max_tokens,
        add_special_tokens=request.add_special_tokens,
        param=request.prompt_field,
        truncation=request.params.truncation,
    )


def _max_tokens(service: Service, request: GenerationRequest, tokens: list[int]) -> int:
    if request.max_tokens is not None:
        return request.max_tokens
    room = service.engine.info.max_model_len - len(tokens)
    default = service.request_defaults.max_tokens
    return room if default is None else min(room, max(default, request.params.min_tokens))


def _job(
    service: Service,
    tokenizer: Tokenizer,
    request: GenerationRequest,
    adapter: AdapterRef | None,
    tokens: list[int],
    grammar: Grammar | None,
    end_token: int | None = None,
) -> GenerationJob:
    return job_builder.build_job(
        tokenizer,
        service.engine.info,
        request.params,
        adapter,
        [tokens],
        max_tokens=_max_tokens(service, request, tokens),
        choices=request.head.choices,
        logprobs=request.logprobs,
        grammar=grammar,
        end_token=end_token,
    )
