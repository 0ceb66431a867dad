import math

import numpy as np
import pytest
import torch

import fmkernels as fm
from fmkernels._kernels.elementwise.reference_noise import philox

# Counter, key and output, from the test vectors of Random123.
KNOWN_ANSWERS = [
    ([0, 0, 0, 0], [0, 0], [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


def draw(*shape, dtype=torch.float32, **options):
    return fm.noise_like(torch.empty(shape, dtype=dtype), **options).materialize()


@pytest.mark.parametrize(("counter", "key", "expected"), KNOWN_ANSWERS)
def test_philox_known_answers(counter, key, expected):
    assert [int(word) for word in philox(torch.tensor(counter), torch.tensor(key))] == expected


def test_stored_seeds_keep_their_noise(backend):
    """The stream of docs/noise.md, written out from the first known answer."""
    words, expected = KNOWN_ANSWERS[0][2], []
    for radius_word, angle_word in (words[:2], words[2:]):
        uniform = torch.tensor(float(radius_word >> 1 | 1), dtype=torch.float32).item() / 2**31
        radius, angle = math.sqrt(-2 * math.log(uniform)), 2 * math.pi * angle_word / 2**32
        expected += [radius * math.cos(angle), radius * math.sin(angle)]
    assert draw(4, dtype=torch.float64, seed=0).tolist() == pytest.approx(expected, abs=1e-14)
    assert draw(4, seed=0).tolist() == pytest.approx(expected, abs=1e-6)


def check_against_reference(count):
    # The offset makes the counter cross into its second word.
    options = {"seed": 0xFEDCBA9876543210, "full_shape": [2**40], "offset": [2**34 - 1001]}
    with fm.use_backend("reference"):
        exact = draw(count, dtype=torch.float64, **options)
    torch.testing.assert_close(
        draw(count, dtype=torch.float64, **options), exact, rtol=0, atol=2e-14
    )
    torch.testing.assert_close(draw(count, **options).double(), exact, rtol=0, atol=2.5e-6)


def test_every_backend_draws_the_same(backend):
    check_against_reference(5000)


def test_every_instruction_set_draws_the_same(instruction_set):
    check_against_reference(500_000)


def test_noise_ignores_threads(set_threads):
    draws = []
    for threads in (1, 2, 5):
        set_threads(threads)
        draws.append(draw(1, 100_003, seed=3))
    assert all(torch.equal(other, draws[0]) for other in draws)


def test_noise_ignores_memory_format(backend):
    x1 = torch.zeros(2, 3, 21, 19).to(memory_format=torch.channels_last)
    noise = fm.noise_like(x1)
    torch.testing.assert_close(fm.interpolate(noise, x1, 0.0), noise.materialize())


def test_a_shard_is_a_slice_of_the_whole(backend):
    shard = draw(2, 5, 6, seed=9, full_shape=(4, 11, 7), offset=(1, 3, 1))
    torch.testing.assert_close(shard, draw(4, 11, 7, seed=9)[1:3, 3:8, 1:])


def test_seeds_and_generators(backend):
    torch.manual_seed(5)
    first, second = draw(8), draw(8)
    torch.manual_seed(5)
    assert torch.equal(draw(8), first)
    assert not torch.equal(first, second)
    assert torch.equal(*[draw(8, generator=torch.Generator().manual_seed(1)) for _ in range(2)])
    assert torch.equal(draw(8, seed=-1), draw(8, seed=2**64 - 1))

    seed = torch.tensor([7])
    noise = fm.noise_like(first, seed=seed)
    seed += 1
    assert torch.equal(noise.materialize(), draw(8, seed=7))


def test_distribution_and_tails():
    count = 2**23
    values = draw(count, seed=11).double()
    for power, mean, variance in ((1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)):
        assert abs((values**power).mean() - mean) < 4 * math.sqrt(variance / count)
    counts = torch.histc(torch.special.ndtr(values), 1000, 0, 1)
    chi_square = (counts - count / 1000).square().sum() / (count / 1000)
    assert abs(chi_square - 999) < 4 * math.sqrt(2 * 999)
    for bound in (3, 4, 4.5):
        expected = count * math.erfc(bound / math.sqrt(2))
        assert abs((values.abs() > bound).sum() - expected) < 4 * math.sqrt(expected)
    assert draw(10**6, dtype=torch.bfloat16).abs().max() > 4


def test_no_correlation_between_elements_or_neighbouring_seeds():
    count = 2**21
    values, other = draw(count, seed=1).double(), draw(count, seed=2).double()
    for partner in [other] + [values.roll(lag) for lag in (1, 2, 3, 4, 64, 2048)]:
        assert abs((values * partner).mean()) < 4 / math.sqrt(count)
        assert abs(((values**2 - 1) * (partner**2 - 1)).mean()) < 8 / math.sqrt(count)


def test_a_shard_may_be_described_by_numpy_integers():
    x = torch.empty(2, 8)
    shard = fm.noise_like(x, seed=1, full_shape=np.array([4, 8]), offset=np.array([2, 0]))
    assert torch.equal(shard.materialize(), fm.noise_like(x.repeat(2, 1), seed=1).materialize()[2:])
