"""This module decides how the reply to one conversation is constrained and read."""

from dataclasses import dataclass

from app.generation.chat.call_formats import PLAIN
from app.generation.chat.call_formats.base import CallFormat
from app.generation.chat.call_grammar import call_grammar
from app.generation.chat.calls import CallParser
from app.generation.chat.reply import ReplyParser
from app.generation.chat.templates import ChatTemplate
from app.generation.chat.thinking import ThinkingSplitter
from app.generation.chat.thinking_grammar import Vocabulary, after_thinking, free_answer
from app.generation.chat.thinking_tags import Start, ThinkingTags
from app.generation.request import GenerationRequest
from app.generation.tokenizer import Tokenizer
from engines.protocol import Grammar


@dataclass(frozen=True)
class ReplyRules:
    tokenizer: Tokenizer
    request: GenerationRequest
    template: ChatTemplate
    form: CallFormat
    tags: ThinkingTags | None

    def answer_grammar(self, *, loose: bool = False) -> Grammar | None:
        """Return the grammar for what follows any thought, or None if the model is free there.

        With `loose`, it leaves out the patterns and bounds of the tools that are not strict.
        """
        choice, answer = self.request.tool_choice, self.request.params.grammar
        if choice is None:
            return answer
        needs_grammar = (
            choice.explicit
            or not choice.parallel
            or any(tool.strict for tool in choice.tools)
            or answer is not None
            or self.form is PLAIN
            or self.request.thinking_token_budget is not None
        )
        if not needs_grammar:
            return None
        return call_grammar(
            self.form,
            [tool.loosened() for tool in choice.tools] if loose else choice.tools,
            self.tokenizer.added_tokens,
            parallel=choice.parallel,
            optional=choice.optional,
            answer=answer,
            thinking=self.tags,
            end_token=self.template.end_token,
        )

    def whole_grammar(
        self, answer: Grammar | None, start: Start, vocab_size: int, room: int
    ) -> Grammar | None:
        """Return the grammar for the whole reply, which has `room` for this many tokens."""
        budget = self.request.thinking_token_budget
        if budget is not None and budget >= room:
            budget = None
        if self.tags is None or start == "closed" or (answer is None and budget is None):
            return answer
        ends = [*self.tokenizer.eos_token_ids, self.template.end_token]
        vocabulary = Vocabulary(
            self.tokenizer.added_tokens, vocab_size, [end for end in ends if end is not None]
        )
        answer = answer or free_answer(self.tags)
        return after_thinking(answer, self.tags, start, budget, vocabulary)

    def needed_tokens(self, start: Start) -> set[int]:
        """Return the tokens that the parser must see, even if they are special."""
        tags = list(self.form.tags) if self.request.tool_choice else []
        if thinking := self._split_at(start):
            tags += [thinking.opening, thinking.closing]
        added = self.tokenizer.added_tokens
        return {added[tag] for tag in tags if tag in added}

    def parser(self, start: Start, hidden: frozenset[int]) -> ReplyParser:
        """Return a parser for one choice. The client is not to see the `hidden` tokens."""
        separate, choice = self.request.separate_reasoning, self.request.tool_choice
        splitter = calls = None
        if tags := self._split_at(start):
            added = self.tokenizer.added_tokens
            unseen = [tag for tag in (tags.opening, tags.closing) if added.get(tag) in hidden]
            splitter = ThinkingSplitter(tags, start, separate=separate, hidden=unseen)
        if choice:
            calls = CallParser(self.form, {tool.name: tool for tool in choice.tools})
        return ReplyParser(splitter, calls, separate=separate)

    def _split_at(self, start: Start) -> ThinkingTags | None:
        """Return the thought's tags, unless nothing depends on where it ends."""
        matters = self.request.separate_reasoning or self.request.tool_choice
        return self.tags if matters and start != "closed" else None
