"""A strict stand-in for TensorRT-LLM, for tests only.

It has the names, defaults and faults that upstream's source and issues show for each release, and
generates with transformers on the CPU. It shows that loraplex avoids those faults. It cannot
show that the real package has no others.

Each quirk names its source. Python files are under upstream's tensorrt_llm/, or bare if they are in
its _torch/pyexecutor/. C++ files are under cpp/tensorrt_llm/.
"""

from tensorrt_llm.llmapi import LLM, SamplingParams
from tensorrt_llm.version import __version__

__all__ = ["LLM", "SamplingParams", "__version__"]
