"""MuonAdamW, and which parameters of real models it gives to Muon."""

import copy
import re

import pytest
import torch
from torch import nn

import surestep
from tests.rules.plain_muon import PlainMuon
from tests.support import (
    BF16,
    ROOT,
    all_params,
    assert_identical,
    clones,
    gradient,
    refused,
    snapshot,
    through_a_file,
    train,
)


def new_model():
    torch.manual_seed(0)
    layers = nn.Linear(64, 72), nn.LayerNorm(72), nn.Linear(72, 64), nn.Linear(64, 70)
    return nn.Sequential(nn.Embedding(70, 64), *layers)


def routes(model, **options):
    """Return "adamw", or else what Muon takes for the matrices, by each parameter's name."""
    optimizer = surestep.MuonAdamW(model, **options)
    settings = optimizer._table.read(optimizer.param_groups)
    found = {
        name: each.matrices or group["algorithm"]
        for group, each in zip(optimizer.param_groups, settings)
        for name, param in zip(group["param_names"], group["params"])
        if param.requires_grad
    }
    train(optimizer, steps=1)
    assert found.keys() == {name for name, p in model.named_parameters() if p.requires_grad}
    return found


def assert_routes(model, expected, **options):
    """All that none of the expected patterns is found in must go to AdamW."""
    found = routes(model, **options)
    assert set(found.values()) >= set(expected.values())
    for name, route in found.items():
        assert route == next((v for k, v in expected.items() if re.search(k, name)), "adamw"), name


def hugging_face(kind, config, **options):
    transformers = pytest.importorskip("transformers")
    return getattr(transformers, kind)(getattr(transformers, f"{config}Config")(**options))


SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 40}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.mark.parametrize(
    "kind", ["LlamaForCausalLM", "LlamaForSequenceClassification", "LlamaModel"]
)
@pytest.mark.parametrize("tied", [False, True])
def test_a_llama(kind, tied):
    model = hugging_face(kind, "Llama", **SIZES, tie_word_embeddings=tied)
    assert_routes(model, {r"_proj\.weight": "muon"})


@pytest.mark.parametrize("family", ["Mixtral", "Qwen2Moe", "GptOss"])
def test_a_mixture_of_experts(family):
    options = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}
    options |= {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    model = hugging_face(f"{family}ForCausalLM", family, **SIZES, **options)
    assert_routes(model, {r"experts\.\w+_proj$": "stacked", r"_proj\.weight": "muon"})


def test_gpt2():
    model = hugging_face("GPT2LMHeadModel", "GPT2", n_embd=16, n_layer=2, n_head=2, vocab_size=40)
    assert_routes(model, {r"c_\w+\.weight": "transposed"})


def test_lora_adapters_follow_the_layers_that_they_adapt():
    peft = pytest.importorskip("peft")
    targets = ["q_proj", "down_proj", "embed_tokens", "lm_head"]
    model = hugging_face("LlamaForCausalLM", "Llama", **SIZES)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets))
    assert_routes(model, {r"_proj\.lora_[AB]": "muon"})


@pytest.mark.parametrize("kind", ["ResNetForImageClassification", "ResNetModel"])
def test_a_resnet(kind):
    model = hugging_face(kind, "ResNet", embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2])
    assert_routes(model, {r"convolution\.weight": "flattened"})


def test_a_vision_transformers_tokens_and_positions_are_no_matrices():
    sizes = {key: SIZES[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads")}
    model = hugging_face("ViTForImageClassification", "ViT", **sizes, num_hidden_layers=1)
    assert_routes(
        model, {r"projection\.weight": "flattened", r"layers?\.0\.(?!.*norm).*weight": "muon"}
    )


def test_a_gate_is_a_router_only_beside_experts():
    def layers(*names):
        return nn.ModuleDict({name: nn.Linear(4, 4, bias=False) for name in names})

    model = nn.Sequential(layers("gate", "up"), layers("gate", "experts"), nn.Linear(4, 4))
    assert_routes(model, {r"^0\.|experts": "muon"})


def test_a_convolution_with_one_output_is_no_matrix():
    convolutions = nn.Conv2d(4, 1, 3), nn.Conv2d(1, 4, 3), nn.Conv2d(4, 4, 1)
    assert_routes(nn.Sequential(*convolutions), {r"^1\.weight": "flattened"})


def test_wrappers_and_frozen_weights_change_nothing_else():
    model = new_model()
    model[3].requires_grad_(False)
    assert_routes(torch.compile(model), {r"1\.weight": "muon"})


def test_overrides_go_by_any_part_of_a_name_and_the_last_wins():
    model = hugging_face("LlamaForCausalLM", "Llama", **SIZES, attention_bias=True)
    overrides = {"layers.0": "adamw", "[qk]_proj": "muon", "lm_head.weight": "muon"}
    expected = {r"(layers\.1\..*_proj|[qk]_proj|lm_head)\.weight": "muon"}
    assert_routes(model, expected, overrides=overrides)


def test_an_override_may_set_a_groups_options():
    overrides = {"1": {"split_rows": (24, 48)}, "0": {"state_bits": 32, "lr": 0.5}}
    optimizer = surestep.MuonAdamW(new_model(), state_bits=8, overrides=overrides)
    rows = {
        row.name: (row.algorithm, row.format) for row in surestep.describe(optimizer).parameters
    }
    assert (rows["0.weight"], rows["4.weight"]) == (("adamw", "fp32"), ("adamw", "8-bit"))
    assert optimizer._table.read(optimizer.param_groups)[0].split_rows == (24, 48)
    assert [g["param_names"] for g in optimizer.param_groups if g["lr"] == 0.5] == [["0.weight"]]
    assert re.search(r"\n1\.weight +muon ", str(surestep.describe(optimizer)))


@pytest.mark.parametrize(
    ("overrides", "error", "match"),
    [
        ({"q_proj": "adamw"}, ValueError, "'q_proj' matches no parameter"),
        ({"1.bias": "muon"}, ValueError, "'1.bias' matches no"),
        ({"1": "sgd"}, ValueError, "Invalid algorithm"),
        ({"1": {"split": (1, 2)}}, ValueError, "unknown options"),
        ({"1": {"split_rows": (1, 2)}}, ValueError, "adds up to 3"),
        (["1"], TypeError, "must be a dict"),
    ],
)
def test_a_wrong_override_is_refused(overrides, error, match):
    with pytest.raises(error, match=match):
        surestep.MuonAdamW(new_model(), overrides=overrides)


def test_it_wants_a_model_and_says_so_if_muon_gets_nothing():
    for wrong in (None, torch.ones(2), ["weight"]):
        with pytest.raises(TypeError, match=r"a model|not a tensor"):
            surestep.MuonAdamW(wrong)
    with pytest.warns(UserWarning, match="no hidden matrix"):
        surestep.MuonAdamW(nn.Linear(4, 4))


def test_it_is_muon_and_adamw_under_one_schedule_and_one_norm(target):
    model = new_model().to(target.device, torch.float64)
    plain = copy.deepcopy(model)
    options = {"betas": (0.5, 0.75), "eps": 0.01}
    ours = surestep.MuonAdamW(
        model, 0.1, 0.5, momentum=0.25, max_grad_norm=3.0, backend=target.backend, **options
    )
    hidden, tables = [plain[1].weight, plain[3].weight], [plain[0].weight, plain[4].weight]
    vectors = {"params": [p for p in plain.parameters() if p.dim() == 1], "weight_decay": 0}
    theirs = [
        PlainMuon(hidden, lr=0.1, weight_decay=0.5, momentum=0.25, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([{"params": tables}, vectors], 0.1, weight_decay=0.5, **options),
    ]
    schedules = [torch.optim.lr_scheduler.StepLR(each, 1, 0.5) for each in (ours, *theirs)]
    for step in range(3):
        for each in (model, plain):
            for index, param in enumerate(each.parameters()):
                param.grad = gradient(param, step, index)
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 3.0)
        for each in (ours, *theirs, *schedules):
            each.step()
        torch.testing.assert_close(ours.grad_norm, norm)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("compact", [False, True])
def test_one_checkpoint_and_a_copy_resume_bit_for_bit(fast_target, compact):
    options = {"state_bits": 8, "weight_rounding": "compensated", "compact_checkpoints": compact}
    options |= {"lr": torch.tensor(0.01), "backend": fast_target.backend}
    model = new_model().to(fast_target.device, BF16)
    train(unbroken := surestep.MuonAdamW(model, **options))
    resumed, copied = surestep.MuonAdamW(copy.deepcopy(model), **options), copy.deepcopy(unbroken)
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    train(unbroken, resumed, copied, start=3)
    assert_identical([snapshot(resumed), snapshot(copied)], [snapshot(unbroken)] * 2)


def test_a_checkpoint_of_another_routing_or_optimizer_is_refused():
    ours = surestep.MuonAdamW(new_model())
    groups = [{"params": list(group["params"])} for group in ours.param_groups]
    train(ours, adamw := surestep.AdamW(groups))
    for saver, loader in ((ours, adamw), (adamw, ours)):
        with refused(loader, ValueError, "another optimizer's|are unknown"):
            loader.load_state_dict(saver.state_dict())
    saved = copy.deepcopy(ours.state_dict())
    saved["param_groups"][0]["algorithm"] = "adamw"
    with refused(ours, ValueError, "saved for adamw, and is muon's here"):
        ours.load_state_dict(saved)


def test_a_missing_moment_of_adamws_is_refused():
    train(optimizer := surestep.MuonAdamW(new_model()))
    del optimizer.state[all_params(optimizer)[-1]]["exp_avg"]
    with refused(optimizer, ValueError, "'exp_avg' is missing"):
        optimizer.step()


def test_the_manuals_examples_build_optimizers():
    page = (ROOT / "docs/optimizers.md").read_text()
    model = hugging_face("GPT2LMHeadModel", "GPT2", n_layer=1, n_positions=8, vocab_size=40)
    names = {"model": model, "convolutions": [nn.Conv2d(2, 2, 2).weight]}
    names |= {"experts": [torch.ones(2, 2, 2)], "qkv": [torch.ones(1024 + 512, 2)]}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
        getattr(names["optimizer"], "train", bool)()
        train(names.pop("optimizer"), steps=1)


def algorithms(optimizer, model):
    found = {p: group["algorithm"] for group in optimizer.param_groups for p in group["params"]}
    return [name for name, param in model.named_parameters() if found[param] == "muon"]


def named_parts():
    parts = {"embed": nn.Embedding(9, 4), "conv": nn.Conv2d(2, 4, 3), "up": nn.Linear(4, 8)}
    return nn.ModuleDict(parts | {"head": nn.Linear(8, 9)})


def test_bare_parameters_are_routed_by_shape_and_that_is_said():
    model = named_parts()
    with pytest.warns(UserWarning, match="4 matrices to Muon by their shape alone"):
        optimizer = surestep.MuonAdamW(params=model.parameters(), lr="1e-2")
    assert algorithms(optimizer, model) == [f"{name}.weight" for name in model]
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.1, 0.1, 0]
    train(optimizer)


def test_named_parameters_are_routed_by_name_too():
    model = named_parts()
    with pytest.warns(UserWarning, match="2 matrices to Muon by their shape and name"):
        optimizer = surestep.MuonAdamW(model.named_parameters())
    assert algorithms(optimizer, model) == ["conv.weight", "up.weight"]


@pytest.mark.filterwarnings("error")
def test_groups_keep_their_settings_and_may_say_use_muon():
    model = named_parts()
    groups = [
        {"params": [model.embed.weight], "use_muon": "true", "lr": 0.5},
        {"params": model.up.parameters(), "use_muon": False, "weight_decay": 0.25},
        {"params": model.conv.parameters(), "lr": 0.125, "state_bits": 16},
    ]
    optimizer = surestep.MuonAdamW(groups, model=model)
    optimizer.add_param_group({"params": [model.head.weight], "use_muon": True})
    assert [(g["algorithm"], g["lr"], g["weight_decay"]) for g in optimizer.param_groups] == [
        *(("muon", 0.5, 0.1), ("adamw", 1e-3, 0.25)),
        *(("muon", 0.125, 0.1), ("adamw", 0.125, 0), ("muon", 1e-3, 0.1)),
    ]
    assert all(ours is given for ours, given in zip(optimizer.param_groups, groups[:2]))
    assert [row.format for row in surestep.describe(optimizer).parameters][3:5] == ["bf16"] * 2


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=6),
        lambda o: torch.optim.lr_scheduler.CyclicLR(o, 0.01, 0.1, step_size_up=2),
    ],
)
def test_a_schedule_that_cycles_momentum_reaches_muon(schedule):
    model = new_model().double()
    ours = surestep.MuonAdamW(model)
    hidden = clones(ours.param_groups[0]["params"])
    theirs = PlainMuon(hidden, lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    schedules = [schedule(ours), schedule(theirs)]
    for step in range(5):
        train(ours, theirs, steps=1, start=step)
        for each in schedules:
            each.step()
    torch.testing.assert_close(ours.param_groups[0]["params"][:], hidden, rtol=1e-9, atol=1e-9)
