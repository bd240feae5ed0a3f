import random

import pytest

from app.generation.chat.thinking_tags import BY_NAME
from engines.grammar import grammar_tokenizer
from engines.matcher import check_mask, compile_matcher
from engines.protocol import EngineConfig
from tests.app.api.pieces import make_piece_tokenizer
from tests.app.generation.chat.samples import TWO_CALLS


class Writer:
    """This writes texts under a grammar, with tags that are special tokens or plain text."""

    def __init__(self, tags, folder):
        self.hf = hf = make_piece_tokenizer(tags)
        self.added = hf.get_added_vocab()
        self.end = hf.eos_token_id
        hf.save_pretrained(folder)
        config = EngineConfig(model=str(folder), eos_token_ids=(self.end,))
        self.vocabulary = grammar_tokenizer(config, len(hf))
        self._common = [*self.encode("a1 \n\"'<>/,{}[]()"), *self.added.values()]

    def encode(self, text):
        # After a special token, SentencePiece adds no space.
        return self.hf.encode("</s>" + text, add_special_tokens=False)[1:]

    def after(self, grammar, tokens):
        """The matcher after these tokens, or None if one of them could not have been sampled."""
        matcher = compile_matcher(self.vocabulary, grammar, forcing=False)
        for token in tokens:
            if not check_mask(matcher)[token // 8] >> token % 8 & 1:
                return None
            matcher.consume_token(token)
        return matcher

    def allows(self, grammar, text):
        matcher = self.after(grammar, self.encode(text))
        return matcher is not None and matcher.is_accepting()

    def ramble(self, grammar, seed, limit=1500):
        """A random text of the grammar, or None if it does not end. It favours awkward signs."""
        rng, matcher, text = random.Random(seed), compile_matcher(self.vocabulary, grammar), b""
        for _ in range(limit):
            mask = int.from_bytes(check_mask(matcher), "little")
            if matcher.is_accepting() and (matcher.is_stopped() or rng.random() < 0.5):
                return text.decode()
            allowed = [t for t in range(mask.bit_length()) if mask >> t & 1 and t != self.end]
            common = [token for token in allowed if token in self._common]
            token = rng.choice(common if common and rng.random() < 0.7 else allowed)
            steps = [token]
            # A free text would hardly ever spell its own closing tag by chance.
            if len(allowed) > 100 and rng.random() < 0.3:
                steps = self.encode(rng.choice(["</parameter>", "</arg_value>", '<|"|>', '"']))
            if matcher.validate_tokens(steps) < len(steps):
                steps = [token]
            matcher.consume_tokens(steps)
            text += self.vocabulary.decode_bytes(steps)
        return None


@pytest.fixture(scope="package", params=["tokens", "text"])
def writer(request, tmp_path_factory):
    tags = [tag for form in TWO_CALLS for tag in form.tags]
    tags += [tag for each in BY_NAME.values() for tag in (each.opening, each.closing)]
    special = list(dict.fromkeys(tags)) if request.param == "tokens" else []
    return Writer(special, tmp_path_factory.mktemp("writer"))
