"""`loraplex adapter verify` when the server's base model, or the reference's, is quantised."""

import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from adapters.errors import LoraplexError
from app.cli.adapter.reference_model import load_reference_model
from tests.adapters.folders import edit_config, to_npy, train
from tests.adapters.serving import put
from tests.app.cli.test_adapter import verify
from tests.support.models import load_base, make_model
from tests.support.quantized import quantize_checkpoint
from tests.support.server import Server

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def mine(root, versions):
    return put(versions[2], root / "mine")


@pytest.fixture(scope="module")
def fp8(tiny_model, tmp_path_factory):
    return quantize_checkpoint(tiny_model, tmp_path_factory.mktemp("fp8"), "ct-fp8-channel")


@pytest.fixture(scope="module")
def quantized(fp8, root):
    with Server(fp8, "--adapters", root) as running:
        yield running


def figure(report, words):
    """Return the number that follows these words."""
    return float(re.search(rf"{words} (\d+\.\d+)", report)[1])


def rescale(model, folder):
    """Move scales from the layers' norms into the projections that read them, as AWQ does."""
    shutil.copytree(model, folder)
    tensors = load_file(model / "model.safetensors")
    readers = {"input_layernorm": "[qkv]_proj", "post_attention_layernorm": "(gate|up)_proj"}
    for name, tensor in tensors.items():
        for norm, projections in readers.items():
            if norm in name:
                tensor /= torch.linspace(0.3, 3, len(tensor))
            elif re.search(rf"\.{projections}\.weight", name):
                tensor *= torch.linspace(0.3, 3, tensor.shape[1])
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("flags", [[], ["--chat"]])
def test_the_error_of_a_quantised_base_is_shown_and_allowed_for(quantized, mine, flags):
    report = verify(quantized.url, "mine", mine, *flags, code=0)
    assert re.search("is quantised: .*FP8", report) and "AWQ" not in report
    assert figure(report, "tokens:") > 1e-3 and figure(report, "server's error is") > 1e-3


def test_a_given_tolerance_is_not_widened(quantized, mine):
    report = verify(quantized.url, "mine", mine, "--tolerance", 1e-3, code=1)
    assert "matches neither" in report and "AWQ" not in report


def test_faults_are_still_caught_on_a_quantised_base(quantized, root, mine, versions):
    put(versions[0], root / "theirs")
    assert "matches neither" in verify(quantized.url, "theirs", mine, code=1)
    to_npy(put(mine, root / "unscaled"), with_scale=False)
    report = verify(quantized.url, "unscaled", mine, code=1)
    assert "alpha/r left out" in report and "AWQ" not in report


def test_an_ignored_adapter_is_caught_on_a_quantised_base(quantized, root, tiny_model, mine):
    train(tiny_model, root / "idle", strength=0)
    for name in ("idle", "base"):
        assert "bare base model" in verify(quantized.url, name, mine, code=1)


def test_an_adapter_that_is_weaker_than_quantisation_does_not_pass(quantized, root, tiny_model):
    faint = train(tiny_model, root / "faint", strength=1e-3)
    assert "quantisation changes the answers" in verify(quantized.url, "faint", faint, code=1)


def test_a_rescaled_base_is_named_as_the_likely_cause(tiny_model, root, mine, tmp_path):
    rescaled = rescale(tiny_model, tmp_path / "rescaled")
    awq = quantize_checkpoint(
        rescaled, tmp_path / "awq", "awq", dequantized_folder=tmp_path / "expanded"
    )
    with Server(awq, "--adapters", root) as server:
        report = verify(server.url, "mine", mine, "--model", tiny_model, code=1)
        # PEFT on the served weights shares the fault, so only the original model shows it.
        verify(server.url, "mine", mine, "--model", tmp_path / "expanded", code=0)
        assert "--model ORIGINAL" in server.log
    assert "rescaling is the likely cause" in report and "matches neither" in report


def test_another_model_is_not_taken_for_quantisation(quantized, mine, tmp_path):
    verify(quantized.url, "mine", mine, "--model", make_model(tmp_path, seed=1), code=1)


def test_a_server_that_does_not_say_it_is_quantised_needs_a_tolerance(
    tiny_model, root, mine, tmp_path
):
    expanded = tmp_path / "expanded"
    quantize_checkpoint(tiny_model, tmp_path / "nf4", "nf4", dequantized_folder=expanded)
    with Server(expanded, "--adapters", root) as server:
        report = verify(server.url, "mine", mine, code=1)
        verify(server.url, "mine", mine, "--tolerance", figure(report, "--tolerance"), code=0)


def test_the_quantised_checkpoint_that_an_adapter_names_is_the_reference(
    quantized, fp8, mine, tmp_path
):
    edit_config(put(mine, tmp_path), base_model_name_or_path=str(fp8))
    report = verify(quantized.url, "mine", tmp_path, code=0)
    assert figure(report, "tokens:") < 1e-3 and "is itself quantised" in report
    assert "bare base model" in verify(quantized.url, "base", tmp_path, code=1)


def test_a_qlora_adapter_is_verified_on_its_nf4_checkpoint(tiny_model, root, mine, tmp_path):
    nf4 = quantize_checkpoint(tiny_model, tmp_path, "nf4-double")
    with Server(nf4, "--adapters", root) as server:
        report = verify(server.url, "mine", mine, "--model", nf4, code=0)
        # This also takes PEFT through the search for a wrong scale, and through bfloat16.
        to_npy(put(mine, root / "qlora-unscaled"), with_scale=False)
        wrong = verify(server.url, "qlora-unscaled", mine, "--model", nf4, code=1)
    assert figure(report, "tokens:") < 1e-3 and "alpha/r left out" in wrong


@pytest.mark.parametrize(
    "format_name", ["fp8-block", "fp8-tensor", "ct-fp8-tensor", "ct-w4a16", "nf4-double"]
)
def test_a_quantised_reference_has_the_values_that_its_checkpoint_stands_for(tmp_path, format_name):
    original = make_model(tmp_path / "original", intermediate_size=256)
    expanded = tmp_path / "expanded"
    folder = quantize_checkpoint(
        original, tmp_path / "model", format_name, dequantized_folder=expanded
    )
    if format_name.startswith("fp8") and transformers.__version__.startswith("4."):
        # That release cannot expand FP8, and needs a GPU to run it.
        with pytest.raises(LoraplexError, match="Pass --model with the original model"):
            load_reference_model(str(folder), "cpu")
        return
    model, _ = load_reference_model(str(folder), "cpu")
    tokens = torch.arange(5, 25)[None]
    torch.testing.assert_close(
        model(tokens).logits, load_base(expanded)(tokens).logits, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(
    "format_name", ["awq", "gptq", "modelopt-fp8-tensor", "modelopt-fp8-channel", "fp8-block"]
)
def test_a_reference_that_transformers_cannot_run_is_refused(tiny_model, tmp_path, format_name):
    """This model's last FP8 block is a short one."""
    folder = quantize_checkpoint(tiny_model, tmp_path, format_name)
    with pytest.raises(LoraplexError, match="Pass --model with the original model"):
        load_reference_model(str(folder), "cpu")
