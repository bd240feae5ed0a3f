import os
import subprocess
import sys
import venv
import zipfile

import pytest

from tests.engines.trtllm import standin
from tests.engines.trtllm.check import ROOT, libraries, prerequisites
from tests.engines.trtllm.check.prerequisites import Missing


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Writes a program that prints one text, into the only folder on the PATH."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))

    def write(name, text):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\necho '{text}'\n")
        (tmp_path / "bin" / name).chmod(0o755)

    return write


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module that hides any installed one from the probes."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)

    def write(path, source):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(source)

    return write


def test_a_bare_python_is_told_all_that_it_lacks(tmp_path):
    venv.create(tmp_path / "bare")
    command = ["make", "check-trtllm", f"PYTHON={tmp_path}/bare/bin/python", "STANDIN="]
    done = subprocess.run(
        [*command, f"FLAGS=--out {tmp_path}"],
        cwd=ROOT,
        env={"PATH": os.environ["PATH"], "CUDA_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode != 0
    assert done.stdout == (tmp_path / "report.txt").read_text()
    for name in ("TensorRT-LLM", "CUDA Toolkit", "torch's build", "GPU", "Libraries"):
        assert f"MISSING    {name}" in done.stdout
    assert all(library in done.stdout for library in libraries.needed())
    assert "STANDIN=1.2.1" in done.stdout


def test_the_mpi_must_be_open_mpi(program):
    with pytest.raises(Missing, match="mpirun: No such file"):
        prerequisites.open_mpi()
    program("mpirun", "HYDRA build details:")
    with pytest.raises(Missing, match="HYDRA"):
        prerequisites.open_mpi()
    program("mpirun", "mpirun (Open MPI) 4.1.6")
    assert "4.1.6" in prerequisites.open_mpi()


def test_the_toolkit_must_be_of_cuda_13(program, monkeypatch):
    program("nvcc", "Cuda compilation tools, release 12.8, V12.8.93")
    with pytest.raises(Missing, match=r"release 12\.8"):
        prerequisites.toolkit()
    program("nvcc", "Cuda compilation tools, release 13.1, V13.1.80")
    assert prerequisites.toolkit() == "13.1"
    monkeypatch.delenv("CUDA_HOME")
    assert prerequisites.toolkit() == "13.1, and CUDA_HOME is not set"


def test_torch_must_be_built_for_cuda_13_and_see_a_gpu(module, program):
    torch = "class version: cuda = {!r}\nclass cuda: is_available = lambda: {}\nprint('noise')"
    program("nvidia-smi", "NVIDIA L4, 580.65.06\nNVIDIA L4, 580.65.06")
    module("torch.py", torch.format("12.8", False))
    with pytest.raises(Missing, match=r"built for CUDA 12\.8"):
        prerequisites.torch_build()
    with pytest.raises(Missing, match="cannot use NVIDIA L4"):
        prerequisites.gpu()
    module("torch.py", torch.format("13.0", True))
    assert prerequisites.torch_build() == "CUDA 13.0"
    assert prerequisites.gpu() == "2 x NVIDIA L4, 580.65.06"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("__version__ = '1.1.0'", r"1\.1\.0 is not supported"),
        ("raise ImportError('libmpi.so.40: cannot open shared object file')", "libmpi"),
        ("import os; os._exit(14)", "status 14"),
    ],
)
def test_a_package_that_cannot_serve_is_missing(module, source, words):
    module("tensorrt_llm/llmapi.py", "")
    module("tensorrt_llm/__init__.py", source)
    with pytest.raises(Missing, match=words):
        prerequisites.package()


def test_a_supported_release_is_named(module):
    module("tensorrt_llm/llmapi.py", "")
    module("tensorrt_llm/__init__.py", "__version__ = '1.2.1'")
    assert prerequisites.package() == "TensorRT-LLM 1.2.1"


def test_the_stand_in_cannot_pass_for_the_package(monkeypatch):
    monkeypatch.syspath_prepend(standin.FOLDER)
    with pytest.raises(Missing, match="stand-in"):
        prerequisites.package()


def test_a_probe_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr(prerequisites, "PROBE_SECONDS", 0.1)
    with pytest.raises(Missing, match="No answer"):
        prerequisites.ask(sys.executable, "-c", "import time; time.sleep(60)")


@pytest.mark.external
def test_libraries_are_added_without_replacing_a_pinned_one(module, tmp_path, monkeypatch):
    def describe(name, version, needs):
        text = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        return f"{name}-{version}.dist-info", text + (f"Requires-Dist: {needs}\n" if needs else "")

    for installed in [("engine", "1", "pinned==1"), ("pinned", "1", None)]:
        info, text = describe(*installed)
        module(f"{info}/METADATA", text)
    for offered in [("pinned", "2", None), ("tool", "1", "pinned"), ("tool", "2", "pinned>=2")]:
        info, text = describe(*offered)
        with zipfile.ZipFile(tmp_path / f"{offered[0]}-{offered[1]}-py3-none-any.whl", "w") as file:
            file.writestr(f"{info}/METADATA", text)
            file.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            file.writestr(f"{info}/RECORD", "")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    assert libraries.lacking(["tool", "pinned", "pinned>=2"]) == ["tool", "pinned>=2"]
    libraries.add(["tool"], libraries.held("engine"), tmp_path / "added")
    assert [path.name for path in (tmp_path / "added").iterdir()] == ["tool-1.dist-info"]
    with pytest.raises(subprocess.CalledProcessError):
        libraries.add(["tool>=2"], libraries.held("engine"), tmp_path / "added")
