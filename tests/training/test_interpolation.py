import itertools
import random

import pytest
import torch

import fmkernels as fm
from fmkernels._runtime.examples import random_layout, random_leading_shape, random_shape
from tests.helpers import (
    DTYPES,
    assert_rounded_once,
    lead,
)


def check_interpolation(x0, x1, t):
    x_t, target = fm.interpolate_with_target(x0, x1, t)
    source = x0.materialize(torch.float64) if isinstance(x0, fm.Noise) else x0.double()
    time = lead(t, x1)
    assert x_t.dtype == target.dtype == x1.dtype
    scale = 32 if isinstance(x0, fm.Noise) else 8
    assert_rounded_once(x_t, time * x1.double() + (1 - time) * source, scale)
    assert_rounded_once(target, x1.double() - source, scale)
    return x_t


def check_random_case(seed, most):
    rng = random.Random(seed)
    shape = random_shape(rng, most)
    x1 = random_layout(rng, torch.randn(shape).to(rng.choice(DTYPES)))
    x0 = random_layout(rng, torch.randn(shape).to(rng.choice(DTYPES)))
    t = random_layout(rng, torch.rand(random_leading_shape(rng, shape)))
    check_interpolation(rng.choice([x0, fm.noise_like(x1)]), x1, t)


@pytest.mark.parametrize(("source", "data"), list(itertools.product(DTYPES, DTYPES)))
def test_every_mix_of_dtypes_rounds_once(backend, source, data):
    x0, x1 = torch.randn(3, 5, 37).to(source), torch.randn(3, 5, 37).to(data)
    check_interpolation(x0, x1, torch.rand(3))


@pytest.mark.parametrize(
    "shape", [(), (1,), (5,), (0,), (0, 3), (3, 0, 2), (1, 1), (300, 2), (1, 9001)]
)
def test_tiny_odd_and_empty_shapes(backend, shape):
    x1 = torch.randn(shape)
    for x0 in (torch.randn(shape), fm.noise_like(x1)):
        assert check_interpolation(x0, x1, torch.rand(shape[:1])).shape == shape


def test_random_layouts(backend):
    for seed in range(25):
        check_random_case(seed, 3000)


def test_random_layouts_on_every_instruction_set(instruction_set, set_threads):
    set_threads(3)
    for seed in range(150):
        check_random_case(seed, 100_000)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_conversions_match_torch_exactly(instruction_set, dtype):
    every_value = torch.arange(-(2**15), 2**15).short().view(dtype)
    exact = {"rtol": 0, "atol": 0, "equal_nan": True}
    widened = fm.euler_step(torch.zeros(2**16), every_value, 1.0)
    torch.testing.assert_close(widened, every_value.float(), **exact)
    # Every tie of both formats, and its neighbours.
    bits = (torch.arange(-(2**19), 2**19) << 12).int()
    floats = torch.cat([bits - 1, bits, bits + 1]).view(torch.float32)
    narrowed = fm.euler_step(torch.zeros_like(floats, dtype=dtype), floats, 1.0)
    torch.testing.assert_close(narrowed, floats.to(dtype), **exact)


def test_the_ends_are_exact(backend):
    x0, x1 = torch.randn(2, 50), torch.randn(2, 50)
    assert torch.equal(
        fm.interpolate(x0, x1, torch.tensor([0.0, 1.0])), torch.stack([x0[0], x1[1]])
    )
    assert torch.equal(fm.interpolate(x0, x1, 1), x1)


def test_time_is_not_rounded_to_the_data_dtype(backend):
    x0 = torch.full((2, 4), 1000.0, dtype=torch.bfloat16)
    x_t = fm.interpolate(x0, torch.zeros_like(x0), torch.tensor([0.98849, 0.98717]))
    assert_rounded_once(x_t[:, 0], torch.tensor([11.51, 12.83], dtype=torch.float64), 1000)


def test_channels_last_and_chunks_are_read_in_place(backend):
    x1 = torch.randn(2, 8, 5, 6).to(memory_format=torch.channels_last)
    x0 = torch.randn(2, 16, 5, 6).chunk(2, dim=1)[1]
    t = torch.rand(2)
    assert check_interpolation(x0, x1, t).is_contiguous(memory_format=torch.channels_last)
    if backend == "cpu":
        fm.interpolate(x0, x1, t)  # which makes the plan
        with torch.profiler.profile(profile_memory=True) as profile:
            fm.interpolate(x0, x1, t)
        allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
        assert allocated == x1.nbytes


def test_lazily_negated_views(backend):
    x1 = torch.randn(4, 6, dtype=torch.complex64).conj().imag
    assert x1.is_neg()
    check_interpolation(torch.randn(4, 6), x1, torch.rand(4))


def test_nan_and_infinity_propagate_as_in_torch(backend):
    x1 = torch.tensor([[torch.nan, torch.inf, -torch.inf, 1.0]] * 2)
    x0, t = torch.ones_like(x1), torch.tensor([[0.0], [0.5]])
    torch.testing.assert_close(fm.interpolate(x0, x1, t), t * x1 + (1 - t) * x0, equal_nan=True)


def test_a_remembered_call_uses_the_new_tensors_and_their_aliasing():
    a, b, t = torch.randn(4, 3), torch.randn(4, 3), torch.rand(4)
    for x0, x1 in ((a, a), (a, b), (b, a), (b, b), (a.clone(), b.T.contiguous().T)):
        check_interpolation(x0, x1, t)


def test_meta_tensors():
    x1 = torch.empty(4, 3, device="meta")
    batch = fm.sample_path(x1)
    assert batch.x_t.shape == (4, 3)
    assert batch.loss(batch.x_t).is_meta


@pytest.mark.parametrize("dtype", DTYPES)
def test_outputs_that_bypass_the_cache(instruction_set, dtype):
    x, v = torch.randn(2, 3, 1_300_001).to(dtype)
    dt = torch.tensor([0.25, 0.5, 1.0])
    exact = (x.double() + dt[:, None] * v.double()).to(dtype)
    # The allocator comes to reuse pages, and only those are written past the cache.
    for _ in range(4):
        assert torch.equal(fm.euler_step(x, v, dt), exact)
