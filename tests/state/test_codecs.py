import pytest
import torch

from surestep.rules.declarations import Code
from surestep.state import halves
from surestep.state.codecs import CODECS, pack_nibbles
from tests.support import assert_identical

CASES = [(8, 0), (8, 1), (4, 0), (4, 1)]
every_codec = pytest.mark.parametrize(("bits", "moment"), CASES)


def random_noise(values):
    return torch.randint(-(2**31), 2**31, values.shape).to(torch.int32)


def every_code_at_every_scale(bits, moment):
    """Return all blocks' worth of codes that an encoder can write, each with a top code."""
    if bits == 8:
        codes = torch.arange(256)
        codes = codes if moment else codes[(codes % 128 >= 8) | (codes % 128 == 0)]
        rows = torch.cat([codes, codes[:64]])[:256].view(8, 32)
        rows = torch.cat([rows, torch.full((8, 32), 255)], dim=1).to(torch.uint8)
        scales = torch.arange(240, dtype=torch.uint8)
    else:
        codes = torch.arange(16) if moment else torch.arange(-7, 8)
        rows = pack_nibbles(codes.repeat(5)[None, :64])
        scales = torch.arange((127 - 108) << 7, 255 << 7, dtype=torch.int16).view(torch.bfloat16)
    return rows.repeat(len(scales), 1), scales.repeat_interleave(len(rows))[:, None]


@every_codec
def test_every_code_and_scale_survives_the_saved_form(bits, moment):
    codec, (codes, scales) = CODECS[bits, not moment], every_code_at_every_scale(bits, moment)
    values = codec.decode(codes, scales)
    saved = halves.round_nearest(values, torch.bfloat16).float()
    assert values.isfinite().all()
    assert bits == 4 or torch.equal(saved, values)
    assert_identical(codec.encode(saved, None), (codes, scales))


@every_codec
def test_whatever_is_encoded_survives_the_saved_form(bits, moment):
    values = torch.randn(4096, 64) * torch.randn(4096, 64).mul(4).exp()
    values = (values * 2.0 ** torch.randint(-150, 90, (4096, 1))).mul(torch.rand(4096, 64) > 0.1)
    values = torch.cat([values, torch.zeros(1, 64), torch.full((1, 64), 2 - 1e-6)])
    codec, values = CODECS[bits, not moment], values.abs() if moment else values
    encoded = codec.encode(values, random_noise(values))
    saved = halves.round_nearest(codec.decode(*encoded), torch.bfloat16).float()
    assert_identical(codec.encode(saved, None), encoded)


@pytest.mark.parametrize(
    ("bits", "moment", "bias"), [(8, 0, 2e-3), (8, 1, 2e-3), (4, 0, 0.03), (4, 1, 0.11)]
)
def test_the_mean_over_the_noise_is_close_to_the_value(bits, moment, bias):
    # 4-bit v is rounded among its roots, which lifts the mean between two levels a little.
    values = torch.logspace(0, -2.4, 64)
    values = (values if moment else values * torch.tensor([1, -1]).repeat(32)).expand(2**16, 64)
    codec = CODECS[bits, not moment]
    mean = codec.decode(*codec.encode(values, random_noise(values))).double().mean(0)
    torch.testing.assert_close(mean, values[0].double(), rtol=bias, atol=0)


@pytest.mark.parametrize("bits", [8, 4])
def test_beside_an_outlier_zero_m_stays_zero_and_v_is_never_zero(bits):
    values = torch.zeros(1000, 64)
    values[:, 0] = torch.logspace(-30, 30, 1000)
    codecs = CODECS[bits, True], CODECS[bits, False]
    m, v = (codec.decode(*codec.encode(values, random_noise(values))) for codec in codecs)
    assert (m[:, 1:] == 0).all()
    assert (v > 0).all()


@every_codec
@pytest.mark.parametrize("pattern", [0x7F800000, 0x7FC00000, 0x7FFFFFFF, -1, -(2**23)])
def test_a_block_with_a_non_finite_value_decodes_to_nan(bits, moment, pattern):
    values = torch.ones(2, 64)
    values.view(torch.int32)[0, 5] = pattern
    codec = CODECS[bits, not moment]
    decoded = codec.decode(*codec.encode(values, random_noise(values)))
    assert decoded[0].isnan().all()
    torch.testing.assert_close(decoded[1], values[1])


@every_codec
def test_zero_bytes_are_a_fresh_state(bits, moment):
    codes, scales = CODECS[bits, not moment].encode(torch.ones(1, 64), None)
    assert not CODECS[bits, not moment].decode(codes.zero_(), scales.zero_()).any()


FINE = CODECS[8, Code.FINE]


def test_the_fine_codes_levels_are_a_small_float_with_subnormals():
    levels = [*range(64), *range(64, 128, 2), *range(128, 224, 4)]
    codes = torch.tensor([[*range(120), *range(128, 248)]], dtype=torch.uint8)
    values = FINE.decode(codes, torch.tensor([[131]], dtype=torch.uint8))
    assert values[0].tolist() == levels + [-level for level in levels]
    assert_identical(FINE.encode(values, random_noise(values))[0], codes)


def test_fine_values_survive_the_saved_form_and_are_never_taken_for_the_signed_code():
    values = torch.randn(4096, 64) * torch.randn(4096, 64).exp()
    values = values * 2.0 ** torch.randint(-150, 110, (4096, 1))
    decoded = FINE.decode(*(encoded := FINE.encode(values, random_noise(values))))
    assert_identical(FINE.decode(*FINE.encode(decoded.bfloat16().float(), None)), decoded)
    assert (encoded[0] & 127).max() == 119
    codes, scales = CODECS[8, Code.SIGNED].encode(values, random_noise(values))
    assert (codes & 127).amax(1)[scales[:, 0] > 0].min() >= 120


def test_the_fine_code_is_unbiased_at_every_size():
    values = (torch.logspace(0, -4, 64) * torch.tensor([1, -1]).repeat(32)).expand(2**16, 64)
    mean = FINE.decode(*FINE.encode(values, random_noise(values))).double().mean(0)
    torch.testing.assert_close(mean, values[0].double(), rtol=5e-4, atol=5e-5)
    assert 0.9 < mean[-4:].abs().sum() / values[0, -4:].abs().sum() < 1.1


@pytest.mark.parametrize("pattern", [0x7F800000, 0x7FFFFFFF, -1])
def test_a_fine_block_with_a_non_finite_value_decodes_to_nan(pattern):
    values = torch.ones(2, 64)
    values.view(torch.int32)[0, 5] = pattern
    codes, scales = FINE.encode(values, random_noise(values))
    assert FINE.decode(codes, scales).isnan().sum(1).tolist() == [64, 0]
    assert (codes & 127).max() < 120
    assert not FINE.decode(codes.zero_(), scales.zero_()).any()
