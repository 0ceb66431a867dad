import gc
import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import fmkernels as fm
from tests.helpers import DTYPES


def job(seed):
    """A little of everything, on a size of its own."""
    generator = torch.Generator().manual_seed(seed)
    x1 = torch.randn(40 + seed % 3, 2000, generator=generator)
    pred = x1.clone().requires_grad_()
    loss = fm.sample_path(x1, generator=generator, coupling="ot" if seed % 2 else None).loss(pred)
    (loss * (1 + seed)).backward()
    samples = fm.sample(lambda x, t: x * 0.5, x1, steps=3 + seed % 2, diffusion=1.0, seed=seed)
    return loss.detach(), pred.grad, samples, fm.MarginalField(x1[:, :2])(x1[:, 2:4], 0.5)


def test_python_threads_get_the_results_of_one(set_threads):
    set_threads(2)
    barrier = threading.Barrier(4)

    def together(seed):
        barrier.wait()
        return job(seed)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(together, range(32)))
    torch.testing.assert_close(results, [job(seed) for seed in range(32)], rtol=0, atol=0)


def test_forked_workers_after_the_parent_has_used_its_threads(set_threads):
    set_threads(2)
    expected = [job(seed) for seed in range(4)]
    loader = torch.utils.data.DataLoader(
        range(4),
        batch_size=None,
        collate_fn=job,
        num_workers=2,
        multiprocessing_context="fork",
        timeout=60,
    )
    torch.testing.assert_close(list(loader), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_nan_and_infinity_propagate_as_in_torch(backend, dtype):
    special = torch.tensor([math.nan, math.inf, -math.inf, 0.0, 1.0], dtype=dtype)
    a, b = torch.cartesian_prod(special, special).repeat(6, 1).T.contiguous()
    results = [
        (fm.euler_step(a, b, 0.5), a + 0.5 * b),
        (fm.euler_step(a, b, 0.0), a + 0.0 * b),
        (fm.interpolate(a, b, torch.tensor(1.0)), 0 * a + b),
        (fm.regression_loss(a, b, reduction="none"), (a - b).square()),
        (fm.regression_loss(a, b, reduction="sample", penalty="absolute"), (a - b).abs()),
        (fm.regression_loss(a[7:10], b[7:10]), torch.tensor(math.inf)),
    ]
    for ours, expected in results:
        torch.testing.assert_close(ours, expected, equal_nan=True, check_dtype=False)


@pytest.mark.stress
def test_a_real_tensor_of_more_than_2_to_the_31_elements():
    x1 = torch.ones(3, 2**30 - 2**27 + 1, dtype=torch.bfloat16)
    x1[-1, -1] = 5
    noise = fm.noise_like(x1, seed=1)
    x_t = fm.interpolate(noise, x1, torch.tensor([1.0, 0.0, 0.5]))
    end = x1[2:, -1000:]
    tail = fm.noise_like(end, seed=1, full_shape=x1.shape, offset=(2, x1.shape[1] - 1000))
    assert torch.equal(x_t[2:, -1000:], fm.interpolate(tail, end, 0.5))
    means = fm.regression_loss(x_t, x1, reduction="sample")
    torch.testing.assert_close(means, torch.tensor([0, 2, 0.5]), rtol=1e-3, atol=0)
    assert fm.euler_step(x1, x1, 1.0, out=x1)[-1, -2:].tolist() == [2, 10]


@pytest.mark.stress
def test_memory_does_not_grow_over_100000_steps():
    def resident_bytes():
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    pred = torch.randn(300, 4, requires_grad=True)
    for step in range(110_000):
        if step == 10_000:
            before = resident_bytes()
        x = torch.randn(1 + step % 300, 4)
        fm.sample_path(x, coupling=None if step % 50 else "ot").loss(pred[: len(x)]).backward()
        fm.euler_step(x, x, 1 / (1 + step))
        if step % 20 == 0:
            fm.sample(lambda x, t: x, x, times=[0, 1 / (2 + step), 1])
    assert resident_bytes() - before < 8e6
