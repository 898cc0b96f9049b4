"""The host side of a launch, with a recorder in place of the GPUs."""

from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import Parameter

import surestep
from surestep import backends
from surestep.backends import devices
from surestep.backends.contract import Hyper, Span
from tests.backward.test_in_backward import past_the_trial
from tests.support import FP32, INTERPRETER, TARGETS, refused, set_gradients, train, variant

if INTERPRETER not in TARGETS:
    pytest.skip("needs Triton's interpreter", allow_module_level=True)

from surestep.backends.triton import kernel, port, source

VARIANT = variant(FP32, 32)
ADDRESSES = np.arange(12, dtype=np.int64).reshape(2, 6) * 4096


class Gpus:
    """Stands in for torch.cuda and for the kernels, so that the real port and launch can run."""

    def __init__(self, monkeypatch):
        self.current, self.capturing = torch.device("cuda:0"), False
        self.streams, self.launches, self.uploads, self.retained = {}, [], [], []
        move = torch.Tensor.to
        monkeypatch.setattr(torch.cuda, "device", self.guard)
        monkeypatch.setattr(torch.cuda, "current_stream", self.stream)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: self.capturing)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: self.pin(tensor))
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, s: self.retained.append(s))
        monkeypatch.setattr(
            torch.Tensor,
            "to",
            lambda t, where, **how: self.upload(t, where, **how) if how else move(t, where),
        )
        monkeypatch.setattr(port.GpuPort, "scratch", lambda p, _: SimpleNamespace(home=p.device))
        monkeypatch.setattr(source, "entry", lambda *_, **__: self)

    @contextmanager
    def guard(self, device):
        before, self.current = self.current, device
        yield
        self.current = before

    def stream(self, device):
        return self.streams.get(device, f"default on {device}")

    def pin(self, tensor):
        assert not self.capturing
        return tensor.clone()

    def upload(self, tensor, device, non_blocking):
        assert non_blocking
        self.uploads.append(copy := tensor.clone())
        copy.home, copy.stream = device, self.stream(self.current)
        return copy

    def __getitem__(self, grid):
        def launch(*tables, **_):
            self.launches.append((self.current, self.stream(self.current), grid, tables))

        return launch


@pytest.fixture
def gpus(monkeypatch):
    return Gpus(monkeypatch)


def bound(index, lengths=(5000, 3)):
    spans = [Span(length, 0, 0, 0, True) for length in lengths]
    return kernel.Kernel(VARIANT, port.GpuPort(torch.device("cuda", index))).bind(spans)


def hyper(uploads=None, lr=0.1):
    return Hyper(np.full((1, 7), lr), {}, uploads)


def test_the_guard_the_stream_and_the_tables_follow_the_device(gpus):
    gpus.streams[torch.device("cuda:1")] = "side"
    for index, stream in ((1, "side"), (0, "default on cuda:0"), (2, "default on cuda:2")):
        bound(index)(ADDRESSES, hyper())
        device = torch.device("cuda", index)
        prologue, update = gpus.launches[-2:]
        assert (prologue[:3], update[:3]) == ((device, stream, (2,)), (device, stream, (4,)))
        assert {table.home for table in prologue[3] + update[3]} == {device}
        assert {table.stream for table in gpus.uploads[-4:]} == {stream}
        assert gpus.current == torch.device("cuda:0")


def test_a_capture_on_its_own_stream_reuses_the_table_of_hyperparameters(gpus):
    launch, uploads = bound(0), {}
    launch(ADDRESSES, hyper(uploads))
    gpus.capturing, gpus.streams[torch.device("cuda:0")] = True, "capture"
    launch(ADDRESSES, hyper(uploads))
    assert len(gpus.uploads) == 4


def test_an_eps_that_fp32_holds_only_as_a_subnormal_is_raised():
    param = Parameter(torch.ones(64))
    param.grad = torch.zeros(64)
    surestep.Adam([param], eps=1e-44, state_bits=16, backend="triton").step()
    assert (param == 1).all()


def test_tables_are_reused_while_valid_and_never_overwritten(gpus):
    launch, addresses, uploads = bound(1), ADDRESSES.copy(), {}
    launch(addresses, hyper(uploads))
    launch(addresses, hyper(uploads))
    assert len(gpus.uploads) == 4
    addresses[0, 1] += 16
    launch(addresses, hyper(uploads, 0.2))
    assert len(gpus.uploads) == 6
    assert gpus.launches[1][3][2].tolist() == ADDRESSES.tolist()
    assert gpus.launches[-1][3][2].tolist() == addresses.tolist()


def test_tables_stay_alive_for_another_stream_which_gets_hyperparameters_of_its_own(gpus):
    launch, values = bound(1), hyper()
    launch(ADDRESSES, values)
    gpus.streams[torch.device("cuda:1")] = "side"
    launch(ADDRESSES, values)
    assert gpus.retained == ["side"] * 3
    assert gpus.launches[-2][3][2].stream == "side"


def test_what_a_capture_uploads_is_not_reused_by_an_ordinary_step(gpus):
    launch, values = bound(0), hyper()
    launch(ADDRESSES, values)
    for gpus.capturing in (True, False):
        launch(ADDRESSES + 16, values)
    assert len(gpus.uploads) == 6


def test_tiles_cover_more_than_2_to_the_31_elements(gpus):
    bound(0, (2**32 + 1, 1))(ADDRESSES, hyper())
    _, _, grid, (tiles, spans, *_) = gpus.launches[-1]
    assert grid == (2**21 + 2,)
    assert (tiles[-2:].tolist(), spans[:, -1].tolist()) == ([0, 1], [0, 2**21 + 1])


def test_the_kernel_uses_64_bit_offsets():
    # The last tile of a span of 2^32 elements, whose addresses are set back by as much.
    tensors = [*torch.ones(3, 5), torch.zeros(()), torch.zeros(5), torch.zeros(5)]
    addresses = np.array([[t.data_ptr() - 4 * 2**32 * t.dim() for t in tensors]], np.int64)
    launch = kernel.load(VARIANT, torch.device("cpu")).bind([Span(2**32 + 5, 0, 0, 0, True)])
    tables = launch._tables
    tables.tiles, tables._spans[0, -1] = tables.tiles[:1], -(2**21)
    launch(addresses, Hyper(np.array([[1, 1, 0.25, 0.9, 0.999, 0, 0]]), {}))
    torch.testing.assert_close(tensors[0], torch.full((5,), 0.75))


@pytest.mark.parametrize("dtype", [FP32, torch.float64, torch.bfloat16, torch.float16])
def test_a_tensor_lr_is_read_in_the_kernel(dtype, monkeypatch):
    tensors = [*torch.ones(3, 5), torch.zeros(()), torch.zeros(5), torch.zeros(5)]
    launch = kernel.load(VARIANT, torch.device("cpu")).bind([Span(5, 0, 0, 0, True)])
    table = Hyper(
        np.array([[1, 1, 0, 0.9, 0.999, 0, 0]]), {(0, 2): torch.tensor(0.25, dtype=dtype)}
    )
    with monkeypatch.context() as patch:
        patch.delattr(Hyper, "on_host")
        launch(np.array([[t.data_ptr() for t in tensors]], np.int64), table)
    torch.testing.assert_close(tensors[0], torch.full((5,), 0.75))


@pytest.fixture
def recorded(monkeypatch):
    """Return a list of the launches and uploads. No kernel is run."""
    events = []

    def launch(_, function, programs, *tables, **options):
        events.append((function.fn.__name__.split("_")[1], programs))

    def upload(_, table):
        events.append(("upload", table.ndim))
        return torch.empty(0)

    monkeypatch.setattr(port.InterpreterPort, "launch", launch)
    monkeypatch.setattr(port.InterpreterPort, "upload", upload)
    monkeypatch.setattr(kernel, "load", lambda kind, cpu: kernel.Kernel(kind, port.port_of(cpu)))
    monkeypatch.setattr(backends, "choose", cache(backends.choose.__wrapped__))
    return events


def test_many_tensors_and_groups_take_one_launch_for_each_dtype(recorded):
    params = [Parameter(torch.ones(5, dtype=d)) for d in [FP32, torch.bfloat16] * 3]
    train(surestep.Adam([{"params": [p]} for p in params], backend="triton"), steps=1)
    launches = [event for event in recorded if event[0] != "upload"]
    assert launches == [("prologue", 3), ("update", 3)] * 2


@pytest.mark.parametrize("shape", [(8, 1024), (16, 4096)])
def test_stepping_300_tensors_in_backward_takes_few_launches_and_sends_the_lr_once(recorded, shape):
    params = [Parameter(torch.ones(shape)) for _ in range(300)]
    optimizer = surestep.AdamW(params, backend="triton")
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    past_the_trial(optimizer)
    for _ in range(3):
        recorded.clear()
        sum(param.square().sum() for param in params).backward()
        assert sum(programs for name, programs in recorded if name == "prologue") == 300
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    assert len(recorded) <= 20
    # The hyperparameters are the only table of three dimensions.
    assert recorded.count(("upload", 3)) == 1


@pytest.mark.parametrize(
    ("backend", "steps", "message"),
    [("triton", 0, "one ordinary step"), ("triton", 1, "freeze the lr"), ("portable", 1, "Only")],
)
def test_a_capture_that_would_replay_wrongly_is_refused(monkeypatch, backend, steps, message):
    optimizer = surestep.Adam([Parameter(torch.ones(5))], backend=backend)
    train(optimizer, steps=steps)
    set_gradients(optimizer, 0)
    monkeypatch.setattr(devices, "is_capturing", lambda: True)
    with refused(optimizer, RuntimeError, message):
        optimizer.step()
