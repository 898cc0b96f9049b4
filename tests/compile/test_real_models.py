"""With no `blocks`, most of a stock model runs compiled. The graphs' own inputs show how much."""

import copy

import pytest
import torch
from torch import nn

import surestep
from tests.support import needs_torch

pytestmark = needs_torch("2.6")
transformers, diffusers, peft = map(pytest.importorskip, ("transformers", "diffusers", "peft"))
TOKENS = torch.arange(12).view(2, 6)


def unet():
    model = diffusers.UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(32, 32),
        layers_per_block=1,
        cross_attention_dim=16,
    )
    inputs = torch.randn(2, 4, 8, 8), torch.tensor([3, 4]), torch.randn(2, 5, 16)
    return model, lambda m: m(*inputs).sample.square().mean(), ["to_q", "proj_in", "conv1"]


def dit():
    model = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=8, num_layers=3, sample_size=8
    )
    inputs = torch.randn(2, 4, 8, 8), torch.tensor([3, 4]), torch.tensor([1, 2])
    return model, lambda m: m(*inputs).sample.square().mean(), ["to_q", "proj_out_1"]


def language_loss(model):
    return model(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=999, num_hidden_layers=3, **sizes)
    return transformers.LlamaForCausalLM(config), language_loss, ["q_proj", "lm_head"]


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_heads": 2, "num_layers": 2}
    config = transformers.T5Config(vocab_size=999, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config), language_loss, ["q", "v"]


def prepared(name, checkpointing, lora):
    torch.manual_seed(0)
    model, loss, targets = globals()[name]()
    if checkpointing and isinstance(model, transformers.PreTrainedModel):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    elif checkpointing:
        model.enable_gradient_checkpointing()
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets))
    return model.train(), loss


def loss_and_gradients(model, loss):
    torch.manual_seed(1)
    (value := loss(model)).backward()
    return value, [param.grad for param in model.parameters() if param.grad is not None]


def check_coverage(model, loss, wrap=lambda model: model):
    torch.compiler.reset()
    eager, seen = wrap(copy.deepcopy(model)), set()
    head = getattr(model, "get_output_embeddings", lambda: nn.Identity())()
    layers = {
        module: sum(param.numel() for param in module.parameters(recurse=False))
        for module in model.modules()
        if not isinstance(module, nn.Embedding) and module not in head.modules()
    }

    def backend(graph, _):
        def run(*inputs):
            # By the module, since FSDP puts other tensors in the parameters' places.
            given = set(map(id, inputs))
            seen.update(m for m in layers if given & set(map(id, m.parameters(recurse=False))))
            return graph(*inputs)

        return run

    model = surestep.compile_blocks(wrap(model), backend=backend)
    actual, expected = loss_and_gradients(model, loss), loss_and_gradients(eager, loss)
    torch.testing.assert_close(actual, expected)
    share = sum(map(layers.get, seen)) / sum(layers.values())
    assert share >= 0.8
    assert surestep.describe_blocks(model).share == pytest.approx(share)


@pytest.mark.filterwarnings("error:compile_blocks")
@pytest.mark.parametrize("name", ["unet", "dit", "llama", "t5"])
@pytest.mark.parametrize(("checkpointing", "lora"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_most_of_a_stock_model_runs_compiled(name, checkpointing, lora):
    check_coverage(*prepared(name, checkpointing, lora))


def test_a_unets_stages_are_split_into_the_blocks_that_users_shard():
    model = surestep.compile_blocks(unet()[0])
    blocks = surestep.describe_blocks(model).blocks
    residual = {n for n, m in model.named_modules() if type(m).__name__ == "ResnetBlock2D"}
    assert residual <= blocks.keys()


def few_units(model):
    """The attention blocks. The first stays with the root, since DiT calls into it from outside."""
    kinds = ("BasicTransformerBlock", "LlamaDecoderLayer", "T5Block")
    return [module for module in model.modules() if type(module).__name__ in kinds][1:]


def fsdp2(model):
    from torch.distributed.fsdp import fully_shard

    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
    for module in [*few_units(model), model]:
        fully_shard(module, mesh=mesh)
    return model


def fsdp1(model):
    from torch.distributed.fsdp import FullyShardedDataParallel, wrap

    policy = wrap.CustomPolicy(few_units(model).__contains__)
    return FullyShardedDataParallel(
        model, device_id=torch.device("cpu"), auto_wrap_policy=policy, use_orig_params=True
    )


def ddp(model):
    return nn.parallel.DistributedDataParallel(model)


def check_wrapped(name, wrapper):
    check_coverage(*prepared(name, True, True), globals()[wrapper])


@pytest.mark.parametrize("wrapper", ["fsdp2", "fsdp1", "ddp"])
@pytest.mark.parametrize("name", ["unet", "dit", "llama", "t5"])
def test_also_when_it_is_wrapped(ranks, name, wrapper):
    ranks(2, check_wrapped, name, wrapper)
