"""Each layout of experts' updates on disk is read as the same change to the weights."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from adapters.errors import AdapterError
from adapters.formats import read_adapter
from adapters.formats.peft import preview_peft, read_peft, write_peft
from adapters.formats.peft.expert_order import looks_grouped_by_expert
from adapters.sources.files import find_files
from adapters.spec import DOWN, GATE, UP, ModelSpec, ModuleSpec
from engines.native.models.config import read_spec
from tests.adapters.folders import CONFIG, WEIGHTS, edit_config
from tests.engines.native.models.families import make_family
from tests.support import experts as layouts
from tests.support.models import make_adapter
from tests.support.oracle import load_base

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

COUNT = 6
BOTH = ["gate_up_proj", "down_proj"]
EXPERTS = "base_model.model.model.layers.0.mlp.experts"
BY_NAME = {"target_parameters": [], "target_modules": "all-linear"}
LAYOUTS = {
    "fused": (layouts.fused, {}),
    "per expert": (layouts.per_expert("qwen"), BY_NAME),
    "per expert, with Mixtral's names": (layouts.per_expert("mixtral"), BY_NAME),
    "stacked": (layouts.stacked, BY_NAME),
    "exchanged": (layouts.fused_and_exchanged, {"peft_version": "0.18.0"}),
    "grouped by expert": (layouts.grouped_by_expert, {"lora_B_layout": "grouped_by_expert"}),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_family("qwen3_moe", tmp_path_factory.mktemp("moe"))


@pytest.fixture(scope="module")
def spec(model):
    return read_spec(model)


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return make_adapter(model, folder, r=4, target_modules=["q_proj"], target_parameters=BOTH)


def peft_changes(model, folder):
    """What merging the adapter adds to each parameter."""
    before = dict(load_base(model).named_parameters())
    merged = PeftModel.from_pretrained(load_base(model), folder).merge_and_unload()
    return {name: (value - before[name]).detach() for name, value in merged.named_parameters()}


def our_changes(folder, spec):
    changes = {}
    for module, update in read_adapter(folder, spec).low_rank.items():
        changes[f"{module}.weight"] = update.scale * update.b @ update.a
    for module, sizes in spec.experts.items():
        gate, up, down = (
            changes.pop(f"{module}.{one}.weight", torch.zeros(sizes.count, *sizes.shape_of(one)))
            for one in (GATE, UP, DOWN)
        )
        changes |= {f"{module}.gate_up_proj": torch.cat([gate, up], 1), f"{module}.down_proj": down}
    return changes


def assert_same(found, expected):
    assert any(change.any() for name, change in expected.items() if ".experts." in name)
    for name, change in expected.items():
        torch.testing.assert_close(found.get(name, change * 0), change, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_changes_the_weights_as_peft_does(name, model, spec, saved, tmp_path):
    write, config = LAYOUTS[name]
    folder = layouts.rewrite(saved, tmp_path / "other", COUNT, write, **config)
    expected = peft_changes(model, saved)
    assert_same(our_changes(folder, spec), expected)
    write_peft(read_adapter(folder, spec), tmp_path / "converted", spec)
    assert_same(peft_changes(model, tmp_path / "converted"), expected)
    assert_same(our_changes(tmp_path / "converted", spec), expected)
    assert preview_peft(find_files(folder))[0].info.ranks == (4,)


def test_a_layout_that_is_read_the_wrong_way_differs(model, spec, saved, tmp_path):
    unmarked = layouts.rewrite(saved, tmp_path / "old", COUNT, layouts.grouped_by_expert)
    with pytest.raises(AssertionError, match="not close"):
        assert_same(our_changes(unmarked, spec), peft_changes(model, saved))


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "use_rslora": True},
        {"target_modules": [], "target_parameters": ["gate_up_proj"]},
        {"target_modules": [], "target_parameters": ["layers.1.mlp.experts.down_proj"]},
        {"target_parameters": BOTH[::-1], "rank_pattern": {"down_proj": 3}},
        {"target_modules": ["gate_proj", "up_proj", "gate"], "alpha_pattern": {"gate.weight": 3}},
    ],
)
def test_what_peft_saves_is_read_and_written_again(options, model, spec, tmp_path):
    folder = make_adapter(model, tmp_path / "saved", **{"target_modules": ["v_proj"]} | options)
    expected = peft_changes(model, folder)
    assert_same(our_changes(folder, spec), expected)
    write_peft(read_adapter(folder, spec), tmp_path / "again", spec)
    assert_same(peft_changes(model, tmp_path / "again"), expected)


def test_shared_factors_are_kept_once(model, spec, saved, tmp_path):
    shared = layouts.rewrite(saved, tmp_path / "one", COUNT, layouts.stacked_and_shared, **BY_NAME)
    repeated = layouts.rewrite(saved, tmp_path / "all", COUNT, layouts.fused_and_shared)
    assert_same(our_changes(shared, spec), peft_changes(model, repeated))
    update = read_adapter(shared, spec).low_rank["model.layers.0.mlp.experts.up_proj"]
    assert (len(update.a), len(update.b)) == (1, COUNT)


def edited(saved, folder, change, write=None, **config):
    layouts.rewrite(saved, folder, COUNT, write or layouts.per_expert("qwen"), **BY_NAME | config)
    tensors = load_file(folder / WEIGHTS)
    change(tensors)
    save_file(tensors, folder / WEIGHTS)
    return folder


def test_single_experts_may_be_left_out_or_have_their_own_rank_and_scale(spec, saved, tmp_path):
    def change(tensors):
        for factor in "AB":
            del tensors[f"{EXPERTS}.0.down_proj.lora_{factor}.weight"]
        tensors[f"{EXPERTS}.1.down_proj.lora_A.weight"] = torch.ones(2, 48)
        tensors[f"{EXPERTS}.1.down_proj.lora_B.weight"] = torch.ones(64, 2)

    ranks = {"layers.0.mlp.experts.1.down_proj": 2}
    folder = edited(saved, tmp_path / "uneven", change, rank_pattern=ranks)
    found, usual = (
        our_changes(one, spec)["model.layers.0.mlp.experts.down_proj"] for one in (folder, saved)
    )
    assert not found[0].any() and (found[1] == 16).all()
    torch.testing.assert_close(found[2:], usual[2:])


def renaming(old, new):
    def change(tensors):
        for factor in "AB":
            ending = f".lora_{factor}.weight"
            tensors[EXPERTS + new + ending] = tensors.pop(EXPERTS + old + ending)

    return change


def dropping(ending):
    return lambda tensors: tensors.pop(EXPERTS + ending)


def keep(tensors):
    pass


@pytest.mark.parametrize(
    ("change", "config", "words"),
    [
        (dropping(".2.up_proj.lora_B.weight"), {}, "needs both lora_A and lora_B"),
        (renaming(".2.up_proj", ".6.up_proj"), {}, "one of the model's 6 experts"),
        (renaming(".2.up_proj", ".2.w1"), {}, "one of the model's 6 experts"),
        (renaming(".2.up_proj", ".2.other"), {}, "one of the model's 6 experts"),
        (renaming(".2.up_proj", ".w3"), {}, "two layouts"),
        (keep, {"target_modules": ["q_proj"]}, "PEFT would ignore it"),
        (keep, {"rank_pattern": {"up_proj": 5}}, "its scale is unknown"),
        (keep, {"lora_B_layout": "other"}, "lora_B_layout"),
    ],
)
def test_a_faulty_file_is_refused_with_the_reason(change, config, words, spec, saved, tmp_path):
    with pytest.raises(AdapterError, match=words):
        read_adapter(edited(saved, tmp_path / "faulty", change, **config), spec)


def test_experts_are_refused_with_dora_and_on_another_model(spec, saved, tiny_model, tmp_path):
    def experts_alone(tensors):
        for name in [name for name in tensors if "q_proj" in name]:
            del tensors[name]

    with pytest.raises(AdapterError, match="cannot have use_dora"):
        read_adapter(edited(saved, tmp_path / "dora", experts_alone, use_dora=True), spec)
    with pytest.raises(AdapterError, match="matches nothing in this llama model"):
        read_adapter(saved, read_spec(tiny_model))
    with pytest.raises(AdapterError, match="where the model needs"):
        read_adapter(saved, read_spec(make_family("mixtral", tmp_path / "mixtral")))


def test_square_experts_need_a_version_of_peft_whose_order_is_known(tmp_path):
    model = make_family("olmoe", tmp_path / "model")
    folder = make_adapter(model, tmp_path / "own", target_modules=[], target_parameters=BOTH[:1])
    assert_same(our_changes(folder, read_spec(model)), peft_changes(model, folder))
    edit_config(folder, peft_version="0.18.1")
    with pytest.raises(AdapterError, match="square experts"):
        read_adapter(folder, read_spec(model))


def test_unsloths_older_order_shows_in_the_sizes_of_the_columns(saved, tmp_path):
    def with_uneven_use(write):
        use = torch.linspace(0.2, 1, COUNT)[:, None, None]
        return lambda module, *pairs: write(module, *((a, b * use) for a, b in pairs))

    def suspected(name, write):
        folder = layouts.rewrite(saved, tmp_path / name, COUNT, write)
        return looks_grouped_by_expert(find_files(folder), COUNT)

    assert suspected("old", with_uneven_use(layouts.grouped_by_expert))
    assert not suspected("new", with_uneven_use(layouts.fused))
    assert not suspected("even", layouts.fused)


def test_regrouping_reorders_the_stored_b_even_if_the_sides_are_exchanged(spec, saved, tmp_path):
    def exchanged_and_grouped(module, *pairs):
        return layouts.grouped_by_expert(module, *((b.mT, a.mT) for a, b in pairs))

    old = layouts.rewrite(saved, tmp_path / "old", COUNT, exchanged_and_grouped)
    repaired = read_peft(find_files(old), spec, regroup=True).low_rank
    for module, right in read_adapter(saved, spec).low_rank.items():
        torch.testing.assert_close(repaired[module].b @ repaired[module].a, right.b @ right.a)


def test_an_adapter_of_18_000_tensors_is_read(tmp_path):
    layers, count, modules, tensors = 24, 128, {}, {}
    for layer in range(layers):
        for projection in GATE, UP, DOWN:
            experts = f"model.layers.{layer}.mlp.experts"
            modules[f"{experts}.{projection}"] = ModuleSpec("experts", 8, 8, experts=count)
            for expert in range(count):
                name = f"base_model.model.{experts}.{expert}.{projection}"
                tensors[f"{name}.lora_A.weight"] = torch.full((2, 8), float(expert))
                tensors[f"{name}.lora_B.weight"] = torch.full((8, 2), float(layer))
    modules |= {"embed": ModuleSpec("embedding", 8, 9), "lm_head": ModuleSpec("linear", 9, 8)}
    save_file(tensors, tmp_path / WEIGHTS)
    (tmp_path / CONFIG).write_text('{"r": 2, "target_modules": "all-linear"}')
    spec = ModelSpec("moe", layers, modules, "embed", "lm_head", tied=False)
    update = read_adapter(tmp_path, spec).low_rank["model.layers.7.mlp.experts.up_proj"]
    assert len(tensors) > 18_000
    assert update.a[:, 0, 0].tolist() == list(range(count)) and (update.b == 7).all()
