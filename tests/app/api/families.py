"""Tiny adapters that think and call a tool, each as one family of models does.

Each has a short template with its family's way of writing calls, from which the server must find
the format. Most tags are special tokens. OLMo's and Seed's are plain text.
"""

from typing import NamedTuple

from tests.app.api.pieces import ASK, ROWS, WEATHER, make_piece_tokenizer, train_reply
from tests.support.models import make_model

TAGS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    *("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", "<|tool_call_start|>", "<|tool_call_end|>"),
]
_TEMPLATE = (
    "{% for t in tools or [] %}({{ t.function.name }}){% endfor %}"
    "{% for m in messages %}[{{ m.role }}]THOUGHT{{ m.content }}"
    "{% for c in m.tool_calls %}{% set f = c.function %}CALL{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]OPENING{% endif %}"
)
_EACH = "{% for k, v in f.arguments.items() %}@{% endfor %}"
_PYTHON = "{{ f.name }}(" + _EACH.replace("@", "{{ k }}={{ v | tojson }}") + ")"
_HERMES = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'


class Family(NamedTuple):
    call: str
    """This is how the template writes one call."""
    reply: str
    thought: str | None = None
    tags: tuple[str, str] = ("", "")
    opening: str = ""
    """This is the end of the template's generation prompt."""

    @property
    def template(self):
        thought = ""
        if self.thought:
            past = "{{ m.reasoning_content }}".join(self.tags)
            thought = "{% if m.reasoning_content %}" + past + "{% endif %}"
        text = _TEMPLATE.replace("THOUGHT", thought).replace("CALL", self.call, 1)
        return text.replace("OPENING", self.opening)


_THINK = ("<think>", "</think>")
_OPENS = "{{ '<think></think>' if enable_thinking is false else '<think>\\n' }}"
FAMILIES = {
    "qwen3": Family(
        "<tool_call>{{ f | tojson }}</tool_call>",
        f"<think>\n{_HERMES % 'Bern'}?\n</think>\n\n{_HERMES % 'Oslo'}",
        f"{_HERMES % 'Bern'}?",
        _THINK,
    ),
    "qwen3.5": Family(
        "<tool_call><function={{ f.name }}>"
        + _EACH.replace("@", "<parameter={{ k }}>{{ v }}</parameter>")
        + "</function></tool_call>",
        "Hm, look.\n</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n"
        "</parameter>\n</function>\n</tool_call>",
        "Hm, look.",
        _THINK,
        _OPENS,
    ),
    "gemma4": Family(
        "<|tool_call>call:{{ f.name }}{{ '{' }}"
        + _EACH.replace("@", '{{ k }}:<|"|>{{ v }}<|"|>')
        + "}<tool_call|>",
        '<|channel>thought\nHm, look.\n<channel|><|tool_call>call:weather{city:<|"|>Oslo<|"|>}'
        "<tool_call|>",
        "Hm, look.",
        ("<|channel>thought\n", "<channel|>"),
    ),
    "mistral": Family(
        "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
        '[THINK]Hm, look.[/THINK][TOOL_CALLS]weather[ARGS]{"city": "Oslo"}',
        "Hm, look.",
        ("[THINK]", "[/THINK]"),
    ),
    "mistral-7b": Family(
        "[TOOL_CALLS][{{ f | tojson }}]",
        '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}}]',
    ),
    "glm": Family(
        "<tool_call>{{ f.name }}"
        + _EACH.replace("@", "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>")
        + "</tool_call>",
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>",
    ),
    "pythonic": Family(
        f"[{_PYTHON}]",
        '<seed:think>Hm, look.</seed:think>[weather(city="Oslo")]',
        "Hm, look.",
        ("<seed:think>", "</seed:think>"),
    ),
    "lfm2": Family(
        f"<|tool_call_start|>[{_PYTHON}]<|tool_call_end|>",
        "<|tool_call_start|>[weather(city='Oslo')]<|tool_call_end|>",
    ),
    "olmo3": Family(
        f"<function_calls>{_PYTHON}</function_calls>",
        '<function_calls>weather(city="Oslo")</function_calls>',
    ),
}
THINKERS = [name for name, family in FAMILIES.items() if family.thought]


def make_families(folder):
    """Return the folders of a base model and of its adapters."""
    model, adapters = folder / "model", folder / "adapters"
    make_model(model, vocab_size=ROWS, initializer_range=0.2)
    tokenizer = make_piece_tokenizer(TAGS)
    tokenizer.save_pretrained(model)
    for name, family in FAMILIES.items():
        options = {"chat_template": family.template, "add_generation_prompt": True}
        prompt = tokenizer.apply_chat_template(ASK, [WEATHER], tokenize=False, **options)
        train_reply(model, adapters / name, tokenizer, prompt, family.reply + "</s>")
        (adapters / name / "chat_template.jinja").write_text(family.template)
    return model, adapters
