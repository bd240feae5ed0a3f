"""Classifier heads against transformers + PEFT, in passes that they share with generation."""

import pytest
from msgspec.structs import replace

from adapters.formats import read_adapter
from adapters.formats.peft import write_peft
from app.cli.adapter.describe import describe_alone
from engines.protocol import InvalidRequestError
from tests.adapters.folders import edit_config, edit_tensors, shape_of
from tests.engines.native.driver import Driver, random_tokens, request
from tests.support.classifiers import class_logits, make_classifier
from tests.support.models import make_model
from tests.support.oracle import Oracle

PROMPTS = [random_tokens(count, seed=count) for count in (1, 9, 70)]
KINDS = {
    "reward": {"labels": 1},
    "three-labels": {"labels": 3, "use_dora": True},
    "no-task-type": {"labels": 2, "task_type": None, "modules_to_save": ["score"]},
}


def classifying(prompts, adapter):
    one = request([], adapter, max_tokens=0, logprobs=None)
    return replace(one, prompts=tuple(prompts), task="classify")


def check(answer, model, adapter, labels):
    assert not answer.error
    expected = class_logits(model, adapter, PROMPTS, labels=labels)
    for choice, logits in zip(answer.choices, expected, strict=True):
        assert choice.class_logits == pytest.approx(logits, abs=1e-3)
        assert not choice.tokens


@pytest.fixture(scope="module")
def heads(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    return {
        name: make_classifier(tiny_model, folder / name, seed=seed, **options)
        for seed, (name, options) in enumerate(KINDS.items())
    }


def test_heads_score_as_peft_does_beside_a_policy(engine, tiny_model, tiny_adapters, heads):
    policy = tiny_adapters / "red"
    engine.load_adapters([policy])
    engine.run(*(classifying([[3]], folder) for folder in heads.values()))
    *scored, generated = engine.run(
        *(classifying(PROMPTS, folder) for folder in heads.values()), request(PROMPTS[1], policy)
    )
    assert len(engine.steps[0].adapters) == len(heads) + 1
    for answer, (name, folder) in zip(scored, heads.items(), strict=True):
        check(answer, tiny_model, folder, KINDS[name]["labels"])
    Oracle(tiny_model, policy).check_greedy(PROMPTS[1], generated.tokens, generated.logprobs)

    (again,) = engine.run(classifying(PROMPTS, heads["reward"]))
    assert again.summary.cached_tokens >= 64
    check(again, tiny_model, heads["reward"], 1)


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text"])
def test_other_families_score_as_peft_does(family, device, tmp_path):
    model = make_model(tmp_path / "model", family, tie_word_embeddings=True)
    folder = make_classifier(model, tmp_path / "head", labels=2)
    (answer,) = Driver(model, device=device).run(classifying(PROMPTS, folder))
    check(answer, model, folder, 2)


def test_the_wrong_task_is_refused_with_the_right_route(engine, tiny_adapters, heads):
    wrong = [
        request([3], heads["reward"]),
        request([4], heads["reward"]),
        classifying([[3]], tiny_adapters / "blue"),
        classifying([[3]], None),
    ]
    routes = ["/classify", "/classify", "/v1/completions", "/v1/completions"]
    for answer, route in zip(engine.run(*wrong), routes, strict=True):
        assert isinstance(answer.error, InvalidRequestError)
        assert route in str(answer.error)


def test_a_converted_head_is_the_same_to_us_and_to_peft(tiny_model, heads, tmp_path):
    shape = shape_of(tiny_model)
    adapter = read_adapter(heads["three-labels"], shape)
    write_peft(adapter, tmp_path, shape)
    described = describe_alone(tmp_path)
    assert described.digest == adapter.info.digest
    assert "a classifier head with num_labels 3" in described.extras
    converted, original = (
        class_logits(tiny_model, folder, PROMPTS, labels=3)
        for folder in (tmp_path, heads["three-labels"])
    )
    assert converted == original

    edit_config(tmp_path, modules_to_save=["lm_head", "score"])
    assert read_adapter(tmp_path, shape).info == adapter.info
    edit_tensors(tmp_path, lambda found: {k: v + ("score" in k) for k, v in found.items()})
    assert read_adapter(tmp_path, shape).info.content_hash != adapter.info.content_hash
