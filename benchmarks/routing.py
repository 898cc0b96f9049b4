"""Check what MuonAdamW gives to Muon, in transformers' and timm's task models.

python -m benchmarks.routing                  # every model, on the meta device
python -m benchmarks.routing detr distilled   # those with one of these in their name

The right answer owes nothing to surestep's rules. Each model is built twice, the second time with
other numbers of labels, tokens, positions and experts. A matrix that changes shape is a head, an
embedding or a router. The layers of repeated blocks that keep their shape are hidden.
"""

import argparse
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import timm
import torch
import transformers
from torch import nn
from transformers.initialization import no_init_weights
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

import surestep
from benchmarks.markdown import table

TASKS = {
    "Language models": ("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM"),
    "Text classifiers": ("SEQUENCE_CLASSIFICATION", "TOKEN_CLASSIFICATION"),
    "Image and video classifiers": ("IMAGE_CLASSIFICATION", "VIDEO_CLASSIFICATION"),
    "Detectors": ("OBJECT_DETECTION",),
    "Segmenters": ("SEMANTIC_SEGMENTATION", "UNIVERSAL_SEGMENTATION"),
    "Audio models": ("AUDIO_CLASSIFICATION", "CTC", "SPEECH_SEQ_2_SEQ"),
}
DEPTHS = ("num_hidden_layers", "num_layers", "encoder_layers", "decoder_layers")
COUNTS = re.compile(r"vocab_size|max_position_embeddings|^(num|n)_(local_|routed_)?experts$")
LABELS = 10
LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, Conv1D)

Builder = Callable[[int], nn.Module]
"""It takes how many labels, tokens, positions and experts to add to the usual numbers."""


@dataclass
class Case:
    kind: str
    name: str
    model: nn.Module
    for_adamw: set[str]
    for_muon: set[str]


@dataclass
class Verdict:
    leaked: list[str]
    missed: list[str]
    hidden_elements: int
    missed_elements: int


def resize(config: Any, more: int) -> None:
    for key, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            resize(value, more)
        elif type(value) is int and key in DEPTHS:
            setattr(config, key, min(value, 4))  # More of the same blocks would only cost time.
        elif type(value) is int and value > 1 and COUNTS.search(key):
            setattr(config, key, value + more)


def from_transformers(name: str, more: int) -> nn.Module:
    model_class = getattr(transformers, name)
    config = model_class.config_class()
    resize(config, more)
    config.num_labels = LABELS + more
    with no_init_weights():
        model = model_class(config)
    model.tie_weights()
    return model


def from_timm(name: str, more: int) -> nn.Module:
    return timm.create_model(name, num_classes=LABELS + more)


def builders() -> Iterator[tuple[str, str, Builder]]:
    """Yield one model of each kind for each family, and timm's distilled variants."""
    seen: set[str] = set()
    for kind, tasks in TASKS.items():
        families: dict[str, str | tuple[str, ...]] = {}
        for task in reversed(tasks):
            families |= getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")
        names = {n for each in families.values() for n in ([each] if type(each) is str else each)}
        for name in sorted(names - seen):
            yield kind, name, partial(from_transformers, name)
        seen |= names
    for family in timm.list_modules():
        members = timm.list_models(module=family)
        small = [name for name in members if re.search("tiny|small|nano|18", name)]
        distilled = [name for name in members if "distilled" in name]
        for name in sorted({*(small or members)[:1], *distilled[:1]}):
            yield "timm", name, partial(from_timm, name)


def repeated_blocks(model: nn.Module) -> list[str]:
    """Return the names of the numbered modules with parts, and with a sibling of their class."""
    alike = defaultdict(list)
    for name, module in model.named_modules():
        parent, _, index = name.rpartition(".")
        if index.isdigit() and any(module.children()):
            alike[parent, type(module)].append(f"{name}.")
    return [name for names in alike.values() if len(names) > 1 for name in names]


def labelled(kind: str, name: str, build: Builder) -> Case:
    with torch.device("meta"):
        model, other = build(0), build(8)
    shapes = {key: param.shape for key, param in other.named_parameters(remove_duplicate=False)}
    for_adamw, layers, outputs = set(), set(), set()
    for key, param in model.named_parameters():
        module = model.get_submodule(key.rpartition(".")[0])
        if param.dim() < 2:
            continue
        changed = shapes.get(key, param.shape) != param.shape
        is_layer = isinstance(module, LAYERS) and key.endswith(".weight")
        if changed and param.dim() == 3 and not is_layer and min(param.shape) > 1:
            layers.add(key)  # A stack of experts.
        elif changed or (kind == "Detectors" and is_layer and len(param) == 4):  # Or a box head.
            for_adamw.add(key)
            if is_layer and len(param) in (4, LABELS, LABELS + 1):  # One more for "no object".
                outputs.add(key)
        elif isinstance(module, nn.Embedding):
            for_adamw.add(key)
        elif is_layer and len(param) > 1 and param[0].numel() > 1:
            layers.add(key)
    # Repeated heads, such as a detector's for each decoder layer, are no hidden blocks.
    blocks = repeated_blocks(model)
    hidden = tuple(block for block in blocks if not any(key.startswith(block) for key in outputs))
    return Case(kind, name, model, for_adamw, {key for key in layers if key.startswith(hidden)})


def cases(words: list[str], skipped: Counter[str]) -> Iterator[Case]:
    for kind, name, build in builders():
        if words and not any(word.lower() in name.lower() for word in words):
            continue
        case = None
        with suppress(Exception):  # Some have no default config, or need another package.
            case = labelled(kind, name, build)
        if case and case.for_adamw:
            yield case
        else:
            skipped[kind] += 1


def given_to_muon(model: nn.Module) -> set[str]:
    groups = surestep.MuonAdamW(model.requires_grad_()).param_groups
    return {name for g in groups if g["algorithm"] == "muon" for name in g["param_names"]}


def judge(case: Case, muon: set[str]) -> Verdict:
    sizes = {name: param.numel() for name, param in case.model.named_parameters()}
    missed = sorted(case.for_muon - muon)
    elements = (sum(sizes[name] for name in names) for names in (case.for_muon, missed))
    return Verdict(sorted(case.for_adamw & muon), missed, *elements)


def row(kind: str, verdicts: list[Verdict]) -> list[str]:
    clean = [v for v in verdicts if not v.leaked]
    right = [v for v in clean if v.missed_elements <= 0.01 * v.hidden_elements]
    exact = [v for v in clean if not v.missed]
    # A mean over models, since a sum would be decided by the few with a trillion parameters.
    shares = [1 - v.missed_elements / v.hidden_elements for v in verdicts if v.hidden_elements]
    counts = (f"{len(each) / len(verdicts):.1%}" for each in (clean, right, exact))
    return [kind, str(len(verdicts)), *counts, f"{sum(shares) / max(len(shares), 1):.2%}"]


def summary(verdicts: dict[str, list[Verdict]]) -> str:
    everything = [verdict for each in verdicts.values() for verdict in each]
    headings = ["Kind", "Models", "No leak", "Right", "Exact", "Hidden elements to Muon"]
    return table(headings, [row(*each) for each in (*verdicts.items(), ("All", everything))])


def abridged(names: list[str]) -> str:
    return ", ".join(sorted({re.sub(r"\.\d+\.", ".*.", name) for name in names}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="only models with one of these in their name")
    words = parser.parse_args().words
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    verdicts, skipped = defaultdict(list), Counter[str]()
    for case in cases(words, skipped):
        verdict = judge(case, given_to_muon(case.model))
        verdicts[case.kind].append(verdict)
        for algorithm, names in (("Muon", verdict.leaked), ("AdamW", verdict.missed)):
            if names:
                print(f"{case.name}: {algorithm} gets {abridged(names)}", flush=True)
    if not verdicts:
        parser.error("no model that can be built has such a name")
    print(f"\n{summary(verdicts)}\nNot built, or with nothing to check: {skipped.total()} models")


if __name__ == "__main__":
    main()
