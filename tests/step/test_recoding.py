"""Saving and loading with the kernels' codecs gives what torch ops give."""

import math

import pytest
import torch

import surestep
from surestep.state import codecs
from surestep.state.coded import CodedTensor
from surestep.state.encoding import Converter, Encoding
from surestep.state.layout import Layout
from surestep.step import recoding
from surestep.step.recoding import KernelConverter
from tests.support import (
    BF16,
    FP16,
    FP32,
    KERNEL_TARGETS,
    LLVM,
    Setup,
    assert_guards_intact,
    assert_identical,
    laid_out,
    snapshot,
    through_a_file,
    train,
)

CODECS = pytest.mark.parametrize(("bits", "signed"), list(codecs.CODECS))


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(recoding, "SMALLEST", 1)
    monkeypatch.setattr(recoding, "_CHUNK", 2048 + 64)


def awkward_values(signed, dtype=FP32):
    """Blocks from the smallest floats to the largest, with zeros, overflows and a partial one."""
    scales = torch.logspace(-42, 36, 67, dtype=torch.float64)[:, None]
    values = (torch.randn(67, 64) * torch.randn(67, 64).mul(2).exp().clamp(max=20) * scales).float()
    values[10], values[11, ::2], values[12, 5], values[13, 7] = 0, -0.0, math.inf, math.nan
    values = values.view(-1)[: 65 * 65].view(65, 65)
    return (values if signed else values.abs()).to(dtype)


@CODECS
@pytest.mark.parametrize("target", KERNEL_TARGETS, ids=str)
def test_kernels_convert_as_torch_ops_do(target, bits, signed):
    values, kernels = awkward_values(signed, BF16), KernelConverter(target.backend)
    encoding, device = Encoding(bits, signed, Layout.of(values)), torch.device(target.device)
    expected = CodedTensor.of(values, encoding, torch.device("cpu"))
    saved = expected.as_bfloat16(values.device)
    actual = CodedTensor.of(values, encoding, device, kernels)
    # At 4 bits a value exactly between two levels may go either way.
    differ = ~actual.cpu().clone().isclose(expected.clone(), rtol=0, atol=0, equal_nan=True)
    assert differ.sum() <= (bits == 4) * 4

    moved = expected.to(device, copy=True)
    assert_identical(moved.as_bfloat16(values.device, kernels), saved)
    assert_identical(moved.packed, expected.packed)
    assert_identical(CodedTensor.of(saved, encoding, device, kernels).clone(), expected.clone())


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32, torch.float64], ids=str)
@pytest.mark.parametrize("layout", ["misaligned", "transposed", "every_second", "negated"])
def test_any_source_is_encoded_and_left_alone(layout, dtype):
    values = awkward_values(True, dtype)
    source = (
        laid_out(-values, "dense")._neg_view() if layout == "negated" else laid_out(values, layout)
    )
    encoding = Encoding(8, True, Layout.of(values))
    actual = CodedTensor.of(source, encoding, values.device, KernelConverter("llvm"))
    assert_identical(actual.clone(), CodedTensor.of(values, encoding, values.device).clone())
    assert_identical(source, values)
    assert_guards_intact(source._neg_view() if source.is_neg() else source)


@pytest.mark.parametrize("bits", [8, 4])
def test_checkpoints_use_the_kernels_and_resume_bit_for_bit(bits, monkeypatch):
    setup = Setup("", surestep.AdamW, BF16, {"state_bits": bits})
    saved, loaded = setup.build(setup.params()), setup.build(setup.params())
    train(saved)
    for name in ("encode", "decode"):
        monkeypatch.setattr(Converter, name, None)
    loaded.load_state_dict(through_a_file(saved.state_dict()))
    for ours, theirs in zip(snapshot(loaded), snapshot(saved)):
        assert_identical(ours | {"weight": 0}, theirs | {"weight": 0})


def test_state_whose_storage_was_freed_never_reaches_a_kernel():
    setup = Setup("", surestep.AdamW, BF16, {"state_bits": 8})
    optimizer = setup.build(params := setup.params(), LLVM)
    train(optimizer)
    optimizer.state[params[0]]["exp_avg"].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        optimizer.state_dict()
