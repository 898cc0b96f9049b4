"""How far a kernel may be from the portable backend, after one step from identical state."""

import torch

from surestep.state.codecs import unpack_nibbles
from surestep.state.coded import stored_tensors
from tests.support import BF16, KINDS

SIGNED = {slot.key for kind in KINDS for slot in kind.optimizer._rule_type.state if slot.signed}


def _assert_nearly_equal(key, actual, expected, nibbles, scale):
    """Floats may differ by a few roundings, and 0.1% of codes or 16-bit values by one place."""
    actual, expected = actual.cpu(), expected.cpu()
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), key
    if torch.equal(actual, expected):
        return
    if expected.element_size() >= 4:
        bound = 4 * torch.finfo(expected.dtype).eps
        torch.testing.assert_close({key: actual}, {key: expected}, rtol=bound, atol=bound * scale)
        return
    if key in SIGNED and expected.dtype == BF16:
        # Where the two terms cancel, the fp32 rounding error is many places of the result.
        actual = actual.where((actual.float() - expected.float()).abs() > 2**-21 * scale, expected)
    if key in SIGNED and expected.dtype == torch.uint8 and not nibbles:
        # There the sign of a zero can differ too. Both codes stand for the same value.
        actual, expected = (codes.masked_fill(codes == 0x80, 0) for codes in (actual, expected))
    if nibbles:
        actual, expected, modulus = unpack_nibbles(actual), unpack_nibbles(expected), 16
    else:
        integer = torch.int16 if expected.element_size() == 2 else torch.uint8
        actual, expected = actual.view(integer).int(), expected.view(integer).int()
        modulus = 2 ** (8 * integer.itemsize)
    distance = torch.minimum((actual - expected) % modulus, (expected - actual) % modulus)
    assert distance.max() <= 1, key
    # A residual's last place is as little as 32 fp32 roundings, so more of those differ.
    allowed = 0.03 if key == "weight_residual" else 0.001
    assert distance.sum() <= max(1, allowed * distance.numel()), key


def assert_agrees(ours, param, portable, twin, state_bits):
    """Compare a weight and its state. The weight must be well away from zero."""
    _assert_nearly_equal("weight", param.detach(), twin.detach(), False, 0)
    assert ours.state[param].keys() == portable.state[twin].keys()
    actual = stored_tensors(ours.state[param])
    for key, expected in stored_tensors(portable.state[twin]).items():
        nibbles = expected.dtype == torch.uint8 and state_bits != 8
        _assert_nearly_equal(key, actual[key], expected, nibbles, 1)
