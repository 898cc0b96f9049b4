"""Which matrices are hidden, in hand-written models and in real ones on the meta device."""

import re

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from surestep.models.hidden import hidden_matrices

WIDTH = 32


def hidden(model):
    found = hidden_matrices(model)
    return {name for name, param in model.named_parameters() if param in found}


def matrices(model, pattern):
    names = {n for n, p in model.named_parameters() if p.dim() > 1 and re.search(pattern, n)}
    assert names
    return names


def linear(outputs=WIDTH, inputs=WIDTH):
    return nn.Linear(inputs, outputs)


class Parts(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)


class Block(Parts):
    def __init__(self):
        attention = Parts(wq=linear(), wk=linear(8), wv=linear(8), wo=linear())
        mlp = Parts(gate=linear(80), down=linear(inputs=80), up=linear(80))
        super().__init__(attention=attention, mlp=mlp)


class Lookup(nn.Module):
    def __init__(self, rows=100):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(rows, WIDTH))


def blocks():
    return nn.ModuleList([Block(), Block()])


def mlp(outputs):
    return nn.Sequential(linear(), nn.ReLU(), linear(outputs))


@pytest.mark.parametrize("names", [("class_head", "box_head"), ("colour", "place")])
@pytest.mark.parametrize("labels", [10, WIDTH // 2, WIDTH * 2])
def test_each_of_several_heads_is_found_whatever_its_name(names, labels):
    model = nn.ModuleDict({"body": linear(), names[0]: linear(labels), names[1]: linear(4)})
    assert hidden(model) == {"body.weight"}


@pytest.mark.parametrize("name", ["class_head", "head_dist", "auxLogits", "bbox_embed"])
def test_a_head_as_wide_as_the_model_is_found_by_a_word_of_its_name(name):
    model = Parts(**{name: linear()}, blocks=blocks())
    assert hidden(model) == matrices(model, "^blocks")


@pytest.mark.parametrize("table", [lambda: nn.Embedding(100, WIDTH), Lookup])
def test_a_vocabulary_head_may_be_declared_before_the_blocks(table):
    model = Parts(tokens=table(), out=linear(100), blocks=blocks())
    assert hidden(model) == matrices(model, "^blocks")


def test_a_head_is_shaped_like_its_embedding_even_if_a_block_is_as_wide():
    model = Parts(tokens=nn.Embedding(80, WIDTH), out=linear(80), blocks=blocks())
    assert hidden(model) == matrices(model, "^blocks")


def test_a_weight_that_is_tied_to_an_embedding_is_not_hidden():
    model = Parts(first=linear(), tokens=Parts(table=Lookup(WIDTH)), blocks=blocks())
    model.first.weight = model.tokens.table.weight
    assert hidden(model) == matrices(model, "^blocks")


def test_hand_written_tables_in_a_list_are_no_blocks():
    model = Parts(fields=nn.ModuleList([Lookup(), Lookup()]), blocks=blocks())
    assert hidden(model) == matrices(model, "^blocks")


def test_bare_matrices_in_blocks_are_hidden():
    layers = nn.ModuleList(Parts(up=Lookup(), down=Lookup()) for _ in range(2))
    model = Parts(tokens=Lookup(), layers=layers)
    assert hidden(model) == matrices(model, "^layers")


def test_repeated_heads_are_no_hidden_blocks():
    model = Parts(blocks=blocks(), tasks=nn.ModuleList([mlp(10), mlp(10), mlp(500)]))
    assert hidden(model) == matrices(model, r"^blocks|^tasks\.\d\.0")


def test_each_model_of_an_ensemble_has_its_head():
    model = nn.ModuleList(Parts(blocks=blocks(), fc=linear(10)) for _ in range(2))
    assert hidden(model) == matrices(model, "blocks")


def test_attention_heads_are_hidden():
    heads = nn.ModuleList(Parts(key=linear(8), query=linear(8), value=linear(8)) for _ in range(4))
    model = Parts(sa_heads=Parts(heads=heads, proj=linear()), lm_head=linear(100))
    assert hidden(model) >= matrices(model, r"heads\.\d")
    model = nn.ModuleList([Parts(heads=heads, proj=linear(), head_mix=linear())])
    assert hidden(model) == matrices(model, "")


def test_outputs_that_are_split_joined_or_flattened_are_no_heads():
    split = Parts(qkv=linear(3 * WIDTH), proj=linear(), lm_head=linear(100))
    assert hidden(split) == {"qkv.weight", "proj.weight"}
    joined = Parts(left=linear(20), right=linear(20), fc=linear(10, inputs=40))
    assert hidden(joined) >= {"right.weight"}
    flattened = Parts(conv=nn.Conv2d(1, 6, 3), fc1=linear(inputs=6 * 25), fc2=linear(10))
    assert hidden(flattened) == {"conv.weight", "fc1.weight"}


@pytest.mark.parametrize("router", [lambda: linear(3), lambda: Lookup(3).weight])
def test_a_router_has_an_output_for_each_expert(router):
    experts = nn.ModuleList(mlp(WIDTH) for _ in range(3))
    model = nn.ModuleList([Parts(w_choice=router(), experts=experts)])
    assert hidden(model) == matrices(model, "experts")


CONTAINERS = {
    "numbers": lambda indices: nn.ModuleDict({str(index): Block() for index in indices}),
    "words": lambda indices: nn.ModuleDict({"abc"[index]: Block() for index in indices}),
    "list": lambda indices: nn.ModuleList(Block() for _ in indices),
    "sequence": lambda indices: nn.Sequential(*(Block() for _ in indices)),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("indices", [(0, 1, 2), (0,), (0, 1), (1,), (1, 2), (2,)])
def test_a_pipeline_may_be_cut_anywhere(container, indices):
    stage = Parts(
        tok_embeddings=nn.Embedding(100, WIDTH) if 0 in indices else None,
        layers=CONTAINERS[container](indices),
        output=linear(100) if 2 in indices else None,
    )
    assert hidden(stage) == matrices(stage, "^layers")


def test_wrappers_and_freezing_change_nothing():
    model = Parts(out=linear(100), blocks=nn.Sequential(Block(), Block()), place=linear(4))
    before = hidden_matrices(model)
    model.blocks[1] = checkpoint_wrapper(model.blocks[1])
    model.out = checkpoint_wrapper(model.out)
    assert hidden_matrices(Parts(module=model.requires_grad_(False))) == before
    assert hidden(model) == matrices(model, "^blocks")


def test_a_models_own_base_layer_is_no_adapter():
    model = Parts(base_layer=linear(), blocks=blocks(), fc=linear(10))
    assert hidden(model) == matrices(model, "^b")


def test_a_module_may_refer_to_its_owner():
    model = Parts(blocks=blocks(), fc=linear(10))
    model.blocks[0].owner = model
    assert hidden(model) == matrices(model, "^blocks")


def test_adapters_and_saved_copies_follow_their_layers_even_if_those_are_packed():
    peft = pytest.importorskip("peft")
    model = Parts(first=linear(), blocks=blocks(), colour=linear(10), place=linear(4))
    config = peft.LoraConfig(
        r=4, target_modules=["wq", "wk", "colour"], modules_to_save=["first", "place"]
    )
    model = peft.get_peft_model(model, config)
    assert hidden(model) == matrices(model, "first|blocks")
    model.blocks[0].attention.wq.base_layer.weight = nn.Parameter(torch.zeros(512, 1))
    assert hidden(model) >= matrices(model, r"wq\.lora")


@pytest.mark.parametrize(
    ("name", "heads"),
    [
        ("YolosForObjectDetection", "class_labels_classifier|bbox_predictor"),
        ("DetrForObjectDetection", "class_labels_classifier|bbox_predictor"),
        ("DeiTForImageClassificationWithTeacher", "cls_classifier|distillation_classifier"),
    ],
)
def test_real_detectors_and_a_distilled_vision_transformer(name, heads):
    transformers = pytest.importorskip("transformers")
    kind = getattr(transformers, name)
    backbone = {"backbone_config": transformers.ResNetConfig()} if "Detr" in name else {}
    with torch.device("meta"):
        model = kind(kind.config_class(num_labels=10, **backbone))
    assert hidden(model).isdisjoint(matrices(model, f"{heads}|position|token"))
    assert hidden(model) >= matrices(model, r"(layers?|stages)\.\d+\.") - matrices(model, heads)
