import torch

from surestep.state import noise


def sample(steps, blocks):
    key = torch.tensor(noise.parameter_key(0, 0), dtype=torch.int32)
    step, block = torch.arange(1, steps + 1).int()[:, None], torch.arange(blocks).int()
    return noise.block_noise(key, step, block).flatten(1)


def test_the_noise_is_fixed_so_that_runs_repeat_across_releases():
    def mix(x):
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            x = (x % 2**32 ^ x % 2**32 >> shift) * factor % 2**32
        return x

    key = noise.parameter_key(0, 0)
    expected = mix(mix(key + 3 * 0x9E3779B9) + 2 * 0x9E3779B9) ^ (5 * 0x9E376A09 % 2**32)
    assert sample(3, 3)[2, 2 * 64 + 5].item() % 2**32 == expected
    assert key == 1562877372


def test_each_elements_noise_is_uniform_and_uncorrelated_over_steps_and_blocks():
    raw = sample(20_000, 2)
    for bits in (noise.for_weight(raw), noise.for_state(raw, 16), noise.for_state(raw, 20) >> 4):
        u = bits.double() / 2**16 - 0.5
        assert (u.sort(0).values - torch.linspace(-0.5, 0.5, len(u))[:, None]).abs().max() < 0.02
        assert (12 * u[1:] * u[:-1]).mean(0).abs().max() < 0.04
        assert (12 * u[:, :64] * u[:, 64:]).mean(0).abs().max() < 0.04
