"""`make check-trtllm`: tries the engine on the installed TensorRT-LLM, and writes a page about it.

What is missing has to be named in any Python, so only the steps, and `process` which runs them,
import more than the standard library.
"""

from pathlib import Path

ROOT = Path(__file__).parents[4]
