import pytest

from app.generation.json_schema import json_grammar
from engines.protocol import EngineConfig, InvalidRequestError
from engines.trtllm.grammar import GrammarChecker
from tests.support.models import TOKENIZER_SIZE
from tests.support.schemas import optional_properties


def test_more_optional_properties_than_the_workers_take_are_refused_first(tiny_model):
    config = EngineConfig(model=str(tiny_model), eos_token_ids=(2,))
    checker = GrammarChecker(config, TOKENIZER_SIZE)
    checker.check(json_grammar(optional_properties(300)))
    with pytest.raises(InvalidRequestError, match="optional properties"):
        checker.check(json_grammar(optional_properties(500)))
