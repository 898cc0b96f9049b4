"""Weights, gradients and state of any strides, which may change at any time."""

import gc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import Parameter

import surestep
from surestep.state.coded import CodedTensor, Store
from tests.support import (
    LAYOUTS,
    SETUPS,
    TARGETS,
    Setup,
    all_params,
    assert_follows,
    assert_guards_intact,
    assert_identical,
    clones,
    combinations,
    gradient,
    laid_out,
    snapshot,
    train,
    use_small_chunks,
)


def step_with_layout(optimizer, step, kind):
    """Step on gradients in a layout, and assert that they are left as they were."""
    params = all_params(optimizer)
    grads = [laid_out(gradient(p, step, i), kind) for i, p in enumerate(params)]
    addresses = [param.data_ptr() for param in params]
    for param, grad in zip(params, grads):
        param.grad = grad
    optimizer.step()
    assert addresses == [param.data_ptr() for param in params]
    for index, (param, grad) in enumerate(zip(params, grads)):
        assert param.grad is grad
        assert torch.equal(grad, gradient(param, step, index))
        assert_guards_intact(grad)


@pytest.mark.parametrize("target", TARGETS, ids=str)
@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    shapes=st.lists(st.lists(st.integers(0, 7), max_size=4), min_size=1, max_size=3),
    kinds=st.tuples(*[st.sampled_from(LAYOUTS)] * 3),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.complex64]),
    name=st.sampled_from(["Adam", "AdamW"]),
    options=st.fixed_dictionaries(
        {"amsgrad": st.booleans(), "maximize": st.booleans(), "weight_decay": st.floats(0, 1)}
    ),
)
def test_any_shapes_strides_and_options_follow_torch(target, shapes, kinds, dtype, name, options):
    torch.manual_seed(0)
    values = [torch.randn(shape, dtype=dtype).to(target.device) for shape in shapes]
    params = [Parameter(laid_out(value, kinds[0])) for value in values]
    ours = getattr(surestep, name)(params, lr=0.1, backend=target.backend, **options)
    theirs = getattr(torch.optim, name)(clones(values), lr=0.1, foreach=False, **options)
    for step, kind in enumerate(kinds[1:]):
        step_with_layout(ours, step, kind)
    train(theirs, steps=2)
    assert_follows(ours, theirs)
    for param in params:
        assert_guards_intact(param)


@combinations(target=TARGETS, setup=SETUPS, weight=LAYOUTS, grad=LAYOUTS)
def test_strides_change_no_bit_in_any_format(case, monkeypatch):
    target, setup = case["target"], case["setup"]
    values = setup.params(target, [(9, 7, 5, 15), (3, 1, 2, 1), (1, 1, 1, 1)])
    params = [Parameter(laid_out(value.detach(), case["weight"])) for value in values]
    # Clones are dense and keep the order of the dimensions, so they take the direct route.
    dense = setup.build(clones(params), target)
    for step in range(2):
        for index, param in enumerate(all_params(dense)):
            param.grad = torch.empty_like(param).copy_(gradient(param, step, index))
        dense.step()
    use_small_chunks(monkeypatch)
    strided = setup.build(params, target)
    for step in range(2):
        step_with_layout(strided, step, case["grad"])
    assert_identical(snapshot(strided), snapshot(dense))
    for param in params:
        assert_guards_intact(param)


GRADIENTS = {
    "expanded": lambda g: g[:1].expand_as(g),
    "expanded scalar": lambda g: g[0, 0].expand_as(g),
    "zeros without memory": lambda g: torch._efficientzerotensor(
        g.shape, dtype=g.dtype, device=g.device
    ),
    "conjugate view": lambda g: g.conj(),
    "negative view": lambda g: (
        torch.complex(g.real, g.real).conj().imag if not g.is_complex() else g
    ),
}


@pytest.mark.parametrize("kind", GRADIENTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_gradients_that_are_lazy_views(target, kind, dtype):
    params = [Parameter(torch.randn(8, 9, dtype=dtype).to(target.device))]
    ours = surestep.Adam(params, lr=0.1, backend=target.backend)
    theirs = torch.optim.Adam(twins := clones(params), lr=0.1, foreach=False)
    train(ours, theirs, steps=1)
    params[0].grad = GRADIENTS[kind](gradient(params[0], 1))
    twins[0].grad = params[0].grad.clone()
    ours.step()
    theirs.step()
    assert_follows(ours, theirs)


def test_a_weight_that_is_a_conjugate_view(target):
    values = torch.randn(8, 9, dtype=torch.complex64).to(target.device)
    ours = surestep.Adam([Parameter(values.clone().conj())], lr=0.1, backend=target.backend)
    train(ours, theirs := torch.optim.Adam(clones([values.conj()]), lr=0.1, foreach=False))
    assert_follows(ours, theirs)


def test_every_length_at_any_alignment(fast_target):
    values = [torch.randn(n, device=fast_target.device) for n in [*range(200), 8191, 8193, 140_000]]
    params = [Parameter(laid_out(v, LAYOUTS[len(v) % 2])) for v in values]
    ours = surestep.AdamW(params, lr=0.1, backend=fast_target.backend)
    train(ours, theirs := torch.optim.AdamW(clones(values), lr=0.1, foreach=False), steps=2)
    assert_follows(ours, theirs)
    for param in params:
        assert_guards_intact(param)


@pytest.mark.parametrize("kind", ["dense", "misaligned"])
def test_nothing_is_written_around_any_state_tensor(setup, target, kind):
    guarded, plain = (setup.build(setup.params(target), target) for _ in range(2))
    train(guarded, plain, steps=1)
    views = []
    for entry in guarded.state.values():
        for key, value in entry.items():
            if isinstance(value, CodedTensor):
                # Bytes that hold bf16 scales cannot start at an odd address.
                views.append(laid_out(value.packed, kind if value.encoding.bits == 8 else "dense"))
                entry[key] = CodedTensor(Store(value.encoding, views[-1]))
            else:
                entry[key] = laid_out(value, kind)
                views.append(entry[key])
    train(guarded, plain, steps=1)
    assert_identical(snapshot(guarded), snapshot(plain))
    expected = [value for entry in plain.state.values() for value in entry.values()]
    assert_identical(views, [getattr(value, "packed", value) for value in expected])
    for view in views:
        assert_guards_intact(view)


def swap_state(optimizer, change):
    for entry in optimizer.state.values():
        entry.update({key: change(value) for key, value in entry.items()})


def swap_parameters(optimizer):
    old = all_params(optimizer)
    optimizer.param_groups[0]["params"] = new = clones(old)
    for before, after in zip(old, new):
        optimizer.state[after] = optimizer.state.pop(before)


def swap_data(tensors):
    for tensor in tensors:
        tensor.data = tensor.data.clone()


SWAPS = {
    "weight data": lambda o: swap_data(all_params(o)),
    "state data": lambda o: swap_data(v for entry in o.state.values() for v in entry.values()),
    "state tensors": lambda o: swap_state(o, torch.clone),
    "strided state": lambda o: swap_state(o, lambda value: laid_out(value, "every_second")),
    "transposed state": lambda o: swap_state(o, lambda value: laid_out(value, "transposed")),
    "int counters": lambda o: swap_state(o, lambda value: value if value.dim() else int(value)),
    "one counter": lambda o: swap_state(o, lambda v, one=torch.tensor(2.0): v if v.dim() else one),  # noqa: B008
    "state order": lambda o: o.state.update({(p := all_params(o)[0]): o.state.pop(p)}),
    "parameters": swap_parameters,
}


@pytest.mark.parametrize("swap", SWAPS)
def test_swapped_tensors_are_noticed(setup, fast_target, swap):
    swapped, plain = (setup.build(setup.params(fast_target), fast_target) for _ in range(2))
    train(swapped, plain, steps=2)
    SWAPS[swap](swapped)
    train(swapped, plain, steps=2, start=2)
    assert_identical(snapshot(swapped), snapshot(plain))


@pytest.mark.parametrize("bits", [32, 8, 4])
def test_a_change_of_memory_order_re_encodes_the_state(bits):
    setup = Setup("", surestep.AdamW, options={"state_bits": bits})
    changed = setup.build(params := setup.params(shapes=[(67, 65)]))
    train(changed)
    loaded = setup.build([Parameter(laid_out(params[0].detach(), "transposed"))])
    loaded.load_state_dict(changed.state_dict())
    params[0].data = laid_out(params[0].detach(), "transposed")
    train(changed, loaded)
    assert_identical(snapshot(changed), snapshot(loaded))


def test_micro_adam_keeps_its_order_when_the_weight_changes_its_own():
    setup = SETUPS[-1]
    changed, plain = setup.build(params := setup.params()), setup.build(setup.params())
    train(changed, plain)
    params[0].data = laid_out(params[0].detach(), "transposed")
    train(changed, plain)
    assert_identical(snapshot(changed), snapshot(plain))


def test_parameters_that_share_memory_are_updated_in_turn(target):
    def build(module, **options):
        buffer = torch.linspace(-1, 1, 600, device=target.device)
        views = [buffer[:400], buffer[200:], buffer[::2], buffer[1::2]]
        return module.AdamW(list(map(Parameter, views)), lr=0.1, weight_decay=0.5, **options)

    ours, theirs = build(surestep, backend=target.backend), build(torch.optim, foreach=False)
    train(ours, theirs)
    assert_follows(ours, theirs)


def test_autograd_sees_the_write(setup, target):
    optimizer = setup.build(params := setup.params(target, [(5,)]), target)
    loss = (params[0] * params[0]).sum()
    train(optimizer, steps=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_plan_keeps_no_tensor_alive(setup):
    optimizer = setup.build(params := setup.params())
    train(optimizer)
    references = list(map(weakref.ref, [params[0].grad, *optimizer.state[params[0]].values()]))
    optimizer.zero_grad()
    optimizer.state.clear()
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)
