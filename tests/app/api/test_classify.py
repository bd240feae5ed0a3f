"""POST /classify and weighted mixes, on a real server."""

import shutil

import pytest
import torch
from transformers import AutoTokenizer

from tests.adapters.folders import edit_config, train
from tests.adapters.serving import cards
from tests.support.classifiers import class_logits, make_classifier
from tests.support.oracle import Oracle
from tests.support.server import Server

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TEXTS = ["the quick brown fox", "one server answers many requests"]
TALK = [{"role": "user", "content": "the dog"}, {"role": "assistant", "content": "is lazy"}]
PROMPT = [5, 9, 17, 200]


@pytest.fixture(scope="module")
def hf(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


@pytest.fixture(scope="module")
def folder(tiny_model, tiny_adapters, tmp_path_factory):
    folder = shutil.copytree(tiny_adapters, tmp_path_factory.mktemp("heads") / "adapters")
    make_classifier(tiny_model, folder / "topics", labels=3)
    make_classifier(tiny_model, folder / "reward", labels=1, seed=1)
    AutoTokenizer.from_pretrained(tiny_model, pad_token="<|im_end|>").save_pretrained(
        folder / "reward"
    )
    train(tiny_model, folder / "dora", use_dora=True)
    return folder


@pytest.fixture(scope="module")
def served(tiny_model, folder):
    with Server(tiny_model, "--adapters", folder) as running:
        yield running


def classify(served, model, **fields):
    return served.http.post("/classify", json={"model": model, **fields}).raise_for_status().json()


def logits_of(served, model, **fields):
    data = classify(served, model, use_activation=False, **fields)["data"]
    return [pytest.approx(item["probs"], abs=1e-3) for item in data]


def mixed(served, scales, **fields):
    lora = [{"name": name, "scale": scale} for name, scale in scales.items()]
    body = {"model": "base", "lora": lora, "prompt": PROMPT, "max_tokens": 4, "temperature": 0}
    body |= {"logprobs": 0, "return_token_ids": True, "ignore_eos": True}
    return served.http.post("/v1/completions", json=body | fields)


def error_of(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]


def test_texts_get_labels_and_probabilities(served, tiny_model, folder, hf):
    prompts = [hf.encode(text) for text in TEXTS]
    logits = class_logits(tiny_model, folder / "topics", prompts, labels=3)
    answer = classify(served, "topics", input=TEXTS)
    assert answer["data"] == [
        {
            "index": index,
            "label": f"LABEL_{row.argmax()}",
            "probs": pytest.approx(row.softmax(0).tolist(), abs=1e-3),
            "num_classes": 3,
        }
        for index, row in enumerate(torch.tensor(logits))
    ]
    assert answer["usage"]["total_tokens"] == sum(map(len, prompts))
    assert logits_of(served, "topics", input=prompts) == logits
    cut = class_logits(tiny_model, folder / "topics", [prompts[0][:2]], labels=3)
    assert logits_of(served, "topics", input=TEXTS[0], truncate_prompt_tokens=2) == cut


def test_a_reward_is_taken_before_the_trainers_padding(served, tiny_model, folder, hf):
    talk = hf.apply_chat_template(TALK, return_dict=True)["input_ids"]
    prompts = [talk, hf.encode("the fox<|im_end|><|im_end|>"), [2, 2], [2, 7]]
    logits = class_logits(tiny_model, folder / "reward", prompts, labels=1, pad_token_id=2)
    assert logits_of(served, "reward", input=prompts) == logits
    (item,) = classify(served, "reward", messages=TALK)["data"]
    assert item["probs"] == pytest.approx(torch.tensor(logits[0]).sigmoid().tolist(), abs=1e-3)


def test_a_head_may_have_been_trained_with_a_new_padding_token(served, tiny_model, folder):
    padded = AutoTokenizer.from_pretrained(tiny_model)
    padded.add_special_tokens({"pad_token": "[PAD]"})
    adapter = make_classifier(tiny_model, folder / "padded", labels=2, rows=len(padded))
    padded.save_pretrained(adapter)
    texts = ["the fox", "the[PAD] fox[PAD]"]
    resized = {"rows": len(padded), "pad_token_id": padded.pad_token_id}
    logits = class_logits(tiny_model, adapter, map(padded.encode, texts), labels=2, **resized)
    assert logits_of(served, "padded", input=texts) == logits


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/completions", {"model": "reward", "prompt": "a", "stream": True}, "POST /classify"),
        ("/v1/chat/completions", {"model": "topics", "messages": TALK}, "POST /classify"),
        ("/v1/responses", {"model": "topics", "input": "a"}, "POST /classify"),
        ("/classify", {"model": "red", "input": "a"}, "POST /v1/completions"),
        ("/classify", {"model": "base", "input": "a"}, "POST /v1/completions"),
        ("/classify", {"model": "topics"}, "either `input` or `messages`"),
        ("/classify", {"model": "topics", "input": [5] * 2000}, "maximum context length"),
        ("/classify", {"model": "topics", "input": [999]}, "`input`"),
    ],
)
def test_a_wrong_request_is_a_400_that_leaves_the_adapter_usable(served, path, body, words):
    assert words in error_of(served.http.post(path, json=body))["message"]
    assert not any(card["error"] for card in cards(served).values())


def test_a_mix_answers_as_peft_does_and_follows_its_parts(served, tiny_model, folder):
    scales = {"red": 0.7, "changing": -0.4}
    shutil.copytree(folder / "blue", folder / "changing")
    for alpha in (40, 90):
        edit_config(folder / "changing", lora_alpha=alpha)
        oracle = Oracle.of_mix(tiny_model, {folder / name: s for name, s in scales.items()})
        for source in ("disk", "device"):
            answer = mixed(served, scales).raise_for_status().json()
            (choice,) = answer["choices"]
            oracle.check_greedy(PROMPT, choice["token_ids"], choice["logprobs"]["token_logprobs"])
            assert answer["batching"]["adapter_source"] == source
    assert served.metric("loraplex_requests_total", model="(mix)", outcome="ok") == 4
    served.http.get("/dashboard/data").raise_for_status()


def test_a_mix_of_one_or_none_is_that_adapter_or_the_base_model(served):
    assert mixed(served, {"dora": 1}).json()["model"] == "dora"
    assert mixed(served, {}).json()["model"] == "base"


@pytest.mark.parametrize(
    ("scales", "fields", "status", "words"),
    [
        ({"red": 1, "dora": 1}, {}, 400, "'dora' cannot be mixed. It has DoRA"),
        ({"red": 1, "topics": 1}, {}, 400, "classifier head"),
        ({"red": 1, "nobody": 1}, {}, 404, "'nobody' does not exist"),
        ({"red": 0.5}, {"model": "green"}, 400, "must be the base model"),
        ({"red": 1000}, {}, 400, "from -100 to 100"),
        (dict.fromkeys("abcdefghi", 1), {}, 400, "up to 8"),
    ],
)
def test_a_bad_mix_is_refused_and_leaves_its_parts_usable(served, scales, fields, status, words):
    assert words in error_of(mixed(served, scales, **fields), status)["message"]
    assert not any(card["error"] for card in cards(served).values())
