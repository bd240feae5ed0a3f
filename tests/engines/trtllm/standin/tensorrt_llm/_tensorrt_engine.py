"""Prebuilt engines. Here `rank0.engine` holds the path of the checkpoint that it was built from."""

import json
from pathlib import Path

from tensorrt_llm import llmapi
from tensorrt_llm.arguments import SharedArguments
from tensorrt_llm.version import OLD

if not OLD:  # docs/source/legacy/tensorrt-backend-removal.md
    raise ModuleNotFoundError("No module named 'tensorrt_llm._tensorrt_engine'")


class LLM(llmapi.LLM):
    def _parse(self, keywords):
        # The PyTorch backend's keywords are rejected, and LoRA must be built in (llmapi/llm.py).
        args = SharedArguments(**keywords)
        config = json.loads(Path(args.model, "config.json").read_text())
        build, args.dtype = config["build_config"], config["pretrained_config"]["dtype"]
        if args.lora_config and not (args.enable_lora and build["plugin_config"]["lora_plugin"]):
            raise ValueError("LoRA needs enable_lora and an engine built with lora_plugin")
        args.model = Path(args.model, "rank0.engine").read_text()
        args.max_seq_len = build["max_seq_len"]
        return args
