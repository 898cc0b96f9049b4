import json
import math
from dataclasses import replace

import pytest
import torch

from surestep.cli import contenders, timing
from surestep.cli.main import main
from surestep.cli.workloads import WORKLOADS


@pytest.mark.parametrize(
    ("name", "tensors", "parameters"),
    [("distilgpt2", 76, 81_912_576), ("lora", 448, 448 * 8192), ("resnet50", 161, 25_557_032)],
)
def test_the_workloads_have_the_real_models_sizes(name, tensors, parameters):
    shapes = WORKLOADS[name].shapes
    assert (len(shapes), sum(map(math.prod, shapes))) == (tensors, parameters)


def test_json_has_a_row_for_each_optimizer_and_a_failing_peer_is_reported(capsys, monkeypatch):
    broken = contenders.Contender("broken peer", "torch.optim:AdamW", {"eps": -1})
    absent = contenders.Contender("absent peer", "no_such_package:Adam")
    monkeypatch.setattr(contenders, "PEERS", (broken, absent))
    assert main(["bench", "--workload=lora-groups", "--rounds=1", "--device=cpu", "--json"]) == 0
    [result] = json.loads(capsys.readouterr().out)["results"]
    rows = {row["optimizer"]: row for row in result["rows"]}
    assert list(rows) == ["torch fused", "surestep 32-bit", "torch default", "broken peer"]
    assert rows["surestep 32-bit"]["state_bytes_per_parameter"] == 8 + 4 / 8192
    assert rows["surestep 32-bit"]["step_ms"] > 0
    assert "Invalid epsilon" in rows["broken peer"]["error"]


def test_the_table_names_every_format(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    assert main(["bench", "--workload=lora", "--rounds=1", "--device=cpu", "--no-peers"]) == 0
    output = capsys.readouterr().out
    for name in ("32-bit", "16-bit", "8-bit", "4-bit", "MicroAdam", "Lion 4-bit", "SGD 32-bit"):
        assert f"surestep {name}" in output


def test_muon_is_timed_on_matrices_beside_torchs(capsys, monkeypatch):
    assert sum(map(math.prod, WORKLOADS["muon-large"].shapes)) == 6 * 12 * 768**2
    monkeypatch.setitem(WORKLOADS, "muon", replace(WORKLOADS["muon"], shapes=[(64, 64)]))
    assert main(["bench", "--workload=muon", "--rounds=1", "--device=cpu", "--json"]) == 0
    rows = {
        row["optimizer"]: row for row in json.loads(capsys.readouterr().out)["results"][0]["rows"]
    }
    assert rows["surestep Muon 8-bit"]["state_bytes_per_parameter"] < 1.02
    assert bool(rows["surestep Muon 8-bit"]["over_reference"]) == hasattr(torch.optim, "Muon")


@pytest.mark.parametrize("contender", [contenders.TORCH_DEFAULT, contenders.adamw(32)])
def test_the_clipped_workload_clips_for_torch_and_for_surestep(contender):
    weight = torch.nn.Parameter(torch.zeros(4))
    weight.grad = torch.full((4,), 8.0)
    optimizer = contender.build([weight], betas=(0.0, 0.5))
    contender.stepper(optimizer, WORKLOADS["clip"].max_grad_norm)()
    assert optimizer.state[weight]["exp_avg"].norm().item() == pytest.approx(1)


@pytest.mark.parametrize("argument", ["--rounds=0", "--device=abacus", "--workload=none"])
def test_bad_arguments_are_usage_errors(argument, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", argument])
    assert argument.partition("=")[0] in capsys.readouterr().err


def test_functions_are_timed_in_turn_and_compared_within_rounds():
    calls = []
    functions = {name: lambda name=name: calls.append(name) for name in "ab"}
    timing.interleave(functions, 3, torch.device("cpu"))
    assert [sorted(calls[i : i + 2]) for i in (0, 2, 4)] == [["a", "b"]] * 3
    assert timing.ratio([1, 20, 3], [2, 40, 1]) == 0.5


@pytest.mark.parametrize(
    ("durations", "rounds"),
    [((0.1, 0.4), [31, 31]), ((0.1, 0.6), [31, 3]), ((60, 0.1), [3, 31]), ((2, 1), [10, 20])],
)
def test_a_slow_function_sits_out_the_later_rounds(monkeypatch, durations, rounds):
    monkeypatch.setattr(timing, "seconds", lambda function, _: function())
    functions = {name: lambda each=each: each for name, each in zip("ab", durations)}
    times = timing.interleave(functions, 31, torch.device("cpu"))
    assert list(map(len, times.values())) == rounds
