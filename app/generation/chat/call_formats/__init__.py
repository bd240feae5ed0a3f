"""This package has one file for each family of formats in which models write tool calls."""

from app.generation.chat.call_formats.base import CallFormat
from app.generation.chat.call_formats.gemma import Gemma4
from app.generation.chat.call_formats.json_calls import Hermes, Llama3, Plain
from app.generation.chat.call_formats.mistral import Mistral, MistralList
from app.generation.chat.call_formats.pythonic import Lfm2, Olmo3, Pythonic
from app.generation.chat.call_formats.xml_calls import Glm, QwenXml

PLAIN = Plain()
HERMES, LLAMA3 = Hermes(), Llama3()
MISTRAL, MISTRAL_LIST = Mistral(), MistralList()
QWEN_XML, GLM = QwenXml(), Glm()
GEMMA4 = Gemma4()
PYTHONIC, LFM2, OLMO3 = Pythonic(), Lfm2(), Olmo3()

TRAINED = (HERMES, QWEN_XML, GLM, GEMMA4, MISTRAL, MISTRAL_LIST, LFM2, OLMO3, LLAMA3, PYTHONIC)
"""A template is compared with the formats in this order. Those without tags come last."""

BY_NAME: dict[str, tuple[CallFormat, ...]] = {
    "hermes": (HERMES,),
    "llama3_json": (LLAMA3,),
    "llama4_json": (LLAMA3,),
    "mistral": (MISTRAL, MISTRAL_LIST),
    "qwen3_xml": (QWEN_XML,),
    "qwen3_coder": (QWEN_XML,),
    "glm45": (GLM,),
    "glm47": (GLM,),
    "gemma4": (GEMMA4,),
    "pythonic": (LFM2, PYTHONIC),
    "llama4_pythonic": (PYTHONIC,),
    "lfm2": (LFM2,),
    "olmo3": (OLMO3,),
    "plain": (PLAIN,),
}
"""These are the values of --tool-call-parser: vLLM's, and `plain`. Some cover two formats."""
