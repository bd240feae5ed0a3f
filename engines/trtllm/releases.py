"""This module lists the supported releases of TensorRT-LLM, and every way in which they differ."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from packaging.version import Version

from engines.protocol import StartupError

_HOW_TO_INSTALL = (
    "It needs Open MPI (libopenmpi-dev), CUDA Toolkit 13 with CUDA_HOME set, and torch's cu130 "
    "build, before pip install '.[trtllm]'. Follow docs/tensorrt-llm.md, build the Dockerfile's "
    "trtllm target, or use --engine native."
)


@dataclass(frozen=True, kw_only=True)
class Release:
    first: Version
    """This is the oldest version of the series that behaves as described here."""
    pytorch_arguments: Mapping[str, Any]
    """The PyTorch backend needs these arguments to answer correctly. Options cannot change them."""
    cpp_sampler: bool
    """This is true if the release uses the C++ sampler.

    That sampler applies dense biases and long ban lists cheaply. It withholds the end token, and
    reports one log-probability for each token, taken after the temperature.
    """
    runs_prebuilt: bool
    always_trusts_code: bool
    """This is true if the workers run a model's own code whatever `trust_remote_code` says."""
    leaks_gpu_memory: bool
    """This is true if each adapter leaks a GPU copy. Every release leaks a host copy."""
    crashes_on_adapters: frozenset[str]
    """The PyTorch layers of these model families fail on adapters, or ignore them."""
    ignores_adapters: frozenset[str]
    """These mixtures of experts run without their adapters, so only the base model is served."""
    assumes_square_o_proj: bool
    """This is true if the adapter cache takes the hidden size for the input width of `o_proj`."""
    fusion_breaks_adapters: bool
    """This is true if a quantised Llama's fused all-reduce hands LoRA quantised activations."""


RELEASES = (
    Release(
        first=Version("1.2.0"),
        # CUDA graphs give wrong LoRA output. The default sampler ignores seeds, penalties and
        # min_p.
        pytorch_arguments={"cuda_graph_config": None, "sampler_type": "TRTLLMSampler"},
        cpp_sampler=True,
        runs_prebuilt=True,
        always_trusts_code=True,
        leaks_gpu_memory=True,
        crashes_on_adapters=frozenset({"qwen2", "qwen3"}),
        ignores_adapters=frozenset({"mixtral", "qwen3_moe"}),
        assumes_square_o_proj=True,
        fusion_breaks_adapters=True,
    ),
    Release(
        first=Version("1.3.0rc26"),
        pytorch_arguments={},
        cpp_sampler=False,
        runs_prebuilt=False,
        always_trusts_code=False,
        leaks_gpu_memory=False,
        crashes_on_adapters=frozenset(),
        ignores_adapters=frozenset(),
        assumes_square_o_proj=False,
        fusion_breaks_adapters=False,
    ),
)


@dataclass(frozen=True)
class Runtime:
    """This describes the installed TensorRT-LLM package."""

    name: str
    release: Release
    api: Any
    """This is the module `tensorrt_llm.llmapi`."""

    def llm_class(self, *, prebuilt: bool) -> Any:
        return (import_module("tensorrt_llm._tensorrt_engine") if prebuilt else self.api).LLM


def import_runtime() -> Runtime:
    """Import TensorRT-LLM and identify its release. This call blocks for many seconds."""
    # From 1.3 on, it would report to NVIDIA for as long as it runs.
    os.environ.setdefault("TRTLLM_NO_USAGE_STATS", "1")
    try:
        package, api = import_module("tensorrt_llm"), import_module("tensorrt_llm.llmapi")
    except Exception as error:  # A missing driver or MPI library is not always an ImportError.
        absent = isinstance(error, ModuleNotFoundError) and error.name == "tensorrt_llm"
        problem = "is not installed" if absent else f"cannot be imported: {error}"
        raise StartupError(f"TensorRT-LLM {problem}. {_HOW_TO_INSTALL}") from error
    version = Version(package.__version__)
    for release in RELEASES:
        if version.release[:2] == release.first.release[:2] and version >= release.first:
            return Runtime(f"TensorRT-LLM {version}", release, api)
    supported = " or ".join(f"{r.first.major}.{r.first.minor} (from {r.first})" for r in RELEASES)
    raise StartupError(
        f"TensorRT-LLM {version} is not supported. Install {supported}, or use --engine native."
    )
