"""The folders show the architecture, and the shared keywords show in every signature."""

import ast
import inspect
import re
from collections import Counter

import pytest
import torch

import surestep
from tests.support import ROOT

SOURCE = ROOT / "src/surestep"
TABLE = (ROOT / "docs/architecture.md").read_text().split("\n## ")[0]
FOLDERS = re.findall(r"^\| `(\w+)/`", TABLE, re.MULTILINE)
SHARED = {
    "weight_rounding": "stochastic",
    "seed": 0,
    "backend": "auto",
    "max_grad_norm": None,
    "grad_norm_group": None,
    "compact_checkpoints": False,
}


def test_the_manual_lists_every_folder():
    assert {*FOLDERS} == {path.parent.name for path in SOURCE.glob("*/__init__.py")}


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_those_below_it(folder):
    above = FOLDERS[: FOLDERS.index(folder)]
    for path in (SOURCE / folder).rglob("*.py"):
        if path == SOURCE / "rules/__init__.py":  # It fetches two public names when asked.
            continue
        imported = re.findall(r"from surestep(?:\.| import )(\w+)", path.read_text())
        assert {*imported}.isdisjoint(above), path


def test_outside_the_backends_no_two_classes_share_a_name():
    # A rule has its optimizer's name.
    others = {*FOLDERS} - {"backends", "rules", "cli", "compile"}
    trees = (ast.parse(p.read_text()) for name in others for p in (SOURCE / name).rglob("*.py"))
    classes = (node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    names = Counter(node.name.lstrip("_") for node in classes)
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize(
    "name", [n for n in surestep.__all__ if n[0].isupper() and n not in ("EMA", "FallbackWarning")]
)
def test_signatures_show_the_shared_keywords_and_others_are_refused(name):
    kind = getattr(surestep, name)
    found = {p.name: p.default for p in inspect.signature(kind).parameters.values()}
    assert SHARED.items() <= found.items()
    assert ("state_bits" in found) == ("grad_bits" in found) == (name != "MicroAdam")
    with pytest.raises(TypeError, match=f"{name}.* unexpected keyword argument 'guests'"):
        kind([torch.nn.Parameter(torch.ones(2, 2))], guests=())
