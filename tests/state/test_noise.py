import itertools

import torch

from surestep.state import noise


def sample(steps, blocks, slots=0):
    key = torch.tensor(noise.seed_key(0), dtype=torch.int32)
    step, block = torch.arange(1, steps + 1).int()[:, None], torch.arange(blocks).int()
    hashes = noise.block_hashes(key, step, block, noise.salts(torch.tensor([1.0, -0.375])))
    for _ in range(slots):
        hashes = noise.next_hashes(hashes)
    return noise.element_noise(hashes).flatten(1)


def test_the_noise_follows_its_formula():
    def mix(x):
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            x = (x % 2**32 ^ x % 2**32 >> shift) * factor % 2**32
        return x

    key, salt = noise.seed_key(0), 0x3F80 + 0xBEC0
    expected = mix(mix(key + 3 * 0x9E3779B9) + 2 * 0x9E3779B9 + salt) ^ (5 * 0x9E376A09 % 2**32)
    assert sample(3, 3)[2, 2 * 64 + 5].item() % 2**32 == expected


def test_each_elements_noise_is_uniform_and_uncorrelated_over_steps_and_blocks():
    raw = sample(20_000, 2)
    for bits in (noise.for_weight(raw), noise.for_state(raw, 16), noise.for_state(raw, 20) >> 4):
        u = bits.double() / 2**16 - 0.5
        assert (u.sort(0).values - torch.linspace(-0.5, 0.5, len(u))[:, None]).abs().max() < 0.02
        assert (12 * u[1:] * u[:-1]).mean(0).abs().max() < 0.04
        assert (12 * u[:, :64] * u[:, 64:]).mean(0).abs().max() < 0.04


def test_the_noise_of_the_weight_and_of_each_slot_is_independent():
    streams = [noise.for_weight(sample(20_000, 1))]
    for slot in (1, 2, 3):
        raw = sample(20_000, 1, slot)
        streams += [noise.for_state(raw, 16), noise.for_weight(raw)]
    for first, second in itertools.combinations(streams, 2):
        cells = ((first >> 13) * 8 + (second >> 13))[:, ::9].t()
        counts = torch.stack([column.bincount(minlength=64) for column in cells])
        # Chi-squared with 63 degrees of freedom, which is above 130 once in a million tries.
        assert ((counts - 20_000 / 64).square().sum(1) / (20_000 / 64)).max() < 130
