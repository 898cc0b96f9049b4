"""Checkpoints that bitsandbytes and torchao themselves have written."""

import pytest
import torch
from torch.nn import Parameter
from torch.utils._python_dispatch import TorchDispatchMode

import surestep
from surestep.checkpoint.foreign import _as_their_kernel_saw_it
from surestep.state.encoding import CHUNK
from tests.support import (
    BF16,
    all_params,
    assert_identical,
    clones,
    laid_out,
    refused,
    run_python,
    snapshot,
    through_a_file,
    train,
)

bnb = pytest.importorskip("bitsandbytes")
torchao = pytest.importorskip("torchao.optim")
pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers")

NEST = "__bnb_optimizer_quant_state__"
MOMENTUM = {"momentum": 0.9}
PEERS = {
    "bnb-adamw8": (bnb.optim.AdamW8bit, surestep.AdamW, {}),
    "bnb-adamw32": (bnb.optim.AdamW32bit, surestep.AdamW, {}),
    "bnb-adam8": (bnb.optim.Adam8bit, surestep.Adam, {}),
    "bnb-adam32": (bnb.optim.Adam32bit, surestep.Adam, {}),
    "bnb-paged-adamw8": (bnb.optim.PagedAdamW8bit, surestep.AdamW, {}),
    "bnb-lion8": (bnb.optim.Lion8bit, surestep.Lion, {}),
    "bnb-paged-lion32": (bnb.optim.PagedLion32bit, surestep.Lion, {}),
    "bnb-sgd8": (bnb.optim.SGD8bit, surestep.SGD, MOMENTUM),
    "bnb-sgd32": (bnb.optim.SGD32bit, surestep.SGD, MOMENTUM),
    "ao-adamw8": (torchao.AdamW8bit, surestep.AdamW, {}),
    "ao-adamw8-2048": (torchao.AdamW8bit, surestep.AdamW, {"block_size": 2048}),
    "ao-adam8": (torchao.Adam8bit, surestep.Adam, {}),
    "ao-adamw4": (torchao.AdamW4bit, surestep.AdamW, {}),
    "ao-adamw-fp8": (torchao.AdamWFp8, surestep.AdamW, {}),
}
QUANTISED_ADAMS = ["bnb-adamw8", "ao-adamw8", "ao-adamw4", "ao-adamw-fp8"]


@pytest.fixture(autouse=True)
def uncompiled():
    with torch.compiler.set_stance("force_eager"):
        yield


def weights(shapes=((64, 128), (67, 65), (33,))):
    return [Parameter(torch.randn(shape)) for shape in shapes]


def trained(peer, params=None, steps=5):
    kind, _, options = PEERS[peer]
    old = kind(params or weights(), lr=0.01, weight_decay=0.5, **options)
    train(old, steps=steps)
    return old


def switched(peer, old, saved=None, **options):
    new = PEERS[peer][1](clones(all_params(old)), **options)
    new.load_state_dict(saved or through_a_file(old.state_dict()))
    return new


def decoded(old, param, n, blocksize=256):
    """Return their moment n, as their own code decodes it."""
    entry = old.state[param]
    if "state1" not in entry:
        return entry[["exp_avg", "exp_avg_sq"][n - 1]].dequantize()
    if entry[f"state{n}"].dtype != torch.uint8:
        return entry[f"state{n}"]
    table = {"absmax": entry[f"absmax{n}"], "code": entry[f"qmap{n}"], "blocksize": blocksize}
    return bnb.functional.dequantize_blockwise(entry[f"state{n}"].contiguous(), **table)


def next_steps(old, new, steps):
    """Return the distance between their updates, relative to the old optimizer's."""
    start = clones(all_params(old))
    train(old, new, steps=steps, start=5)
    triples = zip(start, all_params(old), all_params(new))
    return max(((b - a).norm() / (a - before).norm()).item() for before, a, b in triples)


@pytest.mark.parametrize("peer", PEERS)
def test_at_32_bits_the_next_step_is_the_one_that_they_would_take(peer):
    old = trained(peer)
    # Where their second moment is zero, ours is not.
    assert next_steps(old, switched(peer, old, state_bits=32), 1) < 1e-3


@pytest.mark.parametrize("peer", PEERS)
@pytest.mark.parametrize(("bits", "error"), [(16, 0.1), (8, 0.1), (4, 0.35)])
def test_narrow_formats_follow_them_for_some_steps(peer, bits, error):
    """Both sides round at each step, and Lion's step is a sign, which that may flip."""
    old = trained(peer)
    new = switched(peer, old, state_bits=bits)
    assert surestep.describe(new).parameters[0].format == {16: "bf16"}.get(bits, f"{bits}-bit")
    is_coarse = "lion" in peer or peer == "ao-adamw4"
    assert next_steps(old, new, 3) < (2 * error if is_coarse else error)


@pytest.mark.parametrize("peer", QUANTISED_ADAMS)
@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_the_moments_are_those_that_their_own_code_decodes(peer, layout):
    old = trained(peer, weights([(517, 1024)]), steps=2)
    [theirs] = all_params(old)
    ours = Parameter(laid_out(theirs.detach(), layout))
    new = surestep.AdamW([ours])
    new.load_state_dict(old.state_dict())
    m, v = (decoded(old, theirs, n) for n in (1, 2))
    assert_identical(new.state[ours]["exp_avg"], m)
    assert_identical(new.state[ours]["exp_avg_sq"][v != 0], v[v != 0])


@pytest.mark.parametrize("blocksize", [256, 2048])
def test_bitsandbytes_older_forms_load(blocksize):
    """Those releases need a GPU, so today's quantiser makes their blocks."""
    old = trained("bnb-adamw8")
    for param, entry in list(old.state.items())[:2]:
        for n in (1, 2):
            entry[f"state{n}"], table = bnb.functional.quantize_blockwise(
                decoded(old, param, n), entry[f"qmap{n}"], blocksize=blocksize
            )
            entry[f"absmax{n}"] = table.absmax
    saved = torch.optim.Optimizer.state_dict(old)
    assert NEST not in saved["state"][0]
    for key in ("alpha", "t_alpha", "t_beta3"):
        del saved["param_groups"][0][key]
    new = switched("bnb-adamw8", old, saved)
    for ours, theirs in zip(all_params(new), all_params(old)):
        assert_identical(new.state[ours]["exp_avg"], decoded(old, theirs, 1, blocksize))


@pytest.mark.parametrize("peer", ["bnb-adamw8", "ao-adamw8", "ao-adamw-fp8"])
@pytest.mark.parametrize("bits", [32, 16, 8, 4])
def test_a_second_moment_that_they_rounded_to_zero_gives_no_huge_step(peer, bits):
    old = PEERS[peer][0]([param := Parameter(torch.zeros(64, 128))], lr=1.0, weight_decay=0)
    param.grad = torch.full_like(param, 1e-4)
    param.grad[:, 0] = 1
    old.step()
    if (
        peer == "bnb-adamw8"
    ):  # Its GPU kernel finds the nearest level, and its CPU code a higher one.
        old.state[param]["state2"][:, 1:] = 0
    assert decoded(old, param, 2)[0, 1] == 0 != decoded(old, param, 1)[0, 1]
    [ours] = all_params(new := switched(peer, old, state_bits=bits))
    ours.grad = torch.zeros_like(ours)
    new.step()
    # With exact moments, each weight would move by 0.67.
    assert (ours - param).abs().max() < 0.8


@pytest.mark.parametrize("peer", ["bnb-adamw8", "bnb-lion8", "bnb-sgd8", "ao-adamw4"])
def test_the_schedule_and_other_group_keys_carry_over(peer):
    kind, ours, options = PEERS[peer]
    old = kind([{"params": weights(), "name": "body"}], lr=0.5, **options)
    schedule = torch.optim.lr_scheduler.LambdaLR(old, lambda step: 0.5**step)
    train(old, steps=1)
    schedule.step()
    before = through_a_file(saved := old.state_dict())
    new = switched(peer, old, saved)
    torch.optim.lr_scheduler.LambdaLR(new, lambda step: 0.5**step, last_epoch=1)
    [group] = new.param_groups
    assert (group["initial_lr"], group["lr"], group["name"]) == (0.5, 0.125, "body")
    assert group.keys() == ours(weights()).param_groups[0].keys() | {"initial_lr", "name"}
    assert saved["param_groups"][0].keys() == before["param_groups"][0].keys()
    assert saved["state"][0].keys() == before["state"][0].keys()


@pytest.mark.parametrize("peer", ["bnb-adam8", "bnb-lion8", "bnb-sgd8", "ao-adamw8"])
def test_a_checkpoint_from_before_the_first_step_loads(peer):
    old = trained(peer, steps=0)
    assert next_steps(old, switched(peer, old), 1) < 1e-3


@pytest.mark.parametrize(("peer", "flag"), [("bnb-sgd32", "nesterov"), ("bnb-adamw32", "amsgrad")])
def test_a_flag_that_had_no_effect_there_has_none_after_the_switch(peer, flag):
    old = trained(peer)
    assert next_steps(old, switched(peer, old, **PEERS[peer][2], **{flag: True}), 1) < 1e-3


def test_bf16_weights_keep_the_precision_of_their_state():
    old = trained("bnb-adamw32", clones(weights(), BF16))
    new = switched("bnb-adamw32", old, state_bits=32)
    assert_identical(new.state[all_params(new)[0]]["exp_avg"], decoded(old, all_params(old)[0], 1))


@pytest.mark.parametrize("peer", ["bnb-adamw8", "bnb-adamw32"])
def test_state_of_a_channels_last_weight_is_read_as_it_was_written(peer):
    weight = torch.randn(16, 32, 3, 3).contiguous(memory_format=torch.channels_last)
    old = trained(peer, [Parameter(weight)])
    with pytest.warns(UserWarning, match="not contiguous.*on a CPU"):
        new = switched(peer, old)
    assert next_steps(old, new, 1) < 1e-3


def test_on_a_gpu_such_state_is_read_in_the_order_of_its_memory():
    saved = torch.arange(6).view(3, 2).t()
    with pytest.warns(UserWarning, match="on a GPU"):
        seen = _as_their_kernel_saw_it(saved, torch.empty(2, 3, device="meta"))
    assert seen.tolist() == [[0, 1, 2], [3, 4, 5]]


class LargestFloats(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and result.itemsize > 1 and not op.is_view:
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("peer", QUANTISED_ADAMS)
def test_no_more_than_a_chunk_is_ever_decoded(peer):
    old = trained(peer, weights([(3, CHUNK)]), steps=1)
    new, saved = surestep.AdamW(all_params(old), state_bits=4), old.state_dict()
    with LargestFloats() as mode:
        new.load_state_dict(saved)
    assert mode.largest == CHUNK


def test_neither_package_is_imported(tmp_path):
    old = trained("bnb-adamw8", weights([(64, 128)]))
    torch.save(old.state_dict(), tmp_path / "optimizer.pt")
    code = f"""
import sys, torch, surestep
optimizer = surestep.AdamW([torch.nn.Parameter(torch.zeros(64, 128))], state_bits=8)
optimizer.load_state_dict(torch.load({str(tmp_path / "optimizer.pt")!r}))
print(len(optimizer.state), sys.modules.keys() & {{"bitsandbytes", "torchao"}})
"""
    assert run_python("-c", code).strip() == "1 set()"


@pytest.mark.parametrize(
    ("theirs", "options", "ours", "reason"),
    [
        ("AdEMAMix8bit", {}, surestep.AdamW, "AdEMAMix"),
        ("LAMB", {}, surestep.AdamW, "LAMB"),
        ("LARS", {"lr": 0.1, **MOMENTUM}, surestep.SGD, "LARS"),
        ("RMSprop8bit", {}, surestep.SGD, "RMSprop"),
        ("RMSprop8bit", {}, surestep.AdamW, "one, as Lion and SGD"),
        ("Adagrad8bit", {}, surestep.Lion, "Adagrad"),
        ("AdamW8bit", {}, surestep.Lion, "surestep.AdamW"),
        ("AdamW8bit", {"eps": 0.0}, surestep.Lion, "two moments"),
        ("AdamW8bit", {}, surestep.MicroAdam, "only Adam"),
        ("Lion8bit", {}, surestep.AdamW, "one, as Lion and SGD"),
        ("Lion8bit", {}, surestep.SGD, "taken for Lion's"),
        ("SGD8bit", {"lr": 0.1, **MOMENTUM}, surestep.Lion, "taken for SGD's"),
    ],
)
def test_another_of_their_optimizers_is_refused_with_the_reason(theirs, options, ours, reason):
    old, new = getattr(bnb.optim, theirs)(weights(), **options), ours(weights())
    train(old, new)
    with refused(new, ValueError, f"nothing was changed.*{reason}"):
        new.load_state_dict(old.state_dict())


@pytest.mark.parametrize(("key", "reason"), [("max1", "block_wise"), ("gnorm_vec", "percentile")])
def test_a_removed_feature_of_bitsandbytes_is_refused_by_name(key, reason):
    saved, new = trained("bnb-adamw8").state_dict(), surestep.AdamW(weights())
    saved["state"][0][NEST][key] = torch.ones(1)
    with refused(new, ValueError, reason):
        new.load_state_dict(saved)


@pytest.mark.parametrize("peer", QUANTISED_ADAMS)
def test_another_models_checkpoint_is_refused(peer):
    new = surestep.AdamW(weights([(128, 64)]))
    with refused(new, ValueError, r"has shape \(64, 128\), where \(128, 64\)"):
        new.load_state_dict(trained(peer, weights([(64, 128)])).state_dict())


@pytest.mark.parametrize("peer", QUANTISED_ADAMS)
def test_a_switched_run_then_resumes_bit_for_bit(peer):
    unbroken = switched(peer, trained(peer), state_bits=8)
    resumed = switched(peer, unbroken, state_bits=8)
    train(unbroken, resumed)
    assert_identical(snapshot(resumed), snapshot(unbroken))
