"""Compressed state, in the hands of code that was written for torch's."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch.nn import Parameter

import surestep
from surestep.cli.contenders import state_bytes
from tests.support import (
    KINDS,
    all_params,
    assert_identical,
    laid_out,
    refused,
    snapshot,
    train,
)

SHAPE = (67, 65)


@pytest.fixture(params=[8, 4])
def bits(request):
    return request.param


@pytest.fixture(params=["dense", "transposed"])
def trained(request, bits):
    """Return an optimizer, and the entry of its one parameter."""
    param = Parameter(laid_out(torch.randn(SHAPE), request.param))
    train(optimizer := surestep.AdamW([param], state_bits=bits))
    return optimizer, optimizer.state[param]


def one_step(bits, target, gradient, **options):
    param = Parameter(torch.zeros(64, 64, device=target.device))
    optimizer = surestep.Adam([param], state_bits=bits, backend=target.backend, **options)
    param.grad = torch.zeros_like(param) + gradient
    optimizer.step()
    return optimizer, param, optimizer.state[param]


def test_the_norm_of_a_moment_is_that_of_its_values(bits, target):
    _, _, state = one_step(bits, target, 0.5)
    assert state["exp_avg"].float().norm().item() == pytest.approx(3.2, rel=0.01)
    assert state["exp_avg_sq"].mean().item() == pytest.approx(0.25e-3, rel=0.01)


def test_a_row_that_is_set_to_zero_is_zero_and_stays_still(bits, target):
    optimizer, param, state = one_step(bits, target, 0.5)
    state["exp_avg"][5] = 0
    assert (state["exp_avg"] == 0).all(1).nonzero().tolist() == [[5]]
    before, param.grad = param.detach().clone(), torch.zeros_like(param)
    optimizer.step()
    assert (param == before).all(1).nonzero().tolist() == [[5]]


@pytest.mark.parametrize(
    "reset", [torch.Tensor.zero_, lambda x: x.mul_(0), lambda x: x.data.fill_(0)]
)
def test_zeroed_state_forgets_a_huge_gradient(bits, target, reset):
    optimizer, param, state = one_step(bits, target, 1000.0, lr=1.0)
    for value in state.values():
        reset(value)
    before, param.grad = param.detach().clone(), torch.ones_like(param)
    optimizer.step()
    torch.testing.assert_close(param - before, -torch.ones_like(param))


def test_pruning_by_magnitude_keeps_both_signs(bits, target):
    _, _, state = one_step(bits, target, torch.randn(64, 64, device=target.device))
    m = state["exp_avg"]
    m.view(-1)[m.abs().flatten().argsort()[:-410]] = 0
    assert [(m > 0).sum().item(), (m < 0).sum().item()] == pytest.approx([205, 205], abs=45)


READS = {
    "norm": lambda x: x.norm(),
    "detached": lambda x: x.detach().cpu().abs().max(),
    "data": lambda x: x.data.sum(1),
    "row": lambda x: x[40] * 2,
    "element": lambda x: torch.tensor([x[66, 64].item(), float(f"{x[1, 2]:.3e}")]),
    "slices": lambda x: x[3:60:7, 10:].t() + 0,
    "empty slice": lambda x: x[5:5] + 0,
    "reshape": lambda x: x.reshape(-1).sort().values,
    "split": lambda x: torch.cat(x.split(9)[::-1]),
    "rows": lambda x: torch.stack(list(x)),
    "expand": lambda x: x[None].expand(2, -1, -1).sum(0),
    "mask": lambda x: x[x > 0],
    "as a source": lambda x: torch.ones(SHAPE).addcdiv_(x, x.abs() + 1),
    "foreach": lambda x: torch._foreach_norm([x, x])[1],
    "matmul": lambda x: x @ x.t(),
    "cast": lambda x: x.to(torch.bfloat16),
    "bits": lambda x: x.view(torch.int32) + 0,
    "like": torch.ones_like,
    "new": lambda x: x.new_zeros(3),
    "numpy": lambda x: torch.tensor(np.asarray(x) + x.detach().numpy()),
    "list": lambda x: torch.tensor(x.tolist()),
    "pickled view": lambda x: pickle.loads(pickle.dumps(x[2:])),
    "copied view": lambda x: copy.deepcopy(x[2:]),
    "inference": torch.inference_mode()(
        lambda x: x.flatten()[7:].to(torch.float32).contiguous() + 0
    ),
}


def test_a_read_gives_what_a_plain_tensor_would_and_leaves_no_decoded_copy(trained):
    optimizer, state = trained
    before, size = snapshot(optimizer), state_bytes(optimizer)
    for key in ("exp_avg", "exp_avg_sq"):
        plain = state[key].clone()
        assert (type(plain), plain.stride()) == (torch.Tensor, all_params(optimizer)[0].stride())
        torch.testing.assert_close(
            plain, optimizer.state_dict()["state"][0][key].float(), rtol=2**-8, atol=0
        )
        for name, read in READS.items():
            torch.testing.assert_close({name: read(state[key])}, {name: read(plain)})
        assert repr(state[key]).startswith(repr(plain))
    assert state_bytes(optimizer) == size
    assert_identical(snapshot(optimizer), before)


def set_item(x, where, value):
    x[where] = value


def set_data(x):
    x.data = x.data.flip(0)


EDITS = {
    "row": lambda x: set_item(x, 5, 0),
    "column": lambda x: set_item(x, (slice(None), 7), x[:, 8]),
    "mask": lambda x: set_item(x, x.abs() < x.abs().median(), 0),
    "indices": lambda x: set_item(x, torch.tensor([1, 60]), torch.rand(2, 65) / 100),
    "view": lambda x: x.t()[3:9].mul_(2).add_(0.001),
    "data": lambda x: x.data[2].zero_(),
    "unsafe view": lambda x: x.unsafe_chunk(2)[1].zero_(),
    "all": lambda x: x.data.zero_(),
    "set data": set_data,
    "copy": lambda x: x.copy_(x.roll(1, 0)),
    "out": lambda x: torch.mul(x, 3, out=x),
    "foreach": lambda x: torch._foreach_mul_([x], 0.5),
    "index_fill": lambda x: x.index_fill_(1, torch.tensor([3]), 0),
    "init": lambda x: torch.nn.init.uniform_(x, 0, 0.1),
    "inference": torch.inference_mode()(lambda x: x[4].mul_(3)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_acts_as_on_a_plain_tensor_and_the_next_step_compresses_it(trained, edit):
    optimizer, state = trained
    twin, size = copy.deepcopy(optimizer), state_bytes(optimizer)
    [replaced] = twin.state.values()
    for key in ("exp_avg", "exp_avg_sq"):
        replaced[key] = replaced[key].clone()
        for value in (state[key], replaced[key]):
            torch.manual_seed(1)
            EDITS[edit](value)
        assert_identical(state[key], replaced[key])
        assert state[key].mul_(1) is state[key]
    train(optimizer, twin, start=3)
    assert_identical(snapshot(optimizer), snapshot(twin))
    assert state_bytes(optimizer) == state_bytes(twin) == size


def test_a_view_stays_live_from_step_to_step(trained):
    optimizer, state = trained
    row = state["exp_avg"][5]
    for step in (3, 4):
        train(optimizer, steps=1, start=step)
        assert_identical(row, state["exp_avg"].clone()[5])
        row.zero_()
        assert not state["exp_avg"][5].any()


def test_an_edit_changes_no_other_block_and_reaches_checkpoints_and_copies(bits):
    optimizer = surestep.AdamW([param := Parameter(torch.randn(64, 64))], state_bits=bits)
    train(optimizer)
    m = optimizer.state[param]["exp_avg"]
    expected = m.clone()
    m[5] = expected[5] = 0
    copies = [copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    copies.append(surestep.AdamW([Parameter(param.detach().clone())], state_bits=bits))
    copies[-1].load_state_dict(optimizer.state_dict())
    assert_identical(m, expected)
    train(optimizer, *copies, start=3)
    assert_identical(list(map(snapshot, copies)), [snapshot(optimizer)] * 3)


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("through_data", [False, True])
def test_a_parameter_is_pruned_and_regrown_with_its_state(kind, bits, through_data):
    options = {"lr": 0.01, **kind.stateful}
    ours = kind.optimizer([Parameter(torch.zeros(80, 64))], state_bits=bits, **options)
    theirs = kind.plain([Parameter(torch.zeros(80, 64))], **options)
    train(ours, steps=2)
    # The reference goes on from the same values, so any difference comes from the surgery.
    theirs.load_state_dict(copy.deepcopy(ours.state_dict()))
    for optimizer in (ours, theirs):
        [(old, state)] = optimizer.state.items()
        for key in state.keys() - {"step"}:
            values = torch.cat([state[key][10:], torch.zeros_like(state[key][:30])])
            if through_data:
                state[key].data = values
            else:
                state[key] = values
        new = optimizer.param_groups[0]["params"][0] = Parameter(torch.zeros(100, 64))
        optimizer.state[new] = optimizer.state.pop(old)
    train(ours, theirs, steps=1, start=2)
    [actual], [expected] = all_params(ours), all_params(theirs)
    # At 4 bits the reference got bf16 values, and Adam limits a few of its first moments.
    differs = (actual - expected).abs() > {8: 1e-6, 4: 0.02}[bits] * expected.abs().max()
    assert differs.float().mean() <= {8: 0, 4: 0.005}[bits]
    assert state_bytes(ours) == surestep.describe(ours).state_bytes


def test_metadata_is_that_of_a_floating_tensor_and_decodes_nothing(trained, monkeypatch):
    optimizer, state = trained
    monkeypatch.delattr(type(state["exp_avg"].encoding), "decode")
    for value in (state["exp_avg"], state["exp_avg"].data, state["exp_avg_sq"].to("cpu").float()):
        assert (value.shape, value.dtype, value.device.type) == (SHAPE, torch.float32, "cpu")
        assert (value.numel(), value.is_floating_point(), len(value)) == (67 * 65, True, 67)
        assert torch.zeros_like(value).shape == SHAPE
    state["exp_avg"].zero_()
    assert state.keys() == {"step", "exp_avg", "exp_avg_sq"}
    assert state_bytes(optimizer) == surestep.describe(optimizer).state_bytes


@pytest.mark.parametrize("through_data", [False, True])
def test_moving_to_another_device_and_back_moves_the_codes(trained, fast_target, through_data):
    optimizer, state = trained
    unmoved, size = copy.deepcopy(optimizer), state_bytes(optimizer)
    assert state["exp_avg"].to("meta").packed.is_meta
    for device in (fast_target.device, "cpu"):
        for key, value in state.items():
            if through_data:
                value.data = value.data.to(device, copy=True)
            else:
                state[key] = value.to(device, non_blocking=False, copy=True)
        assert state_bytes(optimizer) == size
    train(optimizer, unmoved, start=3)
    assert_identical(snapshot(optimizer), snapshot(unmoved))


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.resize_(3),
        lambda x: x.t_(),
        lambda x: x.unsqueeze_(0),
        lambda x: x.set_(torch.ones(3)),
        lambda x: x.data_ptr(),
        lambda x: torch.from_dlpack(x),
        lambda x: torch.add(torch.ones(3), 1, out=x),
        lambda x: setattr(x, "data", torch.ones(SHAPE, dtype=torch.uint8)),
        lambda x: x.numpy().fill(0),
        lambda x: torch.Tensor.apply_(x, abs),
        lambda x: torch.utils.dlpack.to_dlpack(x),
        lambda x: setattr(other := torch.zeros(SHAPE), "data", x) or other.sum(),
    ],
)
def test_what_cannot_be_supported_raises_and_changes_nothing(trained, use):
    optimizer, state = trained
    before = state["exp_avg"].clone()
    messages = r"Use its \.clone|read-only|Cannot access data pointer|incompatible tensor type"
    with pytest.raises((RuntimeError, ValueError), match=messages):
        use(state["exp_avg"])
    assert_identical(state["exp_avg"], before)
    train(optimizer)


def test_a_negative_second_moment_is_refused(trained):
    optimizer, state = trained
    state["exp_avg_sq"][0, 0] = -1
    with refused(optimizer, ValueError, "'exp_avg_sq' has negative values"):
        optimizer.step()


def test_one_slot_put_under_two_keys_or_under_another_is_converted(trained):
    optimizer, state = trained
    twin = copy.deepcopy(optimizer)
    [other] = twin.state.values()
    state["exp_avg"], other["exp_avg"] = state["exp_avg_sq"], other["exp_avg_sq"].bfloat16()
    train(optimizer, twin)
    assert_identical(snapshot(optimizer), snapshot(twin))


def test_a_compiled_function_reads_and_edits_it(trained):
    _, state = trained

    @torch.compile(backend="aot_eager")
    def reset_row(x):
        norm = x.norm()
        x[5] = 0
        return norm + x.mul_(2).sum()

    torch.compiler.reset()
    plain = state["exp_avg"].clone()
    torch.testing.assert_close(reset_row(state["exp_avg"]), reset_row(plain))
    assert_identical(state["exp_avg"], plain)


def test_the_live_state_can_be_saved_with_torch_save(trained):
    _, state = trained
    torch.save(state, file := io.BytesIO())
    assert file.tell() < 3 * 67 * 65 + 2000
    file.seek(0)
    assert_identical(torch.load(file, weights_only=torch.__version__ >= "2.4"), state)


def test_apply_edits_the_state(trained):
    _, state = trained
    expected = state["exp_avg"].abs()
    assert_identical(state["exp_avg"].cpu().apply_(abs).clone(), expected)


def scale_in_place(state, key, factor):
    state[key].mul_(factor)


def scale_by_replacing(state, key, factor):
    state[key] = state[key] * factor


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("scale", [scale_in_place, scale_by_replacing])
@pytest.mark.parametrize("factor", [0.98, 0.999])
def test_a_small_edit_at_every_step_adds_up_and_resumes(bits, scale, factor):
    # With these betas a step leaves the momentum as it is.
    optimizer, resumed = (
        surestep.Lion([Parameter(torch.zeros(128, 64))], betas=(0.9, 0), state_bits=bits)
        for _ in range(2)
    )
    train(optimizer, steps=1)
    optimizer.param_groups[0]["betas"] = (0.9, 1.0)
    [state] = optimizer.state.values()
    first = state["exp_avg"].clone()
    for _ in range(30):
        scale(state, "exp_avg", factor)
        resumed.load_state_dict(optimizer.state_dict())
        train(optimizer, resumed, steps=1)
    share = (state["exp_avg"] * first).sum() / first.square().sum()
    assert 1 - share.item() == pytest.approx(1 - factor**30, rel=0.2)
    assert_identical(resumed.state_dict()["state"], optimizer.state_dict()["state"])
