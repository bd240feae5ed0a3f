"""An adapter that adds tokens, on every route and in every command."""

import json
import warnings

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.adapters.serving import admin, put, refusal
from tests.app.api.pieces import TEMPLATES, WEATHER
from tests.app.cli.test_adapter import run
from tests.support.added_tokens import TABLES, TOOL, WORD, TokenAdapter, padding, tool_and_word

END = WORD + 1
TEXT = "the <tool> fox loraplex"
MESSAGES = [{"role": "user", "content": TEXT}]


def chat_tokens(tokenizer):
    tool_and_word(tokenizer)
    tokenizer.add_special_tokens({"eos_token": "<end>", "pad_token": "[PAD]"})
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}{{ pad_token }}<tool>"
    )


@pytest.fixture(scope="module")
def own(tiny_model, root, live, versions):
    put(versions[0], root / "plain")
    return TokenAdapter(tiny_model, root / "own", chat_tokens, modules_to_save=TABLES)


@pytest.fixture
def post(live, own):
    def send(path, model="own", status=200, **fields):
        response = live.http.post(path, json={"model": model} | fields)
        assert response.status_code == status, response.text
        return response.json()

    return send


@pytest.fixture
def complete(post):
    def send(**fields):
        fields = {
            "prompt": TEXT,
            "temperature": 0,
            "max_tokens": 4,
            "return_token_ids": True,
        } | fields
        return post("/v1/completions", **fields)["choices"][0]

    return send


def test_a_prompt_is_tokenized_scored_and_echoed_with_its_tokens(own, complete):
    choice = complete(echo=True, logprobs=1, ignore_eos=True)
    prompt, scores = own.tokenizer.encode(TEXT), choice["logprobs"]
    assert choice["prompt_token_ids"] == prompt and {TOOL, WORD} <= set(prompt)
    assert "".join(scores["tokens"][: len(prompt)]) == TEXT
    expected = own.logprobs(prompt[:1], [*prompt[1:], *choice["token_ids"]])
    assert scores["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)
    assert choice["token_ids"] == own.greedy(prompt, 4)


def test_tokenize_and_detokenize_use_the_named_models_tokenizer(own, post, tiny_model):
    found = post("/tokenize", prompt=TEXT, return_token_strs=True)
    assert found["tokens"] == own.tokenizer.encode(TEXT)
    assert found["token_strs"] == own.tokenizer.tokenize(TEXT)
    assert post("/detokenize", tokens=found["tokens"])["prompt"] == TEXT
    for other in "base", "plain":
        expected = AutoTokenizer.from_pretrained(tiny_model).encode(TEXT)
        assert post("/tokenize", other, prompt=TEXT)["tokens"] == expected
        post("/detokenize", other, 400, tokens=[TOOL])


def test_chat_and_responses_use_its_template_and_spell_its_tokens(own, post):
    prompt = own.tokenizer.apply_chat_template(MESSAGES, return_dict=False)
    assert post("/tokenize", messages=MESSAGES)["tokens"] == prompt and END in prompt
    fields = {"allowed_token_ids": [WORD], "return_token_ids": True, "top_logprobs": 1}
    chat = post("/v1/chat/completions", messages=MESSAGES, max_tokens=2, logprobs=True, **fields)
    choice = chat["choices"][0]
    assert chat["prompt_token_ids"] == prompt
    assert choice["message"]["content"] == "loraplexloraplex"
    entry = choice["logprobs"]["content"][0]
    assert (entry["token"], bytes(entry["bytes"])) == ("loraplex", b"loraplex")
    assert entry["logprob"] == pytest.approx(own.logprobs(prompt, [WORD])[0], abs=1e-3)
    fields |= {"include": ["message.output_text.logprobs"], "max_output_tokens": 1}
    [part] = post("/v1/responses", input=TEXT, **fields)["output"][0]["content"]
    assert part["text"] == part["logprobs"][0]["token"] == "loraplex"


def test_its_end_token_ends_a_choice_and_its_special_tokens_are_hidden(complete):
    ended = complete(logit_bias={END: 100})
    assert (ended["token_ids"], ended["text"], ended["finish_reason"]) == ([END], "", "stop")
    assert complete(logit_bias={END: 100}, min_tokens=2)["token_ids"].index(END) == 2
    assert complete(logit_bias={TOOL: 100})["text"] == ""
    assert complete(logit_bias={TOOL: 100}, skip_special_tokens=False)["text"] == "<tool>" * 4


def test_the_fields_that_name_tokens_take_its_own(own, complete):
    biased = {"logit_bias": {WORD: 100}}
    assert complete(**biased, stop_token_ids=[WORD])["stop_reason"] == WORD
    assert WORD not in complete(**biased, bad_words=["loraplex"])["token_ids"]
    tops = complete(prompt=[5, TOOL], logprobs=1, logprob_token_ids=[WORD])["logprobs"][
        "top_logprobs"
    ]
    assert tops[0]["loraplex"] == pytest.approx(own.logprobs([5, TOOL], [WORD])[0], abs=1e-3)


@pytest.mark.parametrize(("model", "token"), [("base", TOOL), ("plain", TOOL), ("own", END + 2)])
def test_its_ids_exist_for_nobody_else(post, model, token):
    fields = ["prompt", "stop_token_ids", "allowed_token_ids", "logprob_token_ids"]
    for field, value in ({name: [token] for name in fields} | {"logit_bias": {token: 1}}).items():
        error = post("/v1/completions", model, 400, **{"prompt": "a", "logprobs": 1, field: value})
        assert error["error"]["param"] == field


def test_grammars_can_name_and_spell_its_tokens(own, post, complete):
    grammar = {"structured_outputs": {"grammar": 'start: <tool> "loraplex"'}}
    assert complete(**grammar, logit_bias={END: 100})["token_ids"] == [TOOL, WORD, END]
    assert (
        "<tool>" in post("/v1/completions", "plain", 400, prompt="a", **grammar)["error"]["message"]
    )
    schema = {"json": {"enum": ["loraplex"]}}
    choice = complete(structured_outputs=schema, max_tokens=20)
    assert json.loads(choice["text"]) == "loraplex" and WORD in choice["token_ids"]


def test_a_grammar_that_needs_none_of_its_tokens_still_ends_with_its_own(
    tiny_model, root, complete
):
    TokenAdapter(
        tiny_model, root / "ending", lambda own: own.add_special_tokens({"eos_token": "<end>"})
    )
    fields = {"structured_outputs": {"choice": ["fox"]}, "logit_bias": {TOOL: 100}}
    choice = complete(model="ending", **fields)
    assert (choice["text"], choice["token_ids"][-1], choice["finish_reason"]) == (
        "fox",
        TOOL,
        "stop",
    )


def test_a_tool_call_can_use_tags_that_the_adapter_added(tiny_model, root, post):
    def add(tokenizer):
        tokenizer.add_tokens(["<tool_call>", "</tool_call>"], special_tokens=True)
        tokenizer.chat_template = TEMPLATES["hermes"]

    TokenAdapter(tiny_model, root / "calling", add, trainable_token_indices=[TOOL, WORD])
    fields = {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False}
    fields |= {"messages": MESSAGES, "temperature": 0, "max_tokens": 200, "return_token_ids": True}
    [choice] = post("/v1/chat/completions", "calling", **fields)["choices"]
    [call] = choice["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"])["city"] in ("Oslo", "Rome")
    assert choice["token_ids"][0] == TOOL and WORD in choice["token_ids"]


def test_a_new_tokenizer_is_a_new_version(tiny_model, live, root, post):
    folder = TokenAdapter(tiny_model, root / "swapped").folder
    assert admin(live, "load", "loaded", folder).status_code == 200
    assert post("/tokenize", "loaded", prompt="<tool>")["tokens"] == [TOOL]
    for file in folder.glob("tokenizer*.json"):
        file.write_text(file.read_text().replace("<tool>", "<call>"))
    assert post("/tokenize", "swapped", prompt="<call>")["tokens"] == [TOOL]
    assert admin(live, "load", "loaded", root / "plain", load_inplace=True).status_code == 200
    assert "vocabulary" in refusal(
        live.http.post("/v1/completions", json={"model": "loaded", "prompt": [TOOL]})
    )


def test_a_reward_model_may_have_a_padding_token_of_its_own(tiny_model, root, post):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    padding(tokenizer)
    torch.manual_seed(0)
    base = AutoModelForSequenceClassification.from_pretrained(
        tiny_model, num_labels=1, pad_token_id=0
    )
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    base.config.pad_token_id = tokenizer.pad_token_id
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = get_peft_model(
            base, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
        ).eval()
        model.save_pretrained(root / "reward")
        tokenizer.save_pretrained(root / "reward")
        expected = model(**tokenizer("a [PAD] fox[PAD]", return_tensors="pt")).logits[0].tolist()
    [found] = post("/classify", "reward", input="a [PAD] fox[PAD]", use_activation=False)["data"]
    assert found["probs"] == pytest.approx(expected, abs=1e-3)


def test_inspect_convert_and_verify(tiny_model, live, root, tmp_path, complete):
    adapter = TokenAdapter(tiny_model, tmp_path, trainable_token_indices=[TOOL, WORD])
    assert "2 rows of model.embed_tokens" in run("inspect", tmp_path)
    assert "resized to 322 tokens" in run("inspect", tmp_path, "--model", tiny_model)
    run("convert", tmp_path, root / "converted", "--model", tiny_model)
    choice = complete(model="converted", logprobs=0, ignore_eos=True)
    adapter.check_greedy(
        choice["prompt_token_ids"], choice["token_ids"], choice["logprobs"]["token_logprobs"]
    )
    for folder in tmp_path, root / "converted":
        report = run("verify", live.url, "converted", folder, "--prompt", TEXT, "--max-tokens", 4)
        assert report.endswith("matches the adapter.\n")
