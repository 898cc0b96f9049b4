"""`param_groups` sorts any model's parameters as one would by hand."""

import copy
import io
import math

import pytest
import torch
from torch import distributed, nn

import surestep
from surestep import param_groups
from surestep.sharding import shards
from tests.support import all_params, assert_follows, assert_identical, snapshot, train


class Gain(nn.Module):
    """A norm or a mixer that only its shape can tell apart."""

    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(shape))

    def forward(self, x):
        return x * self.weight


class HeadNorm(Gain):
    pass


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.linear = nn.Embedding(70, 64), nn.Linear(64, 64)
        self.norm, self.gain, self.mixer = nn.LayerNorm((4, 64)), Gain(64), Gain(4, 64)
        self.head = nn.Linear(64, 70, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.mixer(self.gain(self.norm(self.linear(self.embed(tokens)))))
        return self.head(hidden).logsumexp(-1).mean()


EXEMPT = ["linear.bias", "norm.weight", "norm.bias", "gain.weight"]
THREE_GROUPS = [["linear.weight", "mixer.weight"], EXEMPT, ["embed.weight"]]


def names(groups):
    return [group["param_names"] for group in groups]


def settings(groups):
    return [{k: v for k, v in group.items() if not k.startswith("param")} for group in groups]


def assert_named_as_in(model, groups):
    named = {n: id(p) for g in groups for n, p in zip(g["param_names"], g["params"], strict=True)}
    assert named == {n: id(p) for n, p in model.named_parameters()}


def test_by_default_weights_and_embeddings_decay_and_biases_and_norms_do_not():
    groups = param_groups(model := Model())
    assert names(groups) == [["embed.weight", "linear.weight", "mixer.weight"], EXEMPT]
    assert settings(groups) == [{}, {"weight_decay": 0.0}]
    assert_named_as_in(model, groups)


@pytest.mark.parametrize("optimizer_class", [surestep.AdamW, surestep.MicroAdam, torch.optim.AdamW])
@pytest.mark.parametrize("decay", [0, 0.5])
def test_a_step_decays_each_weight_once_by_the_groups_value(optimizer_class, decay):
    before = copy.deepcopy(model := Model())
    optimizer = optimizer_class(param_groups(model, decay), lr=0.5, weight_decay=0.9)
    for param in model.parameters():
        param.grad = torch.zeros_like(param)
    optimizer.step()
    for (name, new), old in zip(model.named_parameters(), before.parameters()):
        assert_identical(new, old if name in EXEMPT else old * (1 - 0.5 * decay))


def test_a_tensor_decay_can_be_changed_later():
    model, decay = Model(), torch.tensor(0.0)
    optimizer = surestep.AdamW(param_groups(model, decay, embedding_bits=32), lr=0.5)
    decay.fill_(1.0)
    halved = [param.detach() / 2 for param in (model.embed.weight, model.linear.weight)]
    (0 * model(torch.arange(4))).backward()
    optimizer.step()
    assert_identical([model.embed.weight, model.linear.weight], halved)


@pytest.mark.parametrize(
    ("bits", "form"), [(None, "8-bit"), (32, "fp32"), (16, "bf16"), (4, "4-bit")]
)
def test_embeddings_get_their_own_state_bits_on_request(bits, form):
    optimizer = surestep.AdamW(param_groups(Model(), 0.1, bits), state_bits=8)
    train(optimizer)
    formats = {row.name: row.format for row in surestep.describe(optimizer).parameters}
    assert (formats["embed.weight"], formats["linear.weight"]) == (form, "8-bit")


def test_micro_adam_refuses_embedding_bits():
    with pytest.raises(ValueError, match="one format"):
        surestep.MicroAdam(param_groups(Model(), embedding_bits=32))


@pytest.mark.parametrize("order", [("embed", "head"), ("head", "embed")])
def test_a_tied_head_is_listed_once_as_an_embedding(order):
    source, model = Model(), nn.ModuleDict()
    for name in order:
        model[name] = getattr(source, name)
    groups = param_groups(model, 0.1, 32)
    assert names(groups) == [[f"{order[0]}.weight"]]
    assert settings(groups) == [{"weight_decay": 0.1, "state_bits": 32}]


def test_a_module_that_is_used_twice_is_listed_once():
    layer = nn.Linear(2, 2)
    assert names(param_groups(nn.Sequential(layer, layer))) == [["0.weight"], ["0.bias"]]


def subclass(name, base):
    return type(name, (base,), {})


@pytest.mark.parametrize(
    ("module", "exempt"),
    [
        (nn.BatchNorm2d(4), {"weight", "bias"}),
        (nn.GroupNorm(2, 4), {"weight", "bias"}),
        (subclass("Renamed", nn.LayerNorm)((2, 4)), {"weight", "bias"}),
        (HeadNorm(2, 4), {"weight"}),
        (subclass("ChannelNorm2d", Gain)(1, 4, 1, 1), {"weight"}),
        (subclass("LayerNormalization", Gain)(1, 4), {"weight"}),
        (subclass("NormalMixture", Gain)(2, 4), set()),
        (subclass("LinearWithNorm", nn.Linear)(4, 4), {"bias"}),
        (subclass("PreNorm", nn.Sequential)(Gain(4, 4)), set()),
        (nn.ModuleDict({"norm": nn.Linear(4, 4), "bias": nn.Linear(4, 1, False)}), {"norm.bias"}),
        (nn.ParameterDict({"scale": torch.ones(()), "unbiased": torch.ones(2, 2)}), {"scale"}),
        (nn.LSTM(4, 4), {"bias_ih_l0", "bias_hh_l0"}),
        (
            nn.MultiheadAttention(4, 2, add_bias_kv=True),
            {"in_proj_bias", "bias_k", "bias_v", "out_proj.bias"},
        ),
        (nn.ConvTranspose2d(2, 2, 1), {"bias"}),
        (nn.EmbeddingBag(4, 4), set()),
        (nn.LazyLinear(4), {"bias"}),
        (nn.LazyBatchNorm1d(), {"weight", "bias"}),
        (nn.Linear(4, 4, device="meta"), {"bias"}),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else "",
)
def test_biases_and_norms_are_told_from_weights_and_no_group_is_empty(module, exempt):
    groups = param_groups(module, embedding_bits=8)
    assert {n for g in groups if "weight_decay" in g for n in g["param_names"]} == exempt
    assert all(group["params"] for group in groups)
    assert_named_as_in(module, groups)


def gpt2(transformers):
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=16)
    return transformers.GPT2LMHeadModel(config)


def test_hugging_faces_conv1d_decays_and_its_tied_head_is_an_embedding():
    decayed, exempt, tables = names(param_groups(gpt2(pytest.importorskip("transformers")), 0.1, 8))
    layers = "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"
    assert decayed == [f"transformer.h.0.{layer}.weight" for layer in layers]
    assert all(".ln_" in name or name.endswith(".bias") for name in exempt)
    assert tables == ["transformer.wte.weight", "transformer.wpe.weight"]


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {"attention_bias": True}), ("cohere", {"use_qk_norm": True})]
)
def test_hugging_faces_own_norm_classes_do_not_decay(family, options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 16}
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=1, **sizes, **options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    expected = [name for name, _ in model.named_parameters() if "norm" in name or "bias" in name]
    assert names(param_groups(model))[1] == expected


def test_a_peft_model_has_its_adapters_and_trained_copies_in_their_groups():
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    config = peft.LoraConfig(r=1, fan_in_fan_out=True, modules_to_save=["wpe", "ln_f"])
    model = peft.get_peft_model(gpt2(transformers), config)
    groups = param_groups(model, embedding_bits=32)
    trainable = [
        [n for n in group if model.get_parameter(n).requires_grad] for group in names(groups)
    ]
    assert [[name.split(".")[-4:-2] for name in group] for group in trainable] == [
        [["c_attn", "lora_A"], ["c_attn", "lora_B"]],
        [["ln_f", "modules_to_save"]] * 2,
        [["wpe", "modules_to_save"]],
    ]
    assert_named_as_in(model, groups)


def test_the_optimizers_decay_applies_unless_one_is_given():
    for given, expected in ((None, 0.5), ("0.1", 0.1)):
        optimizer = surestep.AdamW(param_groups(Model(), given, "32"), weight_decay=0.5)
        assert [g["weight_decay"] for g in optimizer.param_groups] == [expected, 0, expected]


def test_a_models_own_marks_are_followed():
    model = nn.ModuleDict(
        {"vit": pytest.importorskip("timm").create_model("test_vit"), "ssm": Gain(4, 4)}
    )
    model.ssm.weight._no_weight_decay = True
    marked = {"vit.pos_embed", "vit.cls_token", "ssm.weight"}
    for wrapped in (model, torch.compile(model)):
        exempt = {name.removeprefix("_orig_mod.") for name in names(param_groups(wrapped))[1]}
        assert exempt == marked | {n for n, p in model.named_parameters() if p.dim() == 1}
    [exempt] = [g for g in surestep.MuonAdamW(model).param_groups if not g["weight_decay"]]
    assert marked <= {*exempt["param_names"]}


def saved_and_loaded(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_a_checkpoint_keeps_the_names_and_resumes_bit_for_bit():
    model = Model()
    unbroken = surestep.AdamW(param_groups(model, 0.1, 4), state_bits=8)
    train(unbroken)
    resumed = surestep.AdamW(param_groups(copy.deepcopy(model), 0.1, 4), state_bits=8)
    resumed.load_state_dict(saved := saved_and_loaded(unbroken))
    train(unbroken, resumed, start=3)
    assert names(saved["param_groups"]) == names(resumed.param_groups) == THREE_GROUPS
    assert_identical(snapshot(resumed), snapshot(unbroken))


def test_torchs_checkpoint_of_the_same_groups_without_names_loads():
    model = Model()
    by_hand = [{k: g[k] for k in ("params", "weight_decay")} for g in param_groups(model, 0.1)]
    train(theirs := torch.optim.AdamW(by_hand, foreach=False))
    ours = surestep.AdamW(param_groups(copy.deepcopy(model)))
    ours.load_state_dict(saved_and_loaded(theirs))
    train(ours, theirs, start=3)
    assert_follows(ours, theirs)


def test_a_compiled_model_has_the_same_groups():
    groups = param_groups(model := torch.compile(Model(), backend="eager"), embedding_bits=32)
    assert names(groups) == [[f"_orig_mod.{name}" for name in group] for group in THREE_GROUPS]
    assert_named_as_in(model, groups)


def wrapped(wrapper, use_orig_params=True):
    from torch.distributed import device_mesh, fsdp

    torch.manual_seed(0)
    model, mesh = Model(), device_mesh.init_device_mesh("cpu", (distributed.get_world_size(),))
    model.norm.bias.requires_grad_(not use_orig_params)
    if wrapper == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if wrapper == "fsdp2":
        fsdp.fully_shard(model.mixer, mesh=mesh)
        return fsdp.fully_shard(model, mesh=mesh)
    return fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=lambda module, recurse, **_: recurse or module is model.mixer,
        device_id=torch.device("cpu"),
        device_mesh=mesh,
        use_orig_params=use_orig_params,
    )


def group_and_resume(wrapper, folder):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def fit(model, optimizer):
        for step in range(2):
            model(torch.arange(4) + step + distributed.get_rank()).backward()
            optimizer.step()
            optimizer.zero_grad()

    models = wrapped(wrapper), wrapped(wrapper)
    groups = param_groups(models[0], embedding_bits=32)
    assert_named_as_in(models[0], groups)
    bare = [
        [name.replace("_fsdp_wrapped_module.", "").removeprefix("module.") for name in group]
        for group in names(groups)
    ]
    assert bare == THREE_GROUPS

    runs = [(m, surestep.AdamW(param_groups(m, 0.1, 32), state_bits=8)) for m in models]
    fit(*runs[0])
    checkpoint.save(dict(enumerate(get_state_dict(*runs[0]))), checkpoint_id=folder)
    checkpoint.load(state := dict(enumerate(get_state_dict(*runs[1]))), checkpoint_id=folder)
    set_state_dict(*runs[1], model_state_dict=state[0], optim_state_dict=state[1])
    for run in runs:
        fit(*run)
    assert_identical(*([shards.local(p) for p in all_params(optimizer)] for _, optimizer in runs))


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp2"])
def test_a_wrapped_model_has_the_same_groups_and_resumes_with_them(ranks, wrapper, tmp_path):
    ranks(2, group_and_resume, wrapper, tmp_path)


def refuse_what_fsdp1_hides():
    with pytest.raises(ValueError, match="use_orig_params=True"):
        param_groups(wrapped("fsdp1", use_orig_params=False))
    inner = wrapped("fsdp1").module
    with pytest.raises(ValueError, match=r"'gain\.weight'.*outermost FSDP module"):
        param_groups(inner)
    assert names(param_groups(inner.linear)) == [["weight"], ["bias"]]


def test_fsdp1_is_refused_where_it_hides_what_a_parameter_is(ranks):
    ranks(2, refuse_what_fsdp1_hides)


@pytest.mark.parametrize("decay", [-0.1, math.nan, math.inf, "much", torch.ones(2)], ids=str)
def test_a_bad_decay_is_refused(decay):
    with pytest.raises(ValueError, match="weight_decay"):
        param_groups(Model(), decay)


@pytest.mark.parametrize("bits", [0, 7, 64, True, 8.5, "eight", [8]], ids=repr)
def test_bad_embedding_bits_are_refused_even_with_no_embedding(bits):
    with pytest.raises(ValueError, match=r"Invalid embedding_bits.*None, 32, 16, 8, 4"):
        param_groups(nn.Linear(2, 2), embedding_bits=bits)


def test_parameters_in_place_of_a_model_are_refused():
    with pytest.raises(TypeError, match="Pass the model itself"):
        param_groups(Model().parameters())


@pytest.mark.parametrize("model", [nn.ReLU(), nn.Linear(2, 2).requires_grad_(False)], ids=str)
def test_a_model_with_nothing_to_train_is_refused(model):
    with pytest.raises(ValueError, match="no trainable parameters"):
        param_groups(model)


def test_a_lazy_parameter_that_only_its_shape_could_place_is_refused():
    with pytest.raises(ValueError, match="'table' has no shape yet"):
        param_groups(nn.ParameterDict({"table": nn.UninitializedParameter()}))
