"""Weighted mixes against PEFT's `cat` combination."""

import shutil

import pytest
from msgspec.structs import replace

from adapters.errors import AdapterChangedError, AdapterError
from adapters.formats import read_version
from adapters.identity import MixPart, mix_of
from adapters.sources.files import ref_of
from tests.adapters.folders import edit_config, shape_of, train
from tests.engines.native.driver import random_tokens, request
from tests.support.classifiers import make_classifier
from tests.support.oracle import Oracle

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROMPT = random_tokens(40)
KINDS = {
    "wide": {"r": 12, "target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"]},
    "patterns": {
        "target_modules": ["q_proj", "o_proj"],
        "use_rslora": True,
        "rank_pattern": {"q_proj": 3},
    },
    "tables": {
        "target_modules": ["embed_tokens", "lm_head", "v_proj"],
        "save": {"save_embedding_layers": False},
    },
    "biased": {"target_modules": ["q_proj", "k_proj"], "lora_bias": True},
}
MIXES = [
    {"wide": 0.7, "patterns": 0.3},
    {"wide": 1.5, "patterns": -0.8, "tables": 0.4},
    {"biased": -1.0, "wide": 0.5},
    {"wide": 0.3, "patterns": 0.7},
]


def mix(scales):
    return mix_of([MixPart(ref_of(f.name, f), scale) for f, scale in scales.items()])


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    for seed, (name, options) in enumerate(KINDS.items()):
        train(tiny_model, folder / name, seed=seed, **options)
    return folder


def test_mixes_answer_as_peft_does_beside_their_parts(engine, tiny_model, folder):
    refs = [mix({folder / name: scale for name, scale in scales.items()}) for scales in MIXES]
    requests = [replace(request(PROMPT), adapter=ref) for ref in refs]
    requests.append(request(PROMPT, folder / "wide"))
    engine.run(*requests)
    *answers, alone = engine.run(*requests)
    assert engine.steps[0].requests == len(requests)
    Oracle(tiny_model, folder / "wide").check_greedy(PROMPT, alone.tokens, alone.logprobs)
    for scales, answer in zip(MIXES, answers, strict=True):
        oracle = Oracle.of_mix(tiny_model, {folder / name: s for name, s in scales.items()})
        oracle.check_greedy(PROMPT, answer.tokens, answer.logprobs)
    assert len({answer.summary.adapter_digest for answer in answers}) == len(MIXES)


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("DoRA", {"use_dora": True}),
        ("fully trained model.norm", {"modules_to_save": ["model.norm"]}),
        ("trainable tokens", {"trainable_token_indices": [5]}),
        ("activated LoRA", {"alora_invocation_tokens": [5]}),
        ("classifier head", {"labels": 2}),
    ],
)
def test_what_does_not_add_up_is_refused_by_name(tiny_model, folder, tmp_path, words, options):
    write = make_classifier if "labels" in options else train
    odd = write(tiny_model, tmp_path / "odd", **options)
    with pytest.raises(AdapterError, match=f"'odd' cannot be mixed.*{words}"):
        read_version(mix({folder / "wide": 1, odd: 1}), shape_of(tiny_model))


def test_a_changed_part_makes_a_new_mix(tiny_model, folder, tmp_path):
    scales = {folder / "wide": 1, shutil.copytree(folder / "biased", tmp_path / "part"): 1}
    before = mix(scales)
    edit_config(tmp_path / "part", lora_alpha=3)
    assert mix(scales).version != before.version
    with pytest.raises(AdapterChangedError):
        read_version(before, shape_of(tiny_model))
