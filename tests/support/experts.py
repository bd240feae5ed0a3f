"""Rewrites an adapter that PEFT saved for a mixture of experts, as other trainers would save it."""

import json
import shutil

from safetensors.torch import load_file, save_file

from tests.adapters.folders import CONFIG, WEIGHTS

NAMES = {"qwen": ("gate_proj", "up_proj", "down_proj"), "mixtral": ("w1", "w3", "w2")}


def rewrite(source, target, count, write, **config):
    """`write(module, gate_up, down)` gets pairs of A [E, r, in] and B [E, out, r]."""
    shutil.copytree(source, target)
    tensors = load_file(source / WEIGHTS)

    def take(wrapper):
        a, b = (tensors.pop(f"{wrapper}.lora_{factor}.weight") for factor in "AB")
        return a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)

    for module in {name.partition(".base_layer")[0] for name in tensors if ".base_layer" in name}:
        for wrapper, (a, b) in write(module, take(f"{module}.base_layer"), take(module)).items():
            tensors |= {f"{wrapper}.lora_A.weight": a, f"{wrapper}.lora_B.weight": b}
    save_file({name: one.contiguous().clone() for name, one in tensors.items()}, target / WEIGHTS)
    (target / CONFIG).write_text(json.dumps(json.loads((source / CONFIG).read_text()) | config))
    return target


def _projections(gate_up, down):
    a, b = gate_up
    return *((a, half) for half in b.chunk(2, dim=1)), down


def per_expert(names):
    def write(module, gate_up, down):
        return {
            f"{module}.{expert}.{name}": (a[expert], b[expert])
            for name, (a, b) in zip(NAMES[names], _projections(gate_up, down), strict=True)
            for expert in range(len(a))
        }

    return write


def stacked(module, gate_up, down):
    pairs = zip(NAMES["mixtral"], _projections(gate_up, down), strict=True)
    return {f"{module}.{name}": pair for name, pair in pairs}


def stacked_and_shared(module, gate_up, down):
    """The first expert's factor on the hidden side serves them all."""
    return stacked(module, (gate_up[0][:1], gate_up[1]), (down[0], down[1][:1]))


def fused(module, gate_up, down):
    pairs = {f"{module}.base_layer": gate_up, module: down}
    return {
        name: (a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)) for name, (a, b) in pairs.items()
    }


def fused_and_shared(module, gate_up, down):
    """This has the values of `stacked_and_shared`, in a file that PEFT reads."""
    a, b = gate_up[0][:1].expand_as(gate_up[0]), down[1][:1].expand_as(down[1])
    return fused(module, (a, gate_up[1]), (down[0], b))


def fused_and_exchanged(module, gate_up, down):
    return fused(module, *((b.mT, a.mT) for a, b in (gate_up, down)))


def grouped_by_expert(module, gate_up, down):
    pairs = {f"{module}.base_layer": gate_up, module: down}
    return {name: (a.flatten(0, 1), b.transpose(0, 1).flatten(1)) for name, (a, b) in pairs.items()}
