import pytest
import torch
from torch.nn import Parameter

import surestep
from surestep.cli.contenders import state_bytes
from tests.support import BF16, FP16, FP32, train


@pytest.mark.parametrize(
    ("dtype", "size", "bits", "name", "bytes_each"),
    [
        (FP32, 4096, None, "fp32", 8),
        (BF16, 4096, None, "bf16", 4),
        (FP16, 4096, None, "bf16", 4),
        (BF16, 4096, 32, "fp32", 8),
        (FP32, 64, 16, "bf16", 4),
        (FP32, 4096, 8, "8-bit", 2 + 2 / 64),
        (BF16, 4096, 4, "4-bit", 1 + 4 / 64),
        (BF16, 4095, 4, "fp32", 8),
        (torch.float64, 4096, 8, "fp64", 16),
        (torch.complex64, 4096, 8, "fp32", 16),
    ],
)
def test_it_foretells_the_format_and_the_bytes(dtype, size, bits, name, bytes_each):
    optimizer = surestep.AdamW([Parameter(torch.ones(size, dtype=dtype))], state_bits=bits)
    report = surestep.describe(optimizer)
    assert not optimizer.state
    train(optimizer, steps=1)
    [row] = report.parameters
    assert (row.format, row.backend) == (name, "llvm")
    assert report.state_bytes == state_bytes(optimizer) == 4 + size * bytes_each
    assert ("full-width" in row.note) == (bits in (8, 4) and "bit" not in name)


def test_the_text_has_each_parameter_the_reasons_and_the_totals():
    strided, frozen = Parameter(torch.ones(64, 128)[:, ::2]), Parameter(torch.ones(4), False)
    groups = [
        {"params": [strided, frozen]},
        {"params": Parameter(torch.ones(4)), "backend": "portable"},
    ]
    lines = str(surestep.describe(surestep.AdamW(groups))).splitlines()
    assert lines[1].split()[4:10] == ["64x64", "float32", "cpu", "fp32", "32,772", "llvm"]
    assert lines[1].endswith("the weight's strides need a copy through scratch")
    assert lines[2].endswith("frozen")
    assert lines[3].endswith("backend='portable' was asked for")
    assert (
        lines[-1] == "Total for AdamW: 32,808 bytes of state for 4,104 parameters, 7.99 bytes each"
    )


def test_another_optimizer_is_refused():
    with pytest.raises(TypeError, match="not SGD"):
        surestep.describe(torch.optim.SGD([Parameter(torch.ones(1))], lr=1))
